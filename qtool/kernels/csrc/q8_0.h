/* Encoding GGML's Q8_0 in one pass, as reference/q8_0.py does. A vector's lanes are the tries. */
#pragma once

#include "scales.h"
#include "sums.h"

enum { Q8_VALUES = 32, Q8_BYTES = 34, Q8_TRIES = 8 };

/* The scales to try for a block. Returns false if it holds only zeros. */
INLINE bool q8_0_tries(const Loose *values, const Loose *divisors, float *scales) {
    const ScaleFormat half = {.smallest = 0x1p-24f, .largest = 65504, .epsilon = 0x1p-10f};
    Floats peaks = {0};
    for (size_t i = 0; i < Q8_VALUES; i += LANES)
        peaks = greater(magnitude(load_floats(values + i)), peaks);
    float peak = highest(peaks);
    for (size_t k = 0; k < Q8_TRIES; k += LANES)
        store_floats(scales + k, storable(half, peak / load_floats(divisors + k), true));
    return peak > 0;
}

INLINE void q8_0_errors(const Loose *values, const Loose *weights, const float *scales,
                        float *errors) {
    for (size_t k = 0; k < Q8_TRIES; k += LANES) {
        Floats scale = load_floats(scales + k), inverse = 1 / scale, sums[4] = {{0}};
#pragma GCC unroll 2
        for (size_t i = 0; i < Q8_VALUES; i += 4) {
#pragma GCC unroll 4
            for (size_t j = 0; j < 4; j++) {
                Floats rest = inverse * values[i + j];
                rest -= nearest(rest);
                sums[j] += rest * rest * weights[i + j];
            }
        }
        store_floats(errors + k, ((sums[0] + sums[1]) + (sums[2] + sums[3])) * (scale * scale));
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
static Loss q8_0_strip(const Loose *values, const Loose *weights, const Loose *divisors,
                       size_t blocks, uint8_t *to) {
    float scales[STRIP / Q8_VALUES][Q8_TRIES], errors[STRIP / Q8_VALUES][Q8_TRIES];
    bool nonzero[STRIP / Q8_VALUES];
    Strip decoded;
    for (size_t b = 0; b < blocks; b++)
        nonzero[b] = q8_0_tries(values + Q8_VALUES * b, divisors, scales[b]);
    for (size_t b = 0, at = 0; b < blocks; b++, at += Q8_VALUES) {
        expect(values + at), expect(values + at + Q8_VALUES / 2);
        q8_0_errors(values + at, weights + at, scales[b], errors[b]);
    }
    for (size_t b = 0; b < blocks; b++) scales[b][0] = scales[b][q8_0_best(errors[b])];
    for (size_t b = 0, at = 0; b < blocks; b++, at += Q8_VALUES)
        q8_0_write(values + at, scales[b][0], nonzero[b], to + Q8_BYTES * b, decoded.at + at);
    return loss_of(values, decoded.at, blocks * Q8_VALUES);
}

/* (rows, blocks in a row, values, weights, divisors, out) -> signal, noise */
static void encode_q8_0(Call *call) {
    size_t rows = take_count(call), blocks = (size_t)take_between(call, 1, MAX_COUNT);
    size_t all = product(call, rows, blocks);
    const Loose *values = (const Loose *)take_input(call, all, 4 * Q8_VALUES);
    const Loose *weights = (const Loose *)take_input(call, blocks, 4 * Q8_VALUES);
    const Loose *divisors = (const Loose *)take_input(call, Q8_TRIES, 4);
    uint8_t *to = take_output(call, all, Q8_BYTES);
    if (!ready(call)) return;
    Loss loss = {0};
    for (size_t done = 0, count; done < all; done += count) {
        size_t in_row = done % blocks;
        count = MIN(STRIP / Q8_VALUES, blocks - in_row);
        Loss part = q8_0_strip(values + Q8_VALUES * done, weights + Q8_VALUES * in_row, divisors,
                               count, to + Q8_BYTES * done);
        loss.signal += part.signal, loss.noise += part.noise;
    }
    give_real(call, loss.signal);
    give_real(call, loss.noise);
}
