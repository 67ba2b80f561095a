/* From stored data to float32: `float32(data - zero_point) * scale + bias`. */
#pragma once

#include "strips.h"

typedef enum {
    FLOAT32,
    FLOAT16,
    BFLOAT16,
    INT8,
    UINT8,
    INT16,
    UINT16,
    INT32,
    E4M3,
    E5M2,
    TABLE
} Format;

static const struct {
    const char *name;
    size_t size;
} FORMATS[] = {
    {"float32", 4},       {"float16", 2},     {"bfloat16", 2}, {"int8", 1},
    {"uint8", 1},         {"int16", 2},       {"uint16", 2},   {"int32", 4},
    {"float8_e4m3fn", 1}, {"float8_e5m2", 1}, {"table", 1},
};

typedef struct {
    Format format;
    float table[256];
    uint8_t planes[4][16]; /* the first 16 entries again, for `look_up` */
} Coding;

typedef struct {
    const uint8_t *data; /* the next value */
    size_t count;
    Coding coding;
    Scaling scaling;
} Piece;

/* Take a format's name, or a table of float32 values. */
static void take_coding(Call *call, Coding *coding) {
    if (!is_next(call, BUFFER)) {
        coding->format = (Format)take_choice(call, FORMATS, sizeof *FORMATS, TABLE);
        return;
    }
    coding->format = TABLE;
    size_t entries = MIN(call->next->size / 4, 256);
    const uint8_t *table = take_input(call, entries, 4);
    if (call->error) return;
    for (size_t i = 0; i < 256; i++)
        coding->table[i] = i < entries ? load_float(table + 4 * i) : NAN;
    for (size_t i = 0; i < 64; i++) coding->planes[i % 4][i / 4] = ((uint8_t *)coding->table)[i];
}

/* Take (count, coding, data, scaling). */
static void take_piece(Call *call, Piece *piece) {
    take_tuple(call, 4);
    piece->count = take_count(call);
    take_coding(call, &piece->coding);
    piece->data = take_input(call, piece->count, FORMATS[piece->coding.format].size);
    take_scaling(call, &piece->scaling, piece->count);
}

INLINE Ints load_integers(Format format, const uint8_t *from, size_t i) {
    switch (format) {
    case INT8: return load_i8(from + i);
    case UINT8: return load_u8(from + i);
    case INT16: return load_i16(from + 2 * i);
    case UINT16: return load_u16(from + 2 * i);
    default: return load_ints(from + 4 * i);
    }
}

/* Store `value`, an expression of `i`, at `to + i` for `count` values; the second also scales it.
 */
#define EACH_VECTOR(value) \
    for (size_t chunk = 0; chunk < count; chunk += CHUNK) \
        for (size_t k = 0, i = chunk; k < CHUNK / LANES; k++, i += LANES) \
    store_floats(to + i, value)

#define SCALED(value) \
    do { \
        if (scale) EACH_VECTOR((value) * load_floats(scale + i)); \
        else EACH_VECTOR(value); \
    } while (0)

INLINE void widen_integers(Format format, const uint8_t *from, const Scaling *scaling, size_t count,
                           float *to) {
    const float *scale = parameter(scaling, SCALE), *zero = parameter(scaling, ZERO_POINT);
    if (!zero) {
        SCALED(to_floats(load_integers(format, from, i)));
    } else if (format != INT32 && !scaling->far_zero_point) {
        EACH_VECTOR(to_floats(load_integers(format, from, i) - load_ints(zero + i)) *
                    load_floats(scale + i));
    } else {
        for (size_t i = 0; i < count; i++) {
            int64_t code = load_integers(format, from, i - i % LANES)[i % LANES];
            to[i] = (float)(code - load_int(zero + i)) * scale[i];
        }
    }
}

static void widen_table(const Coding *restrict coding, const uint8_t *from, const float *scale,
                        size_t count, float *to) {
#ifdef HAVE_LOOK_UP
    uint8_t used_bits = 0;
    for (size_t i = 0; i < count; i++) used_bits |= from[i];
    if (used_bits < 16) {
        for (size_t i = 0; i < count; i += 4 * LANES) {
            Floats values[4];
            look_up(coding->planes, load_bytes(from + i), values);
            for (size_t k = 0, at = i; k < 4; k++, at += LANES)
                store_floats(to + at, scale ? values[k] * load_floats(scale + at) : values[k]);
        }
        return;
    }
#endif
    for (size_t i = 0; i < count; i++) to[i] = coding->table[from[i]];
    SCALED(load_floats(to + i));
}

/* Float8 fits inside float16, which the CPU widens, subnormals included. */
static void widen_float8(Format format, const uint8_t *from, const float *scale, size_t count,
                         float *to) {
    uint16_t halves[STRIP];
    if (format == E5M2) {
        for (size_t i = 0; i < count; i++) halves[i] = (uint16_t)(from[i] << 8);
        SCALED(load_f16(halves + i));
        return;
    }
    for (size_t i = 0; i < count; i++) {
        uint16_t half = (uint16_t)((int8_t)from[i] * 128) & 0xBFFF;
        /* Only NaN, which is all ones, carries into the fifth bit of the exponent. */
        halves[i] = half | ((uint16_t)(half + 0x80) & 0x4000);
    }
    SCALED(load_f16(halves + i) * 256);
}

/* Decode `count` values, which are whole chunks, with the parameters already spread. */
static void widen(const Coding *coding, const uint8_t *from, const Scaling *scaling, size_t count,
                  float *to) {
    const float *scale = parameter(scaling, SCALE), *bias = parameter(scaling, BIAS);
    switch (coding->format) {
    case FLOAT32: SCALED(load_floats(from + 4 * i)); break;
    case FLOAT16: SCALED(load_f16(from + 2 * i)); break;
    case BFLOAT16: SCALED((Floats)((Bits)load_u16(from + 2 * i) << 16)); break;
    case INT8: widen_integers(INT8, from, scaling, count, to); break;
    case UINT8: widen_integers(UINT8, from, scaling, count, to); break;
    case INT16: widen_integers(INT16, from, scaling, count, to); break;
    case UINT16: widen_integers(UINT16, from, scaling, count, to); break;
    case INT32: widen_integers(INT32, from, scaling, count, to); break;
    case E4M3:
    case E5M2: widen_float8(coding->format, from, scale, count, to); break;
    case TABLE: widen_table(coding, from, scale, count, to); break;
    }
    if (bias) EACH_VECTOR(load_floats(to + i) + load_floats(bias + i));
}

/* The next `count` values: in `strip`, or where they lie if they need no work. */
static const Loose *read_piece(Piece *piece, size_t count, Strip *strip) {
    Strip spare;
    Format format = piece->coding.format;
    const uint8_t *from = piece->data;
    piece->data += count * FORMATS[format].size;
    if (format == FLOAT32 && !piece->scaling.arrays[SCALE] && count % CHUNK == 0)
        return (const Loose *)from;
    next_parameters(&piece->scaling, count);
    from = padded_input(from, count, FORMATS[format].size, &spare);
    widen(&piece->coding, from, &piece->scaling, padded(count), strip->at);
    return strip->at;
}
