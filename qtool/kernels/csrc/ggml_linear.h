/* GGML's block types whose levels are evenly spaced. */
#pragma once

#include "decode.h"

/* From one block to its values. Only IQ1 to IQ3 have a grid. */
#define DECODER(type) \
    static void type(const uint8_t *block, __attribute__((unused)) const uint8_t *grid, float *to)

/* Reads a whole vector, so at least 16 bytes of the block must start at `from`. */
INLINE float half_at(const uint8_t *from, int index) { return load_f16(from)[index]; }

INLINE float half_before(const uint8_t *end) { return half_at(end - 2 * LANES, LANES - 1); }

/* Subtracting +0 changes no value, and the compiler drops it. */
INLINE void scale_codes(const int8_t *codes, size_t count, float scale, float offset, float *to) {
    for (size_t i = 0; i < count; i += LANES)
        store_floats(to + i, to_floats(load_i8(codes + i)) * scale - offset);
}

INLINE void scale_groups(const int8_t *codes, size_t length, const float *scales, float *to) {
    for (size_t group = 0; group < 256 / length; group++)
        scale_codes(codes + length * group, length, scales[group], 0, to + length * group);
}

/* Entry b has a byte of ones for each bit of b that is set. */
#define ONES UINT64_C(0x0101010101010101)
#define MASK(b) ((((((b) * ONES) & UINT64_C(0x8040201008040201)) + 127 * ONES) >> 7 & ONES) * 255)
#define MASKS_4(b) MASK(b), MASK(b + 1), MASK(b + 2), MASK(b + 3)
#define MASKS_16(b) MASKS_4(b), MASKS_4(b + 4), MASKS_4(b + 8), MASKS_4(b + 12)
#define MASKS_64(b) MASKS_16(b), MASKS_16(b + 16), MASKS_16(b + 32), MASKS_16(b + 48)
static const uint64_t BIT_MASKS[256] = {MASKS_64(0), MASKS_64(64), MASKS_64(128), MASKS_64(192)};

/* 256 codes from 64 bytes, in which values that lie 32 apart share a byte. */
INLINE void bit_pairs(const uint8_t *from, int8_t lowest, int8_t *to) {
#pragma GCC unroll 16
    for (size_t group = 0; group < 16; group++) {
        Sixteen bytes = load_sixteen(from + group / 8 * 32 + group % 2 * 16);
        store_sixteen(to + 16 * group, (bytes >> (group & 6) & 3) + (uint8_t)lowest);
    }
}

/* A float16 scale and 32 signed bytes. */
DECODER(q8_0) { scale_codes((const int8_t *)block + 2, 32, half_at(block, 0), 0, to); }

/* A float16 scale and 16 bytes, whose low nibbles come first. */
DECODER(q4_0) {
    float scale = half_at(block, 0);
    for (size_t i = 0; i < 16; i += LANES) {
        Ints pair = load_u8(block + 2 + i);
        store_floats(to + i, to_floats((pair & 15) - 8) * scale);
        store_floats(to + 16 + i, to_floats((pair >> 4) - 8) * scale);
    }
}

/* 32 codes from 16 bytes, whose low nibbles come first, and perhaps from 4 bytes of fifth bits. */
INLINE void short_codes(const uint8_t *nibbles, const uint8_t *fifth, int8_t lowest, int8_t *to) {
    for (size_t half = 0; half < 2; half++) {
        Sixteen codes = load_sixteen(nibbles) >> 4 * half & 15;
        if (fifth) {
            typedef uint64_t Pair __attribute__((vector_size(16)));
            codes |=
                (Sixteen)(Pair){BIT_MASKS[fifth[2 * half]], BIT_MASKS[fifth[2 * half + 1]]} & 16;
        }
        store_sixteen(to + 16 * half, codes + (uint8_t)lowest);
    }
}

DECODER(q4_1) {
    int8_t codes[32];
    short_codes(block + 4, NULL, 0, codes);
    scale_codes(codes, 32, half_at(block, 0), -half_at(block, 1), to);
}

DECODER(q5_0) {
    int8_t codes[32];
    short_codes(block + 6, block + 2, -16, codes);
    scale_codes(codes, 32, half_at(block, 0), 0, to);
}

DECODER(q5_1) {
    int8_t codes[32];
    short_codes(block + 8, block + 4, 0, codes);
    scale_codes(codes, 32, half_at(block, 0), -half_at(block, 1), to);
}

/* Two float16 factors, then 12 bytes with a 6-bit scale and minimum for each of 8 groups. */
INLINE void k_groups(const uint8_t *block, const uint8_t *fifth_bits, const uint8_t *nibbles,
                     float *to) {
    float scales[8], offsets[8];
    uint32_t a = (uint32_t)load_int(block + 4), b = (uint32_t)load_int(block + 8),
             c = (uint32_t)load_int(block + 12);
    uint32_t six_bits[4] = {a & 0x3F3F3F3F, (c & 0x0F0F0F0F) | (a >> 2 & 0x30303030),
                            b & 0x3F3F3F3F, (c >> 4 & 0x0F0F0F0F) | (b >> 2 & 0x30303030)};
    int8_t factors[16];
    memcpy(factors, six_bits, sizeof factors);
    scale_codes(factors, 8, half_at(block, 0), 0, scales);
    scale_codes(factors + 8, 8, half_at(block, 1), 0, offsets);
    for (int group = 0; group < 8; group += 2, nibbles += 32, to += 64) {
        for (size_t i = 0; i < 32; i += LANES) {
            Ints pair = load_u8(nibbles + i), low = pair & 15, high = pair >> 4;
            if (fifth_bits) {
                Ints bits = load_u8(fifth_bits + i) >> group;
                low |= bits << 4 & 16;
                high |= bits << 3 & 16;
            }
            store_floats(to + i, to_floats(low) * scales[group] - offsets[group]);
            store_floats(to + 32 + i, to_floats(high) * scales[group + 1] - offsets[group + 1]);
        }
    }
}

DECODER(q4_k) { k_groups(block, NULL, block + 16, to); }
DECODER(q5_k) { k_groups(block, block + 16, block + 48, to); }

/* 128 bytes of nibbles, 64 of high bit pairs, 16 signed scales and a float16 factor. */
DECODER(q6_k) {
    int8_t codes[256];
    float scales[16];
    for (size_t half = 0; half < 2; half++) {
        const uint8_t *low = block + 64 * half, *high = block + 128 + 32 * half;
        int8_t *code = codes + 128 * half;
        for (size_t i = 0; i < 32; i++) {
            code[i] = (int8_t)(((low[i] & 15) | (high[i] << 4 & 48)) - 32);
            code[i + 32] = (int8_t)(((low[i + 32] & 15) | (high[i] << 2 & 48)) - 32);
            code[i + 64] = (int8_t)((low[i] >> 4 | (high[i] & 48)) - 32);
            code[i + 96] = (int8_t)((low[i + 32] >> 4 | (high[i] >> 2 & 48)) - 32);
        }
    }
    scale_codes((const int8_t *)block + 192, 16, half_before(block + 210), 0, scales);
    scale_groups(codes, 16, scales, to);
}

/* 16 pairs of a 4-bit scale and minimum, 64 bytes of bit pairs, and two float16 factors. */
DECODER(q2_k) {
    int8_t codes[256], factors[32];
    float scales[32];
    store_sixteen(factors, load_sixteen(block) & 15);
    store_sixteen(factors + 16, load_sixteen(block) >> 4);
    scale_codes(factors, 16, half_before(block + 82), 0, scales);
    scale_codes(factors + 16, 16, half_before(block + 84), 0, scales + 16);
    bit_pairs(block + 16, 0, codes);
    for (size_t group = 0; group < 16; group++)
        scale_codes(codes + 16 * group, 16, scales[group], scales[16 + group], to + 16 * group);
}

/* 32 bytes of third bits, 64 of bit pairs, 16 scales of 4 + 2 bits, and a float16 factor. */
DECODER(q3_k) {
    int8_t codes[256], factors[16];
    float scales[16];
    for (size_t i = 0; i < 4; i++) {
        uint32_t low = (uint32_t)load_int(block + 96 + 4 * (i % 2)) >> i / 2 * 4 & 0x0F0F0F0F;
        uint32_t high = (uint32_t)load_int(block + 104) >> 2 * i & 0x03030303;
        store_int(factors + 4 * i, (int32_t)(((low | high << 4) + 0x60606060) ^ 0x80808080));
    }
    scale_codes(factors, 16, half_before(block + 110), 0, scales);
    bit_pairs(block + 32, -4, codes);
#pragma GCC unroll 16
    for (size_t group = 0; group < 16; group++) {
        Sixteen third = (load_sixteen(block + group % 2 * 16) >> group / 2 & 1) << 2;
        store_sixteen(codes + 16 * group, load_sixteen(codes + 16 * group) + third);
    }
    scale_groups(codes, 16, scales, to);
}

/* Five digits of base 3 in a byte, as a fraction of 256. */
INLINE void trits(const uint8_t *from, size_t run, size_t digits, int8_t *to) {
    for (uint8_t digit = 0, power = 1; digit < digits; digit++, power *= 3)
        for (size_t i = 0; i < run; i++) {
            uint8_t rest = (uint8_t)(from[i] * power);
            to[digit * run + i] = (int8_t)((rest >= 171) - (rest < 86));
        }
}

DECODER(tq1_0) {
    int8_t codes[256];
    trits(block, 32, 5, codes);
    trits(block + 32, 16, 5, codes + 160);
    trits(block + 48, 4, 4, codes + 240);
    scale_codes(codes, 256, half_before(block + 54), 0, to);
}

DECODER(tq2_0) {
    int8_t codes[256];
    bit_pairs(block, -1, codes);
    scale_codes(codes, 256, half_before(block + 66), 0, to);
}

/* A float16 magnitude, then a bit for each value: 1 for plus. */
DECODER(q1_0) {
    int8_t codes[128];
    for (size_t i = 0; i < 16; i++) store_long(codes + 8 * i, ~BIT_MASKS[block[2 + i]] | ONES);
    scale_codes(codes, 128, half_at(block, 0), 0, to);
}

/* A float16 scale, then two bits for each value, which are 1 more than its code. */
INLINE void q2_0_of(size_t count, const uint8_t *block, float *to) {
    int8_t codes[128];
    for (size_t i = 0; i < count / 4; i++)
        for (size_t k = 0; k < 4; k++) codes[4 * i + k] = (int8_t)((block[2 + i] >> 2 * k & 3) - 1);
    scale_codes(codes, count, half_at(block, 0), 0, to);
}

DECODER(q2_0) { q2_0_of(64, block, to); }
DECODER(q2_0_long) { q2_0_of(128, block, to); }
