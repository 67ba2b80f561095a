/* From real values to codes. */
#pragma once

#include "fused.h"
#include "sums.h"

/* Each caller passes constants for `rule`, `item_size` and whether `zero` is NULL.
 * Integers are counted from the lowest code, so that narrowing them also clamps them. */
INLINE Ints encode_as(Rule rule, size_t item_size, Encoder encoder, const Loose *values,
                      const float *scale, const float *zero, size_t count, uint8_t *to) {
    Ints peak = {0};
    int32_t span = encoder.high - encoder.low;
    for (size_t i = 0; i < count; i += 4 * LANES) {
        Floats quotients[4];
        Ints codes[4];
        for (size_t k = 0; k < 4 * LANES; k += 16) expect(values + i + k);
#pragma GCC unroll 4
        for (size_t k = 0; k < 4; k++) {
            size_t at = i + k * LANES;
            quotients[k] = load_floats(values + at) / load_floats(scale + at);
            peak = raise_peak(peak, quotients[k]);
            Bits shift = (Bits)((zero ? load_ints(zero + at) : splat_int(0)) - encoder.low);
            if (rule == SMALL_FLOAT) codes[k] = float_code(&encoder, quotients[k]);
            else if (rule == THRESHOLDS) codes[k] = threshold_code(&encoder, quotients[k]);
            else codes[k] = (Ints)((Bits)rounded(rule, quotients[k]) + shift);
        }
        if (rule > TO_ZERO) {
            Bytes bytes = to_bytes(codes, 255);
            store_bytes(to + i,
                        rule == SMALL_FLOAT ? signed_codes(&encoder, bytes, quotients) : bytes);
        } else if (item_size == 1) {
            store_bytes(to + i, to_bytes(codes, (uint8_t)span) + (uint8_t)encoder.low);
        } else {
            store_words(to + 2 * i, to_words(codes) + (uint16_t)encoder.low);
            store_words(to + 2 * i + 4 * LANES, to_words(codes + 2) + (uint16_t)encoder.low);
        }
    }
    return peak;
}

/* Encode as if no quotient were NaN or huge, and say whether that was so. If it was not, the
 * codes are arbitrary and must be written again. */
static bool encode_ordinary(size_t item_size, const Encoder *encoder, const Loose *values,
                            const float *scale, const float *zero, size_t count, uint8_t *to) {
#define AS(rule, size, zero) encode_as(rule, size, *encoder, values, scale, zero, count, to)
#define INTEGERS(rule) \
    (item_size == 2 ? AS(rule, 2, zero) : zero ? AS(rule, 1, zero) : AS(rule, 1, NULL))
    Ints peak;
    switch (encoder->rule) {
    case HALF_EVEN: peak = INTEGERS(HALF_EVEN); break;
    case HALF_AWAY: peak = INTEGERS(HALF_AWAY); break;
    case TO_ZERO: peak = INTEGERS(TO_ZERO); break;
    case SMALL_FLOAT: peak = AS(SMALL_FLOAT, 1, NULL); break;
    default: peak = AS(THRESHOLDS, 1, NULL);
    }
    return !exceeds(peak, QUOTIENT_LIMIT);
#undef INTEGERS
#undef AS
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
    if (encoder->rule <= TO_ZERO && (item_size == 4 || scaling->far_zero_point))
        return encode_wide(item_size, encoder, values, scale, zero, count, to);
    if (encode_ordinary(item_size, encoder, values, scale, zero, count, to)) return 0;

    Strip tamed, ones;
    Ints nans = {0};
    for (size_t i = 0; i < count; i += LANES) {
        Floats quotient = load_floats(values + i) / load_floats(scale + i);
        Floats limit = splat(QUOTIENT_LIMIT);
        nans -= quotient != quotient;
        store_floats(tamed.at + i, keep(quotient == quotient, clamp(quotient, -limit, limit)));
        store_floats(ones.at + i, splat(1));
    }
    encode_ordinary(item_size, encoder, tamed.at, ones.at, zero, count, to);
    if (encoder->nan_code && total(nans))
        for (size_t i = 0; i < count; i++)
            if (isnan(values[i] / scale[i])) to[i] = (uint8_t)encoder->nan_code;
    return total(nans);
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
    size_t done = measure || item_size > 1 ? 0 : encode_fused(&source, &encoder, &scaling, out);
    for (out += done; done < source.count; done += STRIP, out += STRIP * item_size) {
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
