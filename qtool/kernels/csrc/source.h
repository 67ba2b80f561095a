/* An operand, read strip by strip: one piece, or an operation on two. */
#pragma once

#include "piece.h"

typedef enum {
    ADD,
    SUB,
    MUL,
    DIV,
    MINIMUM,
    MAXIMUM,
    SQUARED_DIFF,
    POWER,
    PRELU,
    EQUAL,
    NOT_EQUAL,
    GREATER,
    GREATER_EQUAL,
    LESS,
    LESS_EQUAL,
    NO_OPERATION,
} Operation;

static const char *const OPERATIONS[] = {
    "add",   "sub",   "mul",       "div",     "min",           "max",  "squared_diff", "power",
    "prelu", "equal", "not_equal", "greater", "greater_equal", "less", "less_equal",
};

typedef struct {
    size_t count;
    Operation operation;
    Piece pieces[2];
    Strip strips[2];
} Source;

/* Take a piece, or (operation, piece, piece), where a piece of one value stands for all. */
static void take_source(Call *call, Source *source) {
    Piece *a = &source->pieces[0], *b = &source->pieces[1];
    source->operation = NO_OPERATION;
    if (!is_next(call, TUPLE) || call->next->integer != 3) {
        take_piece(call, a);
        source->count = a->count;
        return;
    }
    take_tuple(call, 3);
    source->operation = (Operation)TAKE_CHOICE(call, OPERATIONS);
    take_piece(call, a);
    take_piece(call, b);
    source->count = a->count == 1 ? b->count : a->count;
    if (!require(call, b->count == source->count || b->count == 1, "the operands differ in size"))
        return;
    for (int side = 0; side < 2; side++) {
        if (source->pieces[side].count == source->count) continue;
        Strip *strip = &source->strips[side];
        fill(strip->at, STRIP, load_int(read_piece(&source->pieces[side], 1, strip)));
    }
}

/* NaN wins, and -0 is below +0. */
INLINE Floats minimum(Floats a, Floats b) {
    return (Floats)((Ints)lesser(a, b) | (Ints)lesser(b, a));
}
INLINE Floats truth(Ints mask) { return keep(mask, splat(1)); }

static void combine(Operation operation, const Loose *a, const Loose *b, size_t count, float *to) {
#define A load_floats(a + i)
#define B load_floats(b + i)
    switch (operation) {
    case ADD: EACH_VECTOR(A + B); break;
    case SUB: EACH_VECTOR(A - B); break;
    case MUL: EACH_VECTOR(A * B); break;
    case DIV: EACH_VECTOR(A / B); break;
    case MINIMUM: EACH_VECTOR(minimum(A, B)); break;
    case MAXIMUM: EACH_VECTOR(-minimum(-A, -B)); break;
    case SQUARED_DIFF: EACH_VECTOR((A - B) * (A - B)); break;
    case PRELU: EACH_VECTOR(pick(A > 0, A, A * B)); break;
    case EQUAL: EACH_VECTOR(truth(A == B)); break;
    case NOT_EQUAL: EACH_VECTOR(truth(A != B)); break;
    case GREATER: EACH_VECTOR(truth(A > B)); break;
    case GREATER_EQUAL: EACH_VECTOR(truth(A >= B)); break;
    case LESS: EACH_VECTOR(truth(A < B)); break;
    case LESS_EQUAL: EACH_VECTOR(truth(A <= B)); break;
    default:
        for (size_t i = 0; i < count; i++) to[i] = (float)pow(a[i], b[i]);
    }
#undef A
#undef B
}

INLINE const Loose *read_side(Source *source, int side, size_t count) {
    Piece *piece = &source->pieces[side];
    Strip *strip = &source->strips[side];
    return piece->count == source->count ? read_piece(piece, count, strip) : strip->at;
}

/* The next `count` values, at most a strip, padded with zeros. They last until the next read. */
static const Loose *read_source(Source *source, size_t count) {
    Strip *strip = &source->strips[source->pieces[0].count != source->count];
    const Loose *values = read_side(source, 0, count);
    if (source->operation != NO_OPERATION) {
        combine(source->operation, values, read_side(source, 1, count), padded(count), strip->at);
        values = strip->at;
    }
    for (size_t i = count; i < padded(count); i++) strip->at[i] = 0;
    return values;
}
