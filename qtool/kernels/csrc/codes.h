/* The rules that turn a quotient into a code. */
#pragma once

#include "arguments.h"
#include "simd.h"

/* Beyond every code of up to 16 bits, and small enough for `nearest`. */
#define QUOTIENT_LIMIT 0x1p22f

/* The three roundings to an integer, then the formats that have a rule of their own. */
typedef enum { HALF_EVEN, HALF_AWAY, TO_ZERO, SMALL_FLOAT, THRESHOLDS } Rule;
static const char *const RULES[] = {"half_even", "half_away", "to_zero", "float", "thresholds"};

enum { THRESHOLD_COUNT = 15 };

typedef struct {
    Rule rule;
    int32_t low, high;
    int32_t mantissa_bits, sign_bit, nan_code;
    float min_normal, ceiling;
    float thresholds[THRESHOLD_COUNT];
} Encoder;

/* Take a rule's name and the facts that it needs. */
static Encoder take_encoder(Call *call, size_t item_size) {
    Encoder encoder = {.rule = (Rule)TAKE_CHOICE(call, RULES)};
    if (encoder.rule == SMALL_FLOAT) {
        take_tuple(call, 5);
        encoder.mantissa_bits = (int32_t)take_between(call, 0, 7);
        encoder.min_normal = ldexpf(1, (int)take_between(call, -64, 0));
        encoder.ceiling = take_float(call);
        encoder.sign_bit = (int32_t)take_between(call, 0, 255);
        encoder.nan_code = (int32_t)take_between(call, 0, 255);
        require(call, encoder.ceiling > 0 && encoder.ceiling <= 65536, "not a small float");
    } else if (encoder.rule == THRESHOLDS) {
        const uint8_t *thresholds = take_input(call, THRESHOLD_COUNT, 4);
        if (!call->error) memcpy(encoder.thresholds, thresholds, 4 * THRESHOLD_COUNT);
    } else {
        int64_t span = (int64_t)1 << 8 * item_size;
        take_tuple(call, 2);
        encoder.low = (int32_t)take_between(call, -span / 2, 0);
        encoder.high = (int32_t)take_between(call, 0, MIN(encoder.low + span - 1, INT32_MAX));
    }
    require(call, encoder.rule <= TO_ZERO || item_size == 1, "these codes take one byte");
    return encoder;
}

/* Adding 0.5 itself would carry the float just below 0.5 up to 1. */
#define UNDER_HALF 0x1.FFFFFEp-2f

INLINE Ints rounded(Rule rule, Floats value) {
    if (rule == HALF_AWAY) value += with_sign(splat(UNDER_HALF), value);
    return rule == HALF_EVEN ? nearest_int(value) : truncated(value);
}

/* Without the sign. */
INLINE Ints float_code(const Encoder *encoder, Floats quotient) {
    int dropped = 23 - encoder->mantissa_bits;
    Floats size = lesser(magnitude(quotient), splat(encoder->ceiling));
    Floats base = greater(binade(size), splat(encoder->min_normal));
    /* The sum's last place is the format's, so adding rounds. A carry goes to the exponent. */
    Ints shifter = (Ints)base + (dropped << 23);
    Ints significand = (Ints)(size + (Floats)shifter) - shifter;
    return significand + (((Ints)base - (Ints)splat(encoder->min_normal)) >> dropped);
}

/* Float4, which has no NaN, loses the sign of -0, and the fnuz formats that of every zero. */
INLINE Bytes signed_codes(const Encoder *encoder, Bytes codes, const Floats quotients[4]) {
    Ints signs[4];
    for (int k = 0; k < 4; k++)
        signs[k] = (Ints)((Bits)(quotients[k] + (encoder->nan_code ? -0.0f : 0.0f)) >> 24);
    Bytes negative = (Bytes)(to_bytes(signs, 255) > 127);
    if (encoder->nan_code == encoder->sign_bit) negative &= (Bytes)(codes != 0);
    return codes | (negative & (uint8_t)encoder->sign_bit);
}

INLINE Ints threshold_code(const Encoder *encoder, Floats quotient) {
    Ints below = {0};
    for (int i = 0; i < THRESHOLD_COUNT; i++) below -= quotient > encoder->thresholds[i];
    return below;
}
