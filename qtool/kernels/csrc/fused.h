/* Quantizing to 8 bits, and arithmetic on such codes, with one scale each, in a single pass.
 *
 * The arithmetic is that of the general path. Quantized operators are mostly of this kind, and
 * with so little work per value, passing through strips would take most of the time.
 */
#pragma once

#include "codes.h"
#include "source.h"

INLINE void fused_as(Format format, bool multiply, Rule rule, const Source *source,
                     const Affine affines[3], const Encoder *encoder, size_t count, uint8_t *to) {
    const uint8_t *first = source->pieces[0].data, *second = source->pieces[1].data;
    Affine a = affines[0], b = affines[1], result = affines[2];
    int32_t low = encoder->low, span = encoder->high - low;
    for (size_t i = 0; i < count; i += 4 * LANES) {
        Ints codes[4];
        expect(first + i), expect(second + i);
#pragma GCC unroll 4
        for (size_t k = 0; k < 4; k++) {
            Floats x =
                to_floats(load_integers(format, first, i + k * LANES) - a.zero_point) * a.scale;
            Floats y =
                to_floats(load_integers(format, second, i + k * LANES) - b.zero_point) * b.scale;
            codes[k] = rounded(rule, (multiply ? x * y : x + y) / result.scale) +
                       (result.zero_point - low);
        }
        store_bytes(to + i, to_bytes(codes, (uint8_t)span) + (uint8_t)low);
    }
}

/* Gives up, with 0, on a NaN or huge quotient. Memory serves several streams faster than one. */
INLINE size_t quantize_as(Rule rule, const uint8_t *from, Affine result, const Encoder *encoder,
                          size_t count, uint8_t *to) {
    int32_t low = encoder->low, span = encoder->high - low;
    for (size_t start = 0, quarter = count / 4; start < quarter; start += 4 * LANES) {
        Ints peak = {0};
        for (size_t i = start; i < count; i += quarter) {
            Ints codes[4];
            for (size_t k = 0; k < 4 * LANES; k += 16) expect(from + 4 * (i + k));
#pragma GCC unroll 4
            for (size_t k = 0; k < 4; k++) {
                Floats quotient = load_floats(from + 4 * (i + k * LANES)) / result.scale;
                peak = raise_peak(peak, quotient);
                codes[k] =
                    (Ints)((Bits)rounded(rule, quotient) + (uint32_t)(result.zero_point - low));
            }
            store_bytes(to + i, to_bytes(codes, (uint8_t)span) + (uint8_t)low);
        }
        if (exceeds(peak, QUOTIENT_LIMIT)) return 0;
    }
    return count;
}

static size_t quantize_fused(Piece *piece, const Encoder *encoder, const Scaling *scaling,
                             uint8_t *to) {
    Affine result;
    if (piece->coding.format != FLOAT32 || piece->scaling.arrays[SCALE] ||
        encoder->rule > HALF_AWAY || !single_affine(scaling, &result))
        return 0;
    size_t count = piece->count - piece->count % STRIP;
    count = encoder->rule == HALF_EVEN
                ? quantize_as(HALF_EVEN, piece->data, result, encoder, count, to)
                : quantize_as(HALF_AWAY, piece->data, result, encoder, count, to);
    piece->data += 4 * count;
    return count;
}

/* Encode the whole strips of a source that qualifies, and say how many values that was. */
static size_t encode_fused(Source *source, const Encoder *encoder, const Scaling *scaling,
                           uint8_t *to) {
    Piece *a = &source->pieces[0], *b = &source->pieces[1];
    Affine affines[3];
    if (source->operation == NO_OPERATION) return quantize_fused(a, encoder, scaling, to);
    if (source->operation > MUL || encoder->rule > HALF_AWAY || a->count != b->count) return 0;
    Format format = a->coding.format;
    if (format != b->coding.format || (format != INT8 && format != UINT8)) return 0;
    if (!single_affine(&a->scaling, &affines[0]) || !single_affine(&b->scaling, &affines[1]) ||
        !single_affine(scaling, &affines[2]))
        return 0;
    /* The loop has no guard against NaN or huge quotients, so they must be impossible. */
    bool multiply = source->operation == MUL;
    float x = 512 * fabsf(affines[0].scale), y = 512 * fabsf(affines[1].scale);
    if (!((multiply ? x * y : x + y) / fabsf(affines[2].scale) <= QUOTIENT_LIMIT)) return 0;
    if (source->operation == SUB) affines[1].scale = -affines[1].scale;

    size_t count = source->count - source->count % STRIP;
#define AS(format, multiply, rule) \
    fused_as(format, multiply, rule, source, affines, encoder, count, to)
#define ROUNDED(format, multiply) \
    (encoder->rule == HALF_EVEN ? AS(format, multiply, HALF_EVEN) : AS(format, multiply, HALF_AWAY))
    if (format == INT8) multiply ? ROUNDED(INT8, true) : ROUNDED(INT8, false);
    else multiply ? ROUNDED(UINT8, true) : ROUNDED(UINT8, false);
#undef ROUNDED
#undef AS
    a->data += count;
    b->data += count;
    return count;
}
