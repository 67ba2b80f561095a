/* The commonest block types of GGUF files, with the arithmetic of the `gguf` package. */
#pragma once

#include "decode.h"

/* Reads a whole vector, so at least 16 bytes of the block must start at `from`. */
INLINE float half_at(const uint8_t *from, int index) { return load_f16(from)[index]; }

/* Subtracting +0 changes no value, and the compiler drops it. */
INLINE void scale_codes(const int8_t *codes, size_t count, float scale, float offset, float *to) {
    for (size_t i = 0; i < count; i += LANES)
        store_floats(to + i, to_floats(load_i8(codes + i)) * scale - offset);
}

/* A float16 scale and 32 signed bytes. */
static void q8_0(const uint8_t *block, float *to) {
    scale_codes((const int8_t *)block + 2, 32, half_at(block, 0), 0, to);
}

/* A float16 scale and 16 bytes, whose low nibbles come first. */
static void q4_0(const uint8_t *block, float *to) {
    float scale = half_at(block, 0);
    for (size_t i = 0; i < 16; i += LANES) {
        Ints pair = load_u8(block + 2 + i);
        store_floats(to + i, to_floats((pair & 15) - 8) * scale);
        store_floats(to + 16 + i, to_floats((pair >> 4) - 8) * scale);
    }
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

static void q4_k(const uint8_t *block, float *to) { k_groups(block, NULL, block + 16, to); }
static void q5_k(const uint8_t *block, float *to) { k_groups(block, block + 16, block + 48, to); }

/* 128 bytes of nibbles, 64 of high bit pairs, 16 signed scales and a float16 factor. */
static void q6_k(const uint8_t *block, float *to) {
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
    scale_codes((const int8_t *)block + 192, 16, half_at(block + 210 - 2 * LANES, LANES - 1), 0,
                scales);
    for (size_t group = 0; group < 16; group++)
        scale_codes(codes + 16 * group, 16, scales[group], 0, to + 16 * group);
}

static const struct {
    const char *name;
    size_t bytes, values;
    void (*decode)(const uint8_t *, float *);
} GGML_TYPES[] = {
    {"Q8_0", 34, 32, q8_0},   {"Q4_0", 18, 32, q4_0},   {"Q4_K", 144, 256, q4_k},
    {"Q5_K", 176, 256, q5_k}, {"Q6_K", 210, 256, q6_k},
};

/* (type, blocks, data, format, overflow, out) -> overflows */
static void decode_ggml(Call *call) {
    size_t type = TAKE_CHOICE(call, GGML_TYPES), blocks = take_count(call);
    size_t bytes = GGML_TYPES[type].bytes, values = GGML_TYPES[type].values;
    const uint8_t *from = take_input(call, blocks, bytes);
    Output output = take_float_output(call, product(call, blocks, values));
    if (!ready(call)) return;
    while (blocks) {
        Strip strip;
        size_t count = 0;
        for (; blocks && count < STRIP; blocks--, from += bytes, count += values)
            GGML_TYPES[type].decode(from, strip.at + count);
        write_floats(&output, strip.at, count);
    }
    give_integer(call, output.overflows);
}
