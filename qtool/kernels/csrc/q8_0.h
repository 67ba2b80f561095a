/* Encoding GGML's Q8_0 in one pass, as reference/q8_0.py does. A vector's lanes are the tries. */
#pragma once

#include "scales.h"
#include "sums.h"

enum { Q8_VALUES = 32, Q8_BYTES = 34, Q8_TRIES = 8 };

/* A block and its tries in fixed point. */
typedef struct {
    int16_t values[Q8_VALUES];
    int32_t factors[Q8_TRIES]; /* in 65536ths */
    float scales[Q8_TRIES], peak, to_fixed;
} Q8Tries;

/* The int16 weights of a row's blocks, and which of those blocks is next. */
typedef struct {
    const uint8_t *data;
    size_t blocks, next;
} Q8Weights;

INLINE const uint8_t *next_weights(Q8Weights *weights) {
    if (weights->next == weights->blocks) weights->next = 0;
    return weights->data + 2 * Q8_VALUES * weights->next++;
}

INLINE void q8_0_peak(const Loose *values, Q8Tries *tries) {
    Floats peaks = {0};
    for (size_t i = 0; i < Q8_VALUES; i += LANES)
        peaks = greater(magnitude(load_floats(values + i)), peaks);
    tries->peak = highest(peaks);
}

INLINE void q8_0_scales(const Loose *divisors, Q8Tries *tries) {
    const ScaleFormat half = {.smallest = 0x1p-24f, .largest = 65504, .epsilon = 0x1p-10f};
    tries->to_fixed = 32767 / (tries->peak > half.smallest ? tries->peak : half.smallest);
    for (size_t k = 0; k < Q8_TRIES; k += LANES) {
        Floats exact = tries->peak / load_floats(divisors + k);
        store_floats(tries->scales + k, storable(half, exact, true));
    }
}

INLINE void q8_0_fixed_point(const Loose *values, Q8Tries *tries) {
    float to_fixed = tries->to_fixed;
    for (size_t k = 0; k < Q8_TRIES; k += LANES) {
        Floats step = load_floats(tries->scales + k) * to_fixed;
        store_ints(tries->factors + k, truncated(0x1p32f / step));
    }
    for (size_t i = 0; i < Q8_VALUES; i += 2 * LANES) {
        Ints raised[2];
        for (size_t k = 0; k < 2; k++)
            raised[k] = nearest_int(load_floats(values + i + k * LANES) * to_fixed) + 32768;
        store_words(tries->values + i, to_words(raised) ^ 32768);
    }
}

/* The low half of each lane, in both of its halves. */
INLINE Words low_twice(Ints lanes) { return (Words)((Bits)lanes << 16 | ((Bits)lanes & 65535)); }

INLINE Shorts pair_in_each_lane(const void *pair) { return (Shorts)splat_int(load_int(pair)); }

INLINE void q8_0_errors(const Q8Tries *tries, const uint8_t *weights, float *errors) {
    for (size_t k = 0; k < Q8_TRIES; k += LANES) {
        Ints factors = load_ints(tries->factors + k);
        Words whole = low_twice((Ints)((Bits)factors + 32768) >> 16);
        Shorts fraction = (Shorts)low_twice(factors);
        Bits sums = {0};
#pragma GCC unroll 16
        for (size_t i = 0; i < Q8_VALUES; i += 2) {
            Shorts pair = pair_in_each_lane(tries->values + i);
            Shorts rest = (Shorts)((Words)pair * whole + (Words)high_products(pair, fraction));
            Shorts weighted = high_products(rest, pair_in_each_lane(weights + 2 * i));
            sums += (Bits)paired_products(rest, weighted);
        }
        Floats scale = load_floats(tries->scales + k);
        store_floats(errors + k, to_floats((Ints)sums) * (scale * scale));
    }
}

/* The bits of errors sort as integers. With the try's number in the lowest, a minimum finds it. */
INLINE size_t q8_0_best(const float *errors) {
    int32_t least = INT32_MAX;
    for (int32_t k = 0; k < Q8_TRIES; k++) {
        int32_t key = (load_int(errors + k) & -Q8_TRIES) | k;
        least = MIN(least, key);
    }
    return (size_t)(least & (Q8_TRIES - 1));
}

INLINE void q8_0_write(const Loose *values, float scale, bool nonzero, uint8_t *block,
                       float *decoded) {
    uint8_t halves[2 * LANES];
    store_f16(halves, splat(nonzero ? scale : 0));
    memcpy(block, halves, 2);
    for (size_t i = 0; i < Q8_VALUES; i += 4 * LANES) {
        Ints raised[4];
#pragma GCC unroll 4
        for (size_t k = 0; k < 4; k++) {
            Floats quotient = load_floats(values + i + k * LANES) / scale;
            Ints code = nearest_int(clamp(quotient, splat(-127), splat(127)));
            store_floats(decoded + i + k * LANES, to_floats(code) * scale);
            raised[k] = code + 128;
        }
        store_bytes(block + 2 + i, to_bytes(raised, 255) ^ 128);
    }
}

/* Each step waits long for the one before, so it is taken for a whole strip of blocks at once. */
static Loss q8_0_strip(const Loose *values, Q8Weights *weights, const Loose *divisors,
                       size_t blocks, uint8_t *to) {
    Q8Tries tries[STRIP / Q8_VALUES];
    float scales[STRIP / Q8_VALUES], errors[STRIP / Q8_VALUES][Q8_TRIES];
    Strip decoded;
    for (size_t b = 0; b < blocks; b++) q8_0_peak(values + Q8_VALUES * b, tries + b);
    for (size_t b = 0; b < blocks; b++) q8_0_scales(divisors, tries + b);
    for (size_t b = 0; b < blocks; b++) q8_0_fixed_point(values + Q8_VALUES * b, tries + b);
    for (size_t b = 0; b < blocks; b++) q8_0_errors(tries + b, next_weights(weights), errors[b]);
    for (size_t b = 0; b < blocks; b++) scales[b] = tries[b].scales[q8_0_best(errors[b])];
    for (size_t b = 0, at = 0; b < blocks; b++, at += Q8_VALUES)
        q8_0_write(values + at, scales[b], tries[b].peak > 0, to + Q8_BYTES * b,
                   decoded.at + at);
    return loss_of(values, decoded.at, blocks * Q8_VALUES);
}

/* (source, blocks in a row, int16 weights, divisors, out) -> signal, noise */
static void encode_q8_0(Call *call) {
    Source source;
    take_source(call, &source);
    require(call, source.count % Q8_VALUES == 0, "the values are not whole blocks");
    Q8Weights weights = {.blocks = (size_t)take_between(call, 1, MAX_COUNT)};
    weights.data = take_input(call, weights.blocks, 2 * Q8_VALUES);
    const Loose *divisors = (const Loose *)take_input(call, Q8_TRIES, 4);
    uint8_t *to = take_output(call, source.count / Q8_VALUES, Q8_BYTES);
    if (!ready(call)) return;
    Loss loss = {0};
    for (size_t done = 0; done < source.count; done += STRIP) {
        size_t count = MIN(STRIP, source.count - done);
        Loss part = q8_0_strip(read_source(&source, count), &weights, divisors, count / Q8_VALUES,
                               to + done / Q8_VALUES * Q8_BYTES);
        loss.signal += part.signal, loss.noise += part.noise;
    }
    give_real(call, loss.signal);
    give_real(call, loss.noise);
}
