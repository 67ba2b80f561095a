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

INLINE Ints to_bfloat16(Floats value) {
    Bits bits = (Bits)value;
    return (Ints)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

INLINE Ints narrow_as(size_t format, const Loose *values, size_t count, uint8_t *to) {
    Ints peak = {0};
    for (size_t i = 0; i < count; i += 4 * LANES) {
        Ints codes[4];
        for (size_t k = 0, at = i; k < 4; k++, at += LANES) {
            Floats value = load_floats(values + at);
            if (format <= BFLOAT16) peak = raise_peak(peak, value);
            if (format == FLOAT32) store_floats(to + 4 * at, value);
            else if (format == FLOAT16) store_f16(to + 2 * at, value);
            else codes[k] = format == BFLOAT16 ? to_bfloat16(value) : -(value != 0);
        }
        if (format == BFLOAT16) {
            store_words(to + 2 * i, codes);
            store_words(to + 2 * i + 4 * LANES, codes + 2);
        } else if (format > BFLOAT16) {
            store_bytes(to + i, codes);
        }
    }
    return peak;
}

/* Write whole chunks as if all were ordinary, and say whether any was NaN or too large. */
static bool narrow(size_t format, const Loose *values, size_t count, uint8_t *to) {
    Ints peak;
    switch (format) {
    case FLOAT32: peak = narrow_as(FLOAT32, values, count, to); break;
    case FLOAT16: peak = narrow_as(FLOAT16, values, count, to); break;
    case BFLOAT16: peak = narrow_as(BFLOAT16, values, count, to); break;
    default: peak = narrow_as(BFLOAT16 + 1, values, count, to);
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
        store_floats(to + i, pick(value != value, (Floats)splat_int(0x7FC00000), clamp(value, -cap, cap)));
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

/* (source, format, overflow, out) -> overflows */
static void decode(Call *call) {
    Source source;
    take_source(call, &source);
    Output output = take_float_output(call, source.count);
    if (!ready(call)) return;
    for (size_t done = 0; done < source.count; done += STRIP) {
        size_t count = MIN(STRIP, source.count - done);
        write_floats(&output, read_source(&source, count), count);
    }
    give_integer(call, output.overflows);
}
