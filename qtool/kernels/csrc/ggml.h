/* Decoding the block types of GGUF files, with the arithmetic of the `gguf` package. */
#pragma once

#include "ggml_tables.h"

static const struct {
    const char *name;
    size_t bytes, values, grid_bytes;
    void (*decode)(const uint8_t *block, const uint8_t *grid, float *to);
} GGML_TYPES[] = {
    {"Q8_0", 34, 32, 0, q8_0},
    {"Q4_0", 18, 32, 0, q4_0},
    {"Q4_1", 20, 32, 0, q4_1},
    {"Q5_0", 22, 32, 0, q5_0},
    {"Q5_1", 24, 32, 0, q5_1},
    {"Q2_K", 84, 256, 0, q2_k},
    {"Q3_K", 110, 256, 0, q3_k},
    {"Q4_K", 144, 256, 0, q4_k},
    {"Q5_K", 176, 256, 0, q5_k},
    {"Q6_K", 210, 256, 0, q6_k},
    {"TQ1_0", 54, 256, 0, tq1_0},
    {"TQ2_0", 66, 256, 0, tq2_0},
    {"Q1_0", 18, 128, 0, q1_0},
    {"Q2_0", 18, 64, 0, q2_0},
    {"Q2_0_LONG", 34, 128, 0, q2_0_long},
    {"IQ4_NL", 18, 32, 0, iq4_nl},
    {"IQ4_XS", 136, 256, 0, iq4_xs},
    {"MXFP4", 17, 32, 0, mxfp4},
    {"NVFP4", 36, 64, 0, nvfp4},
    {"IQ2_XXS", 66, 256, 2048, iq2_xxs},
    {"IQ2_XS", 74, 256, 4096, iq2_xs},
    {"IQ2_S", 82, 256, 8192, iq2_s},
    {"IQ3_XXS", 98, 256, 1024, iq3_xxs},
    {"IQ3_S", 110, 256, 2048, iq3_s},
    {"IQ1_S", 50, 256, 32768, iq1_s},
    {"IQ1_M", 56, 256, 32768, iq1_m},
};

/* (type, blocks, data, grid, format, overflow, out) -> overflows */
static void decode_ggml(Call *call) {
    size_t type = TAKE_CHOICE(call, GGML_TYPES), blocks = take_count(call);
    size_t bytes = GGML_TYPES[type].bytes, values = GGML_TYPES[type].values;
    const uint8_t *from = take_input(call, blocks, bytes);
    const uint8_t *grid = take_input(call, GGML_TYPES[type].grid_bytes, 1);
    Output output = take_float_output(call, product(call, blocks, values));
    if (!ready(call)) return;
    while (blocks) {
        Strip strip;
        size_t count = 0;
        for (; blocks && count < STRIP; blocks--, from += bytes, count += values)
            GGML_TYPES[type].decode(from, grid, strip.at + count);
        write_floats(&output, strip.at, count);
    }
    give_integer(call, output.overflows);
}
