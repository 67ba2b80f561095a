/* The search for each block's scale and zero point: step for step that of reference/search.py.
 *
 * Each lane works on a block of its own, so the order of summation is the same at any width.
 */
#pragma once

#include <stdlib.h>

#include "encode.h"
#include "transpose.h"

typedef struct {
    float low, high;
    bool fit_zero_point, negative;
    Rule rounding;
    float smallest, largest, epsilon, margin;
    size_t candidate_count;
    const Loose *candidates; /* rows of (refines, factor, shift) */
} Search;

typedef struct {
    Floats scale, zero;
} Fit;

static Search take_search(Call *call) {
    Search search;
    take_tuple(call, 10);
    search.low = (float)take_between(call, INT16_MIN, 0);
    search.high = (float)take_between(call, 1, UINT16_MAX);
    search.fit_zero_point = take_flag(call);
    search.negative = take_flag(call);
    search.rounding = (Rule)take_choice(call, RULES, sizeof *RULES, TO_ZERO + 1);
    search.smallest = take_float(call);
    search.largest = take_float(call);
    search.epsilon = take_float(call);
    search.margin = take_float(call);
    search.candidate_count = is_next(call, BUFFER) ? call->next->size / 12 : 0;
    search.candidates = (const Loose *)take_input(call, search.candidate_count, 12);
    return search;
}

INLINE Floats whole(Rule rule, Floats value) {
    return rule == HALF_EVEN ? nearest(value) : to_floats(rounded(rule, value));
}

INLINE Floats storable(const Search *search, Floats scale) {
    Floats size = clamp(magnitude(scale), splat(search->smallest), splat(search->largest));
    if (search->epsilon > FLT_EPSILON) {
        Floats step = greater(binade(size) * search->epsilon, splat(search->smallest));
        size = nearest(size / step) * step;
    }
    return with_sign(size, scale);
}

/* The error of `fit`'s codes once its scale has been refitted to them, which this also does. */
INLINE Floats try_fit(Rule rule, const Search *search, const float *units, size_t length, Floats unit, Fit *fit) {
    Floats inverse = unit / fit->scale, ratio = fit->scale / unit;
    Floats low = search->low - fit->zero, high = search->high - fit->zero;
    Floats rr = {0}, rq = {0}, qq = {0};
    for (size_t i = 0; i < length; i++) {
        Floats rest = load_floats(units + i * LANES) * inverse;
        Floats code = whole(rule, clamp(rest, low, high));
        rest -= code;
        rr += rest * rest;
        rq += rest * code;
        qq += code * code;
    }
    Floats refit = storable(search, fit->scale * (1 + rq / greater(qq, splat(1))));
    Floats change = refit / fit->scale - 1;
    fit->scale = refit;
    return (rr + change * (change * qq - (rq + rq))) * (ratio * ratio);
}

INLINE Floats covering_scale(const Search *search, Floats least, Floats most, Floats zero) {
    if (search->fit_zero_point) return (most - least) / (search->high - search->low);
    Floats above = greater(search->high - zero, splat(0.5f));
    Floats below = greater(zero - search->low, splat(0.5f));
    Floats upright = greater(most / above, -least / below);
    Floats mirrored = greater(-least / above, most / below);
    return search->negative ? pick(mirrored < upright, -mirrored, upright) : upright;
}

static Fit explore(const Search *search, const float *columns, size_t length, Fit given, float *units) {
    Floats unit = given.scale, least = {0}, most = {0}, best_error = splat(INFINITY);
    for (size_t i = 0; i < length; i++) {
        Floats value = load_floats(columns + i * LANES) / unit;
        store_floats(units + i * LANES, value);
        least = lesser(value, least);
        most = greater(value, most);
    }
    Floats covering = covering_scale(search, least, most, given.zero) * unit;
    Fit best = given;
    for (size_t c = 0; c < search->candidate_count; c++) {
        const Loose *row = search->candidates + 3 * c;
        Fit fit = row[0] ? best : (Fit){covering, given.zero};
        fit.scale = storable(search, fit.scale * row[1]);
        if (search->fit_zero_point) {
            Floats centred = (search->low + search->high - (least + most) * (unit / fit.scale)) * 0.5f;
            fit.zero = nearest(clamp(row[0] ? fit.zero + row[2] : centred, splat(search->low), splat(search->high)));
        }
        Floats error = search->rounding == TO_ZERO ? try_fit(TO_ZERO, search, units, length, unit, &fit)
                                                   : try_fit(HALF_EVEN, search, units, length, unit, &fit);
        Ints better = error < best_error;
        best = (Fit){pick(better, fit.scale, best.scale), pick(better, fit.zero, best.zero)};
        best_error = pick(better, error, best_error);
    }
    return best;
}

INLINE Floats true_error(const Search *search, const float *columns, size_t length, Floats unit, Fit fit) {
    Floats low = search->low - fit.zero, high = search->high - fit.zero, sum = {0};
    for (size_t i = 0; i < length; i++) {
        Floats value = load_floats(columns + i * LANES);
        Floats code = whole(search->rounding, clamp(value / fit.scale, low, high));
        Floats error = (code * fit.scale - value) / unit;
        sum += error * error;
    }
    return sum;
}

/* Improve the parameters of `count` blocks, at most one per lane. */
static void search_blocks(const Search *search, const float *columns, size_t length, size_t count,
                          uint8_t *scales, uint8_t *zero_points, float *scratch) {
    Floats scale = splat(1);
    Ints zero_point = {0};
    memcpy(&scale, scales, 4 * count);
    memcpy(&zero_point, zero_points, 4 * count);
    Fit given = {scale, to_floats(zero_point)}, found = explore(search, columns, length, given, scratch);
    Floats before = true_error(search, columns, length, scale, given);
    Ints better = true_error(search, columns, length, scale, found) < before * search->margin;
    scale = pick(better, found.scale, scale);
    zero_point = pick_ints(better, truncated(found.zero), zero_point);
    memcpy(scales, &scale, 4 * count);
    memcpy(zero_points, &zero_point, 4 * count);
}

/* (blocks, length, settings, scale, zero_point). The last two are improved in place. */
static void search(Call *call) {
    Source source;
    take_source(call, &source);
    size_t length = (size_t)take_between(call, 1, MAX_COUNT), blocks = source.count / length;
    require(call, blocks && blocks * length == source.count, "the values are not whole blocks");
    Search settings = take_search(call);
    uint8_t *scales = take_output(call, blocks, 4), *zero_points = take_output(call, blocks, 4);
    if (!ready(call)) return;

    size_t tile = LANES * length;
    float *rows = aligned_alloc(sizeof(Floats), 2 * tile * sizeof(float));
    if (!require(call, rows, "not enough memory for blocks of this length")) return;
    for (size_t block = 0; block < blocks; block += LANES) {
        size_t count = MIN(LANES, blocks - block), values = count * length;
        for (size_t done = 0; done < values; done += STRIP) {
            size_t part = MIN(STRIP, values - done);
            memcpy(rows + done, read_source(&source, part), 4 * part);
        }
        memset(rows + values, 0, 4 * (tile - values));
        transpose_small(4, (uint8_t *)rows, (ptrdiff_t)(4 * length), LANES, length, (uint8_t *)(rows + tile), 4 * LANES);
        search_blocks(&settings, rows + tile, length, count, scales + 4 * block, zero_points + 4 * block, rows);
    }
    free(rows);
}
