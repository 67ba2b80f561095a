/* An operation on two 8-bit codes by a formula in whole numbers, which linear.py has proved. */
#pragma once

#include "strips.h"
#include "transpose.h"

/* A result of UNCACHED bytes or more is written past the cache, which spares reading it first. */
enum { FACTOR_LIMIT = 1 << 23, UNCACHED = 1 << 22 };

typedef struct {
    int32_t x, y, constant, shift;
    uint8_t top, lowest;
} Linear;

/* The formula for one vector of signed codes each, clamped to 0..top. Sums wrap around. */
#ifdef USE_AVX2
INLINE Bytes linear_codes(Linear formula, Bytes a, Bytes b) {
    /* Products of 16 bits are the cheapest, so each factor is split after its lowest byte. */
    __m256i fine = _mm256_set1_epi32((formula.x & 255) | (formula.y & 255) << 16);
    __m256i coarse = _mm256_unpacklo_epi16(_mm256_set1_epi16((int16_t)(formula.x >> 8)),
                                           _mm256_set1_epi16((int16_t)(formula.y >> 8)));
    __m256i pairs[2] = {_mm256_unpacklo_epi8((__m256i)a, (__m256i)b),
                        _mm256_unpackhi_epi8((__m256i)a, (__m256i)b)};
    __m256i zero = _mm256_setzero_si256(), codes[4];
#pragma GCC unroll 4
    for (size_t k = 0; k < 4; k++) {
        __m256i raised = k % 2 ? _mm256_unpackhi_epi8(zero, pairs[k / 2])
                               : _mm256_unpacklo_epi8(zero, pairs[k / 2]);
        Bits sum = (Bits)_mm256_madd_epi16(raised, coarse) + (uint32_t)formula.constant +
                   (Bits)_mm256_madd_epi16(_mm256_srai_epi16(raised, 8), fine);
        codes[k] = _mm256_srav_epi32((__m256i)sum, _mm256_set1_epi32(formula.shift));
    }
    __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(codes[0], codes[1]),
                                        _mm256_packs_epi32(codes[2], codes[3]));
    return (Bytes)_mm256_min_epu8(bytes, _mm256_set1_epi8((char)formula.top));
}
#else
INLINE Bytes linear_codes(Linear formula, Bytes a, Bytes b) {
    Ints codes[4];
#pragma GCC unroll 4
    for (size_t k = 0; k < 4; k++) {
        Bits x = (Bits)load_i8((uint8_t *)&a + k * LANES) * (uint32_t)formula.x;
        Bits y = (Bits)load_i8((uint8_t *)&b + k * LANES) * (uint32_t)formula.y;
        codes[k] = (Ints)(x + y + (uint32_t)formula.constant) >> formula.shift;
    }
    return to_bytes(codes, formula.top);
}
#endif

static void linear_lines(Linear formula, uint8_t flip, const uint8_t *a, const uint8_t *b,
                         size_t count, uint8_t *to) {
    bool streams = count >= UNCACHED;
    for (size_t line = 0; line < count; line += LINE) {
        expect(a + line), expect(b + line);
        if (!streams) expect(to + line);
#pragma GCC unroll 4
        for (size_t i = line; i < line + LINE; i += sizeof(Bytes)) {
            Bytes codes = linear_codes(formula, load_bytes(a + i) ^ flip, load_bytes(b + i) ^ flip);
            if (streams) stream_bytes(to + i, codes + formula.lowest);
            else store_bytes(to + i, codes + formula.lowest);
        }
    }
    end_stream();
}

static void linear_part_line(Linear formula, uint8_t flip, const uint8_t *a, const uint8_t *b,
                             size_t count, uint8_t *to) {
    uint8_t padded[3][LINE] = {{0}};
    memcpy(padded[0], a, count), memcpy(padded[1], b, count);
    linear_lines(formula, flip, padded[0], padded[1], LINE, padded[2]);
    memcpy(to, padded[2], count);
}

/* (count, signed, a, b, (x, y, constant, shift), lowest code, highest code, out) */
static void linear(Call *call) {
    size_t count = take_count(call);
    uint8_t flip = take_flag(call) ? 0 : 128;
    const uint8_t *a = take_input(call, count, 1), *b = take_input(call, count, 1);
    Linear formula;
    take_tuple(call, 4);
    formula.x = (int32_t)take_between(call, -FACTOR_LIMIT, FACTOR_LIMIT - 1);
    formula.y = (int32_t)take_between(call, -FACTOR_LIMIT, FACTOR_LIMIT - 1);
    formula.constant = (int32_t)take_between(call, INT32_MIN, INT32_MAX);
    formula.shift = (int32_t)take_between(call, 0, 31);
    formula.lowest = (uint8_t)take_between(call, -128, 0);
    formula.top = (uint8_t)((uint8_t)take_between(call, 0, 255) - formula.lowest);
    uint8_t *to = take_output(call, count, 1);
    if (!ready(call) || !count) return;
    size_t start = MIN(count, -(uintptr_t)to % LINE), stop = count - (count - start) % LINE;
    linear_part_line(formula, flip, a, b, start, to);
    linear_lines(formula, flip, a + start, b + start, stop - start, to + start);
    linear_part_line(formula, flip, a + stop, b + stop, count - stop, to + stop);
}
