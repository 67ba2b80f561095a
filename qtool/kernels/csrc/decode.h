/* Rounding real values to an output format. */
#pragma once

#include "source.h"

/* The floats are in the order of Format. */
static const struct {
    const char *name;
    size_t size;
    float largest;
    float overflow; /* the lowest value that rounds to infinity */
} OUTPUTS[] = {
    {"float32", 4, FLT_MAX, INFINITY},
    {"float16", 2, 65504, 65520},
    {"bfloat16", 2, 0x1.FEp127f, 0x1.FFp127f},
    {"bool", 1, INFINITY, INFINITY},
};

typedef enum { COUNT_OVERFLOW, SATURATE, KEEP_INFINITY } Overflow;
static const char *const OVERFLOWS[] = {"error", "saturate", "inf"};

typedef struct {
    size_t format;
    Overflow overflow;
    uint8_t *data; /* where the next value goes */
    int64_t overflows;
} Output;

/* Take a format, what to do on overflow, and an array for `count` values. */
static Output take_float_output(Call *call, size_t count) {
    Output output = {.format = TAKE_CHOICE(call, OUTPUTS)};
    output.overflow = (Overflow)TAKE_CHOICE(call, OVERFLOWS);
    output.data = take_output(call, count, OUTPUTS[output.format].size);
    return output;
}

static bool narrow_bfloat16(const Loose *values, size_t count, uint8_t *to) {
    Words peak = {0};
#pragma GCC unroll 2
    for (size_t i = 0; i < count; i += 2 * LANES) {
        Words low, high;
        split_words((Floats[]){load_floats(values + i), load_floats(values + i + LANES)}, &low,
                    &high);
        peak = greater_words(peak, high + high);
        /* Round up above the half, and at the half if that makes the result even. */
        store_words(to + 2 * i, high - (Words)((Shorts)((low ^ 0x8000) | (high & 1)) > 0));
    }
    return any((Ints)(peak >= 0x7F7F * 2));
}

/* Write whole chunks as if all were ordinary, and say whether any may be NaN or too large. */
static bool narrow(size_t format, const Loose *values, size_t count, uint8_t *to) {
    if (format == BFLOAT16) return narrow_bfloat16(values, count, to);
    Ints peak = {0};
    for (size_t i = 0; i < count; i += 4 * LANES) {
        Ints nonzero[4];
        if (format == FLOAT32)
            for (size_t k = 0; k < 4 * LANES; k += 16) expect(to + 4 * (i + k));
#pragma GCC unroll 4
        for (size_t k = 0; k < 4; k++) {
            size_t at = i + k * LANES;
            Floats value = load_floats(values + at);
            peak = raise_peak(peak, value);
            nonzero[k] = -(value != 0);
            if (format == FLOAT32) store_floats(to + 4 * at, value);
            else if (format == FLOAT16) store_f16(to + 2 * at, value);
        }
        if (format > BFLOAT16) store_bytes(to + i, to_bytes(nonzero, 1));
    }
    return exceeds(peak, OUTPUTS[format].largest);
}

/* Give every NaN the same bits, and count or cap what is too large. */
static void tame(Output *output, const Loose *values, size_t count, float *to) {
    Floats cap = splat(output->overflow == SATURATE ? OUTPUTS[output->format].largest : INFINITY);
    Ints overflows = {0};
    for (size_t i = 0; i < count; i += LANES) {
        Floats value = load_floats(values + i);
        overflows -= is_finite(value) & (magnitude(value) >= OUTPUTS[output->format].overflow);
        store_floats(to + i,
                     pick(value != value, (Floats)splat_int(0x7FC00000), clamp(value, -cap, cap)));
    }
    if (output->overflow == COUNT_OVERFLOW) output->overflows += total(overflows);
}

static void write_floats(Output *output, const Loose *values, size_t count) {
    Strip spare, tamed;
    uint8_t *to = padded_output(output->data, count, &spare);
    if (narrow(output->format, values, padded(count), to)) {
        tame(output, values, padded(count), tamed.at);
        narrow(output->format, tamed.at, padded(count), to);
    }
    finish_output(output->data, to, count * OUTPUTS[output->format].size);
    output->data += count * OUTPUTS[output->format].size;
}

INLINE void dequantize_as(Format format, const uint8_t *from, Affine affine, size_t count,
                          uint8_t *to) {
    for (size_t i = 0; i < count; i += 16) {
        expect(from + i), expect(to + 4 * i);
#pragma GCC unroll 4
        for (size_t at = i; at < i + 16; at += LANES)
            store_floats(to + 4 * at,
                         to_floats(load_integers(format, from, at) - affine.zero_point) *
                             affine.scale);
    }
}

/* 8-bit codes under one scale go straight to float32. Returns how many values that was. */
static size_t decode_fused(Source *source, Output *output) {
    Piece *piece = &source->pieces[0];
    Format format = piece->coding.format;
    Affine affine;
    if (source->operation != NO_OPERATION || output->format != FLOAT32 ||
        (format != INT8 && format != UINT8) || !single_affine(&piece->scaling, &affine))
        return 0;
    size_t count = source->count - source->count % STRIP;
    if (format == INT8) dequantize_as(INT8, piece->data, affine, count, output->data);
    else dequantize_as(UINT8, piece->data, affine, count, output->data);
    piece->data += count, output->data += 4 * count;
    return count;
}

/* (source, format, overflow, out) -> overflows */
static void decode(Call *call) {
    Source source;
    take_source(call, &source);
    Output output = take_float_output(call, source.count);
    if (!ready(call)) return;
    for (size_t done = decode_fused(&source, &output); done < source.count; done += STRIP) {
        size_t count = MIN(STRIP, source.count - done);
        write_floats(&output, read_source(&source, count), count);
    }
    give_integer(call, output.overflows);
}
