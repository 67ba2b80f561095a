/* From real values to codes. */
#pragma once

#include "source.h"
#include "sums.h"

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
        if (!call->error) memcpy(encoder.thresholds, thresholds, sizeof encoder.thresholds);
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

INLINE Ints integer_code(Rule rule, const Encoder *encoder, Floats quotient, Ints zero_point) {
    Floats shift = to_floats(zero_point);
    quotient = clamp(quotient, (float)encoder->low - shift, (float)encoder->high - shift);
    return rounded(rule, quotient) + zero_point;
}

INLINE Ints float_code(const Encoder *encoder, Floats quotient) {
    int dropped = 23 - encoder->mantissa_bits;
    Floats size = lesser(magnitude(quotient), splat(encoder->ceiling));
    Floats base = greater(binade(size), splat(encoder->min_normal));
    /* The sum's last place is the format's, so adding rounds. A carry goes to the exponent. */
    Floats shifter = base * (float)(1 << dropped);
    Ints code = (Ints)(size + shifter) - (Ints)shifter;
    code += ((Ints)base - (Ints)splat(encoder->min_normal)) >> dropped;
    /* Float4, which has no NaN, loses the sign of -0; the fnuz formats that of every zero. */
    Ints negative = (Ints)(quotient + (encoder->nan_code ? -0.0f : 0.0f)) >> 31;
    negative &= code > (encoder->nan_code == encoder->sign_bit ? 0 : -1);
    return code | (negative & encoder->sign_bit);
}

INLINE Ints threshold_code(const Encoder *encoder, Floats quotient) {
    Ints code = {0};
    for (int i = 0; i < THRESHOLD_COUNT; i++) code -= quotient > encoder->thresholds[i];
    return code;
}

/* Each caller passes constants for `rule`, `item_size` and whether `zero` is NULL. */
INLINE int32_t encode_as(Rule rule, size_t item_size, Encoder encoder, const Loose *values,
                         const float *scale, const float *zero, size_t count, uint8_t *to) {
    Ints nans = {0};
    for (size_t i = 0; i < count; i += 4 * LANES) {
        Ints codes[4];
#pragma GCC unroll 4
        for (size_t k = 0; k < 4; k++) {
            size_t at = i + k * LANES;
            Floats quotient = load_floats(values + at) / load_floats(scale + at);
            Ints nan = quotient != quotient;
            nans -= nan;
            quotient = keep(~nan, quotient);
            if (rule == SMALL_FLOAT) {
                codes[k] = float_code(&encoder, quotient) | (nan & encoder.nan_code);
            } else if (rule == THRESHOLDS) {
                codes[k] = threshold_code(&encoder, quotient);
            } else {
                Ints zero_point = zero ? load_ints(zero + at) : splat_int(0);
                codes[k] = integer_code(rule, &encoder, quotient, zero_point);
                codes[k] &= item_size == 1 ? 0xFF : 0xFFFF;
            }
        }
        if (item_size == 1) {
            store_bytes(to + i, codes);
        } else {
            store_words(to + 2 * i, codes);
            store_words(to + 2 * i + 4 * LANES, codes + 2);
        }
    }
    return total(nans);
}

/* For codes or zero points with more digits than float32 has. */
static int32_t encode_wide(size_t item_size, const Encoder *encoder, const Loose *values,
                           const float *scale, const float *zero, size_t count, uint8_t *to) {
    int32_t nans = 0;
    for (size_t i = 0; i < count; i++) {
        float quotient = values[i] / scale[i];
        if (isnan(quotient)) nans++, quotient = 0;
        if (encoder->rule == HALF_AWAY) quotient += copysignf(UNDER_HALF, quotient);
        double whole = encoder->rule == HALF_EVEN ? rintf(quotient) : truncf(quotient);
        whole += zero ? load_int(zero + i) : 0;
        int32_t code = whole < encoder->low ? encoder->low : (int32_t)MIN(whole, encoder->high);
        if (item_size == 4) store_int(to + 4 * i, code);
        else memcpy(to + item_size * i, &code, item_size);
    }
    return nans;
}

/* Encode whole chunks, and count the NaNs. */
static int32_t encode_strip(size_t item_size, const Encoder *encoder, const Loose *values,
                            const Scaling *scaling, size_t count, uint8_t *to) {
    const float *scale = parameter(scaling, SCALE), *zero = parameter(scaling, ZERO_POINT);
#define AS(rule, size, zero) encode_as(rule, size, *encoder, values, scale, zero, count, to)
#define INTEGERS(rule) (item_size == 2 ? AS(rule, 2, zero) : zero ? AS(rule, 1, zero) : AS(rule, 1, NULL))
    if (encoder->rule == SMALL_FLOAT) return AS(SMALL_FLOAT, 1, NULL);
    if (encoder->rule == THRESHOLDS) return AS(THRESHOLDS, 1, NULL);
    if (item_size == 4 || scaling->far_zero_point)
        return encode_wide(item_size, encoder, values, scale, zero, count, to);
    if (encoder->rule == HALF_EVEN) return INTEGERS(HALF_EVEN);
    return encoder->rule == HALF_AWAY ? INTEGERS(HALF_AWAY) : INTEGERS(TO_ZERO);
#undef INTEGERS
#undef AS
}

/* (source, coding, rule, its facts, scaling, measure, out) -> nans, signal, noise */
static void encode(Call *call) {
    Source source;
    Coding coding;
    Scaling scaling;
    take_source(call, &source);
    take_coding(call, &coding);
    size_t item_size = FORMATS[coding.format].size;
    Encoder encoder = take_encoder(call, item_size);
    take_scaling(call, &scaling, source.count);
    require(call, scaling.arrays[SCALE], "encoding needs a scale");
    bool measure = take_flag(call);
    uint8_t *out = take_output(call, source.count, item_size);
    if (!ready(call)) return;

    int64_t nans = 0;
    Loss loss = {0};
    for (size_t done = 0; done < source.count; done += STRIP, out += STRIP * item_size) {
        Strip spare, decoded;
        size_t count = MIN(STRIP, source.count - done);
        const Loose *values = read_source(&source, count);
        uint8_t *to = padded_output(out, count, &spare);
        next_parameters(&scaling, count);
        nans += encode_strip(item_size, &encoder, values, &scaling, padded(count), to);
        finish_output(out, to, count * item_size);
        if (measure) {
            widen(&coding, to, &scaling, padded(count), decoded.at);
            add_loss(&loss, values, decoded.at, padded(count));
        }
    }
    give_integer(call, nans);
    give_real(call, loss.signal);
    give_real(call, loss.noise);
}
