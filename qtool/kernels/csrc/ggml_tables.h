/* GGML's block types whose codes index a table of levels, or a grid of several values at once. */
#pragma once

#include "ggml_linear.h"

static const int8_t IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
static const int8_t TWICE_FLOAT4[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

/* 32 levels from 16 bytes, whose low nibbles come first. */
INLINE void nibble_levels(const int8_t *table, const uint8_t *from, int8_t *to) {
    store_sixteen(to, one_of_sixteen(load_sixteen(table), load_sixteen(from) & 15));
    store_sixteen(to + 16, one_of_sixteen(load_sixteen(table), load_sixteen(from) >> 4));
}

INLINE float from_bits(uint32_t bits) { return load_float(&bits); }

DECODER(iq4_nl) {
    int8_t levels[32];
    nibble_levels(IQ4_LEVELS, block + 2, levels);
    scale_codes(levels, 32, half_at(block, 0), 0, to);
}

/* A float16 factor, and 8 scales of 2 + 4 bits. */
DECODER(iq4_xs) {
    uint32_t high = load_word(block + 2), low = (uint32_t)load_int(block + 4);
    float factor = half_at(block, 0);
    for (size_t group = 0; group < 8; group++, high >>= 2, low >>= 4) {
        int8_t levels[32];
        nibble_levels(IQ4_LEVELS, block + 8 + 16 * group, levels);
        int32_t scale = (int32_t)((low & 15) | (high & 3) << 4) - 32;
        scale_codes(levels, 32, factor * (float)scale, 0, to + 32 * group);
    }
}

/* An E8M0 scale, in which 255 is no NaN. */
DECODER(mxfp4) {
    int8_t levels[32];
    nibble_levels(TWICE_FLOAT4, block + 1, levels);
    uint32_t half_scale = block[0] < 2 ? 0x200000u << block[0] : (block[0] - 1u) << 23;
    scale_codes(levels, 32, from_bits(half_scale), 0, to);
}

/* Four unsigned E4M3 scales, whose NaN counts as 0, each for 8 bytes with low nibbles first. */
DECODER(nvfp4) {
    int8_t levels[64];
    nibble_levels(TWICE_FLOAT4, block + 4, levels);
    nibble_levels(TWICE_FLOAT4, block + 20, levels + 32);
    for (size_t group = 0; group < 4; group++) {
        uint32_t code = block[group] == 127 ? 0 : block[group] & 127;
        float scale = code < 8 ? (float)code * 0x1p-10f : from_bits((code << 20) + (119 << 23));
        const int8_t *own = levels + group / 2 * 32 + group % 2 * 8;
        scale_codes(own, 8, scale, 0, to + 16 * group);
        scale_codes(own + 16, 8, scale, 0, to + 16 * group + 8);
    }
}

/* Eight values from a point's bytes, none of which is 0, negated where `signs` has a bit. */
INLINE void signed_point(uint64_t point, uint32_t signs, float scale, float *to) {
    uint64_t mask = BIT_MASKS[signs], bytes = (point ^ mask) + (mask & ONES);
    scale_codes((const int8_t *)&bytes, 8, scale, 0, to);
}

/* Seven signs, and an eighth that makes the number of minuses even. */
INLINE uint32_t with_parity(uint32_t bits) {
    return (bits & 127) | (uint32_t)__builtin_parity(bits & 127) << 7;
}

INLINE uint64_t two_points(const uint8_t *grid, size_t first, size_t second) {
    return (uint32_t)load_int(grid + 4 * first) | (uint64_t)load_int(grid + 4 * second) << 32;
}

INLINE float odd_times(float factor, uint32_t scale) { return factor * (float)(2 * scale + 1); }

/* For each 32 values, 4 indices, then a word of 4 times 7 signs and a scale. */
DECODER(iq2_xxs) {
    float factor = half_at(block, 0) * 0.125f;
    for (const uint8_t *group = block + 2; group < block + 66; group += 8) {
        uint32_t word = (uint32_t)load_int(group + 4);
        float scale = odd_times(factor, word >> 28);
        for (size_t k = 0; k < 4; k++, to += 8)
            signed_point(load_long(grid + 8 * group[k]), with_parity(word >> 7 * k), scale, to);
    }
}

/* 32 words of a 9-bit index and 7 signs, then a 4-bit scale for each 16 values. */
DECODER(iq2_xs) {
    float factor = half_at(block, 0) * 0.125f;
    uint64_t scales = load_long(block + 66);
    for (size_t group = 0; group < 16; group++, scales >>= 4) {
        float scale = odd_times(factor, scales & 15);
        for (size_t k = 0; k < 2; k++, to += 8) {
            uint32_t word = load_word(block + 2 + 4 * group + 2 * k);
            signed_point(load_long(grid + 8 * (word & 511)), with_parity(word >> 9), scale, to);
        }
    }
}

/* 32 low bytes of indices, 32 bytes of signs, the indices' high bit pairs, and 16 scales. */
DECODER(iq2_s) {
    float factor = half_at(block, 0) * 0.125f;
    uint64_t high = load_long(block + 66), scales = load_long(block + 74);
    for (size_t group = 0; group < 16; group++, scales >>= 4) {
        float scale = odd_times(factor, scales & 15);
        for (size_t k = 0, at = 2 * group; k < 2; k++, at++, to += 8, high >>= 2) {
            size_t index = block[2 + at] | (high & 3) << 8;
            signed_point(load_long(grid + 8 * index), block[34 + at], scale, to);
        }
    }
}

/* 64 indices of 4 values each, then words as in IQ2_XXS. */
DECODER(iq3_xxs) {
    float factor = half_at(block, 0) * 0.25f;
    const uint8_t *index = block + 2;
    for (size_t group = 0; group < 8; group++) {
        uint32_t word = (uint32_t)load_int(block + 66 + 4 * group);
        float scale = odd_times(factor, word >> 28);
        for (size_t k = 0; k < 4; k++, to += 8, index += 2)
            signed_point(two_points(grid, index[0], index[1]), with_parity(word >> 7 * k), scale,
                         to);
    }
}

/* 64 low bytes of indices, their ninth bits, 32 bytes of signs, and 8 scales. */
DECODER(iq3_s) {
    float factor = half_at(block, 0);
    uint32_t scales = (uint32_t)load_int(block + 106);
    for (size_t group = 0; group < 8; group++, scales >>= 4) {
        float scale = odd_times(factor, scales & 15);
        const uint8_t *low = block + 2 + 8 * group;
        size_t high = block[66 + group];
        for (size_t k = 0; k < 4; k++, to += 8, low += 2, high >>= 2) {
            uint64_t point = two_points(grid, low[0] | (high & 1) << 8, low[1] | (high & 2) << 7);
            signed_point(point, block[74 + 4 * group + k], scale, to);
        }
    }
}

/* 32 low bytes of indices, then words of 4 times 3 more bits, a scale, and the grid's half. */
DECODER(iq1_s) {
    float factor = half_at(block, 0) * 0.125f;
    for (size_t group = 0; group < 8; group++) {
        uint32_t word = load_word(block + 34 + 2 * group);
        float scale = odd_times(factor, word >> 12 & 7);
        for (size_t k = 0; k < 4; k++, to += 8) {
            size_t index = block[2 + 4 * group + k] | (word >> 3 * k & 7) << 8 | word >> 15 << 11;
            scale_codes((const int8_t *)grid + 8 * index, 8, scale, 0, to);
        }
    }
}

/* 32 low bytes and 32 high nibbles of indices, then 4 words of 4 scales and a part of the factor.
 */
DECODER(iq1_m) {
    uint64_t words = load_long(block + 48);
    uint16_t half =
        (words >> 12 & 15) | (words >> 24 & 0xF0) | (words >> 36 & 0xF00) | (words >> 48 & 0xF000);
    Words halves = {half};
    float factor = half_at((const uint8_t *)&halves, 0) * 0.125f;
    for (size_t group = 0; group < 16; group++) {
        float scale = odd_times(factor, words >> (group / 4 * 16 + group % 4 * 3) & 7);
        for (size_t k = 0; k < 2; k++, to += 8) {
            size_t index = block[2 * group + k] | (block[32 + group] >> 4 * k & 15) << 8;
            scale_codes((const int8_t *)grid + 8 * index, 8, scale, 0, to);
        }
    }
}
