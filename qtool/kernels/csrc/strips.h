/* Strips: runs of values small enough that every pass over them stays in the L1 cache.
 *
 * A short strip is padded to whole chunks, so vector loops have no scalar tails that could
 * disagree with them. Block parameters are spread to one per value, so they have no cases either.
 */
#pragma once

#include "grid.h"

enum { STRIP = 512, CHUNK = 32 };

/* The extra room lets a fill end with a whole vector. */
typedef struct {
    _Alignas(64) float at[STRIP + CHUNK];
} Strip;

/* Floats that may be in a caller's array, at any address. */
typedef float Loose __attribute__((aligned(1), may_alias));

INLINE size_t padded(size_t count) { return (count + CHUNK - 1) / CHUNK * CHUNK; }

/* Ask early for memory that is needed a few strips on. Any address will do: it is never read. */
INLINE void expect(const void *near) { __builtin_prefetch((const void *)((uintptr_t)near + 2048)); }

/* `from`, or for a short strip a copy that is padded with zeros. */
static const uint8_t *padded_input(const uint8_t *from, size_t count, size_t item_size,
                                   Strip *spare) {
    if (count % CHUNK == 0) return from;
    memcpy(spare, from, count * item_size);
    memset((uint8_t *)spare + count * item_size, 0, (padded(count) - count) * item_size);
    return (const uint8_t *)spare;
}

/* Where a strip can be written with its padding. `finish_output` then puts it in place. */
INLINE uint8_t *padded_output(uint8_t *to, size_t count, Strip *spare) {
    return count % CHUNK ? (uint8_t *)spare : to;
}

INLINE void finish_output(uint8_t *to, const uint8_t *written, size_t bytes) {
    if (written != to) memcpy(to, written, bytes);
}

INLINE void fill(float *to, size_t count, int32_t bits) {
    size_t i = 0;
    for (; i + CHUNK <= count; i += CHUNK)
        for (size_t k = 0; k < CHUNK; k += LANES) store_ints(to + i + k, splat_int(bits));
    for (; i < count; i += LANES) store_ints(to + i, splat_int(bits));
}

enum { SCALE, ZERO_POINT, BIAS, PARAMETERS };

typedef struct {
    const uint8_t *arrays[PARAMETERS]; /* NULL if absent */
    bool far_zero_point;               /* one is too large for float32 arithmetic to be exact */
    size_t uniform;                    /* the entry that fills the strips, or SIZE_MAX */
    Grid grid;
    Strip strips[PARAMETERS];
} Scaling;

static bool any_far(const uint8_t *zero_points, size_t count) {
    uint32_t high_bits = 0;
    for (size_t i = 0; i < count; i++)
        high_bits |= (uint32_t)load_int(zero_points + 4 * i) + (1 << 20);
    return high_bits >> 21;
}

/* Take None, or (shape, blocking, scale, zero_point, bias) for `count` values. */
static void take_scaling(Call *call, Scaling *scaling, size_t count) {
    memset(scaling->arrays, 0, sizeof scaling->arrays);
    scaling->far_zero_point = false;
    scaling->uniform = SIZE_MAX;
    if (take_none(call)) return;
    take_tuple(call, 2 + PARAMETERS);
    take_grid(call, &scaling->grid);
    require(call, scaling->grid.count == count, "the blocks do not cover the values");
    for (int p = 0; p < PARAMETERS; p++)
        if (p == SCALE || !take_none(call))
            scaling->arrays[p] = take_input(call, scaling->grid.entries, 4);
    if (scaling->arrays[ZERO_POINT] && !call->error)
        scaling->far_zero_point = any_far(scaling->arrays[ZERO_POINT], scaling->grid.entries);
}

typedef struct {
    float scale;
    int32_t zero_point;
} Affine;

/* False unless one ordinary scale and zero point cover every value. */
static bool single_affine(const Scaling *scaling, Affine *affine) {
    const uint8_t *scale = scaling->arrays[SCALE], *zero_point = scaling->arrays[ZERO_POINT];
    if (!scale || scaling->grid.entries != 1 || scaling->arrays[BIAS]) return false;
    *affine = (Affine){load_float(scale), zero_point ? load_int(zero_point) : 0};
    return affine->zero_point >= -256 && affine->zero_point <= 256 &&
           fabsf(affine->scale) < 0x1p40f;
}

/* A parameter for each value of the current strip, or NULL. */
INLINE const float *parameter(const Scaling *scaling, int which) {
    return scaling->arrays[which] ? scaling->strips[which].at : NULL;
}

INLINE void fill_blocks(float *to, const float *end, const uint8_t *from, size_t block) {
#pragma GCC unroll 2
    for (; end - to >= (ptrdiff_t)block; to += block, from += 4)
        fill(to, block <= LANES ? LANES : block, load_int(from));
    if (to < end) fill(to, (size_t)(end - to), load_int(from));
}

static void spread_stretch(float *to, const uint8_t *from, Stretch stretch, size_t block) {
    if (block == 1) {
        memcpy(to, from, 4 * stretch.length);
        return;
    }
    const float *end = to + stretch.length;
    fill(to, stretch.head, load_int(from));
    to += stretch.head;
    /* The commonest sizes get loops of their own, with no inner loop. */
    if (block == 32) fill_blocks(to, end, from + 4, 32);
    else if (block == 16) fill_blocks(to, end, from + 4, 16);
    else fill_blocks(to, end, from + 4, block);
}

static void repeat(float *start, size_t have, size_t want) {
    for (; have < want; have *= 2) memcpy(start + have, start, 4 * MIN(have, want - have));
}

/* Spread the parameters of the next `count` values. Padding gets scale 1 and zero point 0. */
static void next_parameters(Scaling *scaling, size_t count) {
    if (!scaling->arrays[SCALE]) return;
    for (size_t done = 0; done < count;) {
        Stretch stretch = next_stretch(&scaling->grid, count - done);
        size_t uniform = stretch.head == STRIP ? stretch.entry : SIZE_MAX;
        if (uniform != SIZE_MAX && uniform == scaling->uniform) return;
        scaling->uniform = uniform;
        size_t rows = 1 + skip_equal_rows(&scaling->grid, stretch, count - done - stretch.length);
        for (int p = 0; p < PARAMETERS; p++) {
            if (!scaling->arrays[p]) continue;
            float *to = scaling->strips[p].at + done;
            spread_stretch(to, scaling->arrays[p] + 4 * stretch.entry, stretch,
                           scaling->grid.axes[0].block);
            repeat(to, stretch.length, rows * stretch.length);
        }
        done += rows * stretch.length;
    }
    for (size_t i = count; i < padded(count); i++)
        for (int p = 0; p < PARAMETERS; p++) scaling->strips[p].at[i] = p == SCALE;
}
