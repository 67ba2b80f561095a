/* The search for each block's scale and zero point: step for step that of reference/search.py.
 *
 * Each lane works on a block of its own, so the order of summation is the same at any width.
 */
#pragma once

#include <stdlib.h>

#include "codes.h"
#include "scales.h"
#include "source.h"
#include "transpose.h"

typedef struct {
    float low, high;
    bool fit_zero_point, negative;
    Rule rounding;
    ScaleFormat format;
    float margin;
    size_t pairs;
    const Loose *candidates; /* for each pair, two rows of (refines, factor, shift) */
} Search;

typedef struct {
    Floats scale, zero;
} Fit;

static Search take_search(Call *call) {
    Search search;
    take_tuple(call, 8);
    search.low = (float)take_between(call, INT16_MIN, 0);
    search.high = (float)take_between(call, 1, UINT16_MAX);
    search.fit_zero_point = take_flag(call);
    search.negative = take_flag(call);
    search.rounding = (Rule)take_choice(call, RULES, sizeof *RULES, TO_ZERO + 1);
    search.format = take_scale_format(call);
    search.margin = take_float(call);
    search.pairs = is_next(call, BUFFER) ? call->next->size / 24 : 0;
    search.candidates = (const Loose *)take_input(call, search.pairs, 24);
    return search;
}

INLINE Floats whole(Rule rule, Floats value) {
    return rule == HALF_EVEN ? nearest(value) : to_floats(rounded(rule, value));
}

typedef struct {
    Floats inverse, low, high; /* how a candidate turns units into codes */
    Floats rr, rq;             /* sums of the remainder times itself, and times the code */
} Trial;

/* Candidates go in pairs, because one alone leaves the CPU waiting for its own results. */
INLINE void run_trials(Rule rule, const float *units, size_t length, Trial trials[2]) {
    Trial pair[2] = {trials[0], trials[1]};
    for (size_t i = 0; i < length; i++) {
        for (Trial *trial = pair; trial < pair + 2; trial++) {
            Floats rest = load_floats(units + i * LANES) * trial->inverse;
            Floats code = whole(rule, clamp(rest, trial->low, trial->high));
            rest -= code;
            trial->rr += rest * rest;
            trial->rq += rest * code;
        }
    }
    for (int k = 0; k < 2; k++) trials[k].rr = pair[k].rr, trials[k].rq = pair[k].rq;
}

/* Fit `scale` to a trial's codes by least squares, and give the error that they then have. */
INLINE Floats refit(const Search *search, const Trial *trial, Floats energy, Floats *scale) {
    Floats square = trial->inverse * trial->inverse, twice = trial->rq + trial->rq;
    Floats qq = greater(energy * square - twice - trial->rr, splat(1));
    Floats fitted = storable(search->format, *scale * (1 + trial->rq / qq), false),
           change = fitted / *scale - 1;
    *scale = fitted;
    return (trial->rr + change * (change * qq - twice)) / square;
}

INLINE Floats covering_scale(const Search *search, Floats least, Floats most, Floats zero) {
    if (search->fit_zero_point) return (most - least) / (search->high - search->low);
    Floats above = greater(search->high - zero, splat(0.5f));
    Floats below = greater(zero - search->low, splat(0.5f));
    Floats upright = greater(most / above, -least / below);
    Floats mirrored = greater(-least / above, most / below);
    return search->negative ? pick(mirrored < upright, -mirrored, upright) : upright;
}

typedef struct {
    Floats least, most, energy;
} Summary;

static __attribute__((noinline)) Summary to_units(const float *columns, size_t length, Floats unit,
                                                  float *units) {
    Floats least = {0}, most = {0}, energy = {0};
    for (size_t i = 0; i < length; i++) {
        Floats value = load_floats(columns + i * LANES) / unit;
        store_floats(units + i * LANES, value);
        least = lesser(value, least);
        most = greater(value, most);
        energy += value * value;
    }
    return (Summary){least, most, energy};
}

INLINE Fit explore(Rule rule, const Search *search, const float *units, size_t length,
                   Summary summary, Fit given) {
    Floats unit = given.scale, low = splat(search->low), high = splat(search->high);
    Fit covering = {covering_scale(search, summary.least, summary.most, given.zero) * unit,
                    given.zero};
    Fit best = given;
    Floats best_error = splat(INFINITY);
    for (size_t pair = 0; pair < search->pairs; pair++) {
        Fit fits[2];
        Trial trials[2];
#pragma GCC unroll 2
        for (size_t k = 0; k < 2; k++) {
            const Loose *row = search->candidates + 3 * (2 * pair + k);
            Fit fit = row[0] ? best : covering;
            fit.scale = storable(search->format, fit.scale * row[1], false);
            Floats inverse = unit / fit.scale;
            if (search->fit_zero_point) {
                Floats centred = (low + high - (summary.least + summary.most) * inverse) * 0.5f;
                fit.zero = nearest(clamp(row[0] ? fit.zero + row[2] : centred, low, high));
            }
            fits[k] = fit;
            trials[k] = (Trial){.inverse = inverse, .low = low - fit.zero, .high = high - fit.zero};
        }
        run_trials(rule, units, length, trials);
#pragma GCC unroll 2
        for (size_t k = 0; k < 2; k++) {
            Floats error = refit(search, &trials[k], summary.energy, &fits[k].scale);
            Ints better = error < best_error;
            best = (Fit){pick(better, fits[k].scale, best.scale),
                         pick(better, fits[k].zero, best.zero)};
            best_error = pick(better, error, best_error);
        }
    }
    return best;
}

/* Whether `found` beats `given` when both encode and decode as they will for real. */
INLINE Ints improves(Rule rule, const Search *search, const float *columns, const float *units,
                     size_t length, Fit given, Fit found) {
    Floats weight = 1 / greater(magnitude(given.scale), splat(FLT_MIN)), errors[2] = {{0}};
    Fit fits[2] = {given, found};
    for (size_t i = 0; i < length; i++) {
        Floats value = load_floats(columns + i * LANES);
        for (int k = 0; k < 2; k++) {
            Floats quotient = k ? value / found.scale : load_floats(units + i * LANES);
            Floats code = whole(
                rule, clamp(quotient, search->low - fits[k].zero, search->high - fits[k].zero));
            Floats error = (code * fits[k].scale - value) * weight;
            errors[k] += error * error;
        }
    }
    return errors[1] < errors[0] * search->margin;
}

/* Improve the parameters of `count` blocks, at most one per lane. */
INLINE void search_blocks(Rule rule, const Search *search, const float *columns, size_t length,
                          size_t count, uint8_t *scales, uint8_t *zero_points, float *units) {
    Floats scale = splat(1);
    Ints zero_point = {0};
    copy_lanes(&scale, scales, count);
    copy_lanes(&zero_point, zero_points, count);
    Summary summary = to_units(columns, length, scale, units);
    Fit given = {scale, to_floats(zero_point)};
    Fit found =
        explore(rule == TO_ZERO ? TO_ZERO : HALF_EVEN, search, units, length, summary, given);
    Ints better = improves(rule, search, columns, units, length, given, found);
    scale = pick(better, found.scale, scale);
    zero_point = pick_ints(better, truncated(found.zero), zero_point);
    copy_lanes(scales, &scale, count);
    copy_lanes(zero_points, &zero_point, count);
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
    /* Some systems lack aligned_alloc. */
    uint8_t *memory = malloc((2 * length + 1) * sizeof(Floats));
    if (!require(call, memory, "not enough memory for blocks of this length")) return;
    float *rows = (float *)(memory + -(uintptr_t)memory % sizeof(Floats));
    for (size_t block = 0; block < blocks; block += LANES) {
        size_t count = MIN(LANES, blocks - block), values = count * length;
        for (size_t done = 0; done < values; done += STRIP) {
            size_t part = MIN(STRIP, values - done);
            const Loose *strip = read_source(&source, part);
            for (size_t i = 0; i < part; i += LANES)
                store_floats(rows + done + i, load_floats(strip + i));
        }
        if (count < LANES) memset(rows + values, 0, 4 * (tile - values));
        transpose_small(4, (uint8_t *)rows, (ptrdiff_t)(4 * length), LANES, length,
                        (uint8_t *)(rows + tile), 4 * LANES);
#define WITH(rule) \
    search_blocks(rule, &settings, rows + tile, length, count, scales + 4 * block, \
                  zero_points + 4 * block, rows)
        if (settings.rounding == HALF_EVEN) WITH(HALF_EVEN);
        else if (settings.rounding == HALF_AWAY) WITH(HALF_AWAY);
        else WITH(TO_ZERO);
#undef WITH
    }
    free(memory);
}
