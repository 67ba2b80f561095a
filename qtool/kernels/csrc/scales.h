/* Scales that a narrower float format can store. */
#pragma once

#include "arguments.h"
#include "simd.h"

typedef struct {
    float smallest, largest;
    float epsilon; /* the step between values from 1 to 2 */
} ScaleFormat;

static ScaleFormat take_scale_format(Call *call) {
    ScaleFormat format;
    take_tuple(call, 3);
    format.smallest = take_float(call);
    format.largest = take_float(call);
    format.epsilon = take_float(call);
    return format;
}

/* The magnitude rounded up or to nearest, and kept from 0 and infinity. */
INLINE Floats storable(ScaleFormat format, Floats scale, bool upwards) {
    Floats size = greater(lesser(magnitude(scale), splat(format.largest)), splat(format.smallest));
    if (format.epsilon > FLT_EPSILON) {
        Floats step = greater(binade(size) * format.epsilon, splat(format.smallest));
        Floats steps = size / step, whole = nearest(steps);
        if (upwards) whole += keep(whole < steps, splat(1));
        size = whole * step;
    }
    return with_sign(size, scale);
}

/* Copy a value for each of `count` lanes. */
INLINE void copy_lanes(void *to, const void *from, size_t count) {
    if (count == LANES) memcpy(to, from, 4 * LANES);
    else memcpy(to, from, 4 * count);
}

/* (count, scales, format, out) */
static void round_scale(Call *call) {
    size_t count = take_count(call);
    const uint8_t *from = take_input(call, count, 4);
    ScaleFormat format = take_scale_format(call);
    uint8_t *to = take_output(call, count, 4);
    if (!ready(call)) return;
    for (size_t i = 0; i < count; i += LANES) {
        Floats scale = splat(1);
        copy_lanes(&scale, from + 4 * i, MIN(LANES, count - i));
        scale = storable(format, scale, true);
        copy_lanes(to + 4 * i, &scale, MIN(LANES, count - i));
    }
}
