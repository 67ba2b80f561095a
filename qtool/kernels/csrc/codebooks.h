/* The search for the points and multipliers of codebook types: step for step that of
 * reference/codebooks.py. Each lane is a row, and WAYS vectors of rows go side by side.
 */
#pragma once

#include "feedback.h"
#include "groups.h"

#define EACH_WAY _Pragma("GCC unroll 4") for (size_t k = 0; k < WAYS; k++)

enum { VECTOR = 8, LONGEST_GROUP = 32, MOST_HALVES = 81, FROM_BEST = 1 };

typedef enum { FREE_SIGNS, EVEN_SIGNS, GROUP_SHIFT, VECTOR_SHIFT } Signs;
static const char *const SIGNS[] = {"free", "even", "group_shift", "vector_shift"};

typedef Floats Wide[WAYS];
typedef Ints WideInts[WAYS];

typedef struct {
    size_t width, length, try_count;
    float levels[8], last_step, peak_share, top_multiplier;
    const uint8_t *counts, *second_halves;
    Signs signs;
    const Loose *tries;
} CodebookSearch;

static void take_codebook_search(Call *call, CodebookSearch *search) {
    take_tuple(call, 7);
    take_tuple(call, 4);
    search->width = (size_t)take_between(call, 4, 8);
    size_t halves = search->width == 8 ? 81 : 64, points = 0;
    const uint8_t *levels = take_input(call, 8, 4);
    search->counts = take_input(call, halves, 1);
    for (size_t i = 0; !call->error && i < halves; i++) points += search->counts[i];
    search->second_halves = take_input(call, points, 1);
    for (size_t i = 0; !call->error && i < points; i++)
        require(call, search->second_halves[i] < halves, "an index is out of range");
    search->signs = (Signs)TAKE_CHOICE(call, SIGNS);
    search->length = (size_t)take_between(call, 16, LONGEST_GROUP);
    search->last_step = (float)take_between(call, 1, 16) - 1;
    search->peak_share = take_float(call);
    search->top_multiplier = take_float(call);
    search->tries = take_table(call, 2, &search->try_count);
    bool is_shaped = search->width % 4 == 0 && search->length % 16 == 0;
    if (require(call, is_shaped && points && search->try_count, "the search is of no known kind"))
        memcpy(search->levels, levels, sizeof search->levels);
}

/* A quarter's levels as the four bits that they have in a key. */
INLINE int32_t quarter_key(size_t width, size_t quarter) {
    return (int32_t)(width == 8 ? quarter / 3 * 4 + quarter % 3 : quarter);
}

/* The keys of the points with the least weighted squared error. Errors are not negative, so their
 * bits sort as integers. With a key in their low bits, one minimum finds both. */
INLINE void nearest_points(size_t width, const CodebookSearch *search, Wide *wanted,
                           const Loose *weights, WideInts keys) {
    size_t count = width == 8 ? 3 : 8, quarters = width == 8 ? 9 : 8;
    Wide errors[32], pairs[4 * 9], *tables = width == 8 ? pairs : errors;
    for (size_t i = 0; i < width; i++)
        for (size_t level = 0; level < count; level++) EACH_WAY {
                Floats error = wanted[i][k] - search->levels[level];
                errors[i * count + level][k] = error * error * weights[i];
            }
    for (size_t i = 0; width == 8 && i < 4; i++)
#pragma GCC unroll 9
        for (size_t at = 0; at < 9; at++) EACH_WAY {
                pairs[9 * i + at][k] = errors[6 * i + at / 3][k] + errors[6 * i + 3 + at % 3][k];
            }

    WideInts seconds[MOST_HALVES], best;
    int32_t half_keys[MOST_HALVES];
    for (size_t a = 0; a < quarters; a++)
#pragma GCC unroll 9
        for (size_t b = 0; b < quarters; b++) {
            int32_t key = quarter_key(width, a) << 4 | quarter_key(width, b);
            half_keys[a * quarters + b] = key << 8;
            EACH_WAY {
                Floats sum = tables[2 * quarters + a][k] + tables[3 * quarters + b][k];
                seconds[a * quarters + b][k] = ((Ints)sum & ~0xFF) | key;
            }
        }
    EACH_WAY best[k] = splat_int(INT32_MAX);
    const uint8_t *second = search->second_halves;
    for (size_t a = 0, first = 0; a < quarters; a++) {
        for (size_t b = 0; b < quarters; b++, first++) {
            const uint8_t *end = second + search->counts[first];
            if (second == end) continue;
            WideInts least;
            EACH_WAY least[k] = seconds[*second][k];
            while (++second < end) EACH_WAY least[k] = lesser_ints(least[k], seconds[*second][k]);
            EACH_WAY {
                Floats sum = tables[a][k] + tables[quarters + b][k] + (Floats)least[k];
                Ints keyed = ((Ints)sum & ~0xFFFF) | half_keys[first] | (least[k] & 0xFF);
                best[k] = lesser_ints(best[k], keyed);
            }
        }
    }
    EACH_WAY keys[k] = best[k] & 0xFFFF;
}

static __attribute__((noinline)) void nearest_point(const CodebookSearch *search, Wide *wanted,
                                                    const Loose *weights, WideInts keys) {
    if (search->width == 8) nearest_points(8, search, wanted, weights, keys);
    else nearest_points(4, search, wanted, weights, keys);
}

/* One way to round a vector or a group. */
typedef struct {
    Wide cost, decoded[LONGEST_GROUP];
    WideInts points[LONGEST_GROUP / 4];
} Rounding;

INLINE Floats negated_where(Ints mask, Floats value) {
    return (Floats)((Ints)value ^ (mask & INT32_MIN));
}

static void round_vector(const CodebookSearch *search, Wide *targets, const Loose *weights,
                         const Wide multiplier, float shift, Rounding *out) {
    WideInts negative[VECTOR];
    Wide wanted[VECTOR];
    for (size_t k = 0; k < WAYS; k++) {
        Ints odd = {0}, cheapest = splat_int(INT32_MAX);
        for (int32_t i = 0; i < VECTOR; i++) {
            odd ^= negative[i][k] = shift ? splat_int(0) : targets[i][k] < 0;
            Ints cost = (Ints)(magnitude(targets[i][k]) * weights[i]);
            cheapest = lesser_ints(cheapest, (cost & ~7) | i);
        }
        Floats inverse = 1 / multiplier[k];
        for (int32_t i = 0; i < VECTOR; i++) {
            if (search->signs == EVEN_SIGNS) negative[i][k] ^= odd & ((cheapest & 7) == i);
            wanted[i][k] = negated_where(negative[i][k], targets[i][k]) * inverse - shift;
        }
        out->cost[k] = splat(0);
    }
    size_t width = search->width, bits = 16 / width;
    for (size_t at = 0; at < VECTOR; at += width) {
        Ints *points = out->points[at / width];
        nearest_point(search, wanted + at, weights + at, points);
        for (size_t i = 0; i < width; i++) EACH_WAY {
                Ints number = points[k] >> (int)(16 - bits * (i + 1)) & ((1 << bits) - 1);
                Floats level = one_of_eight(search->levels, number) + shift;
                Floats decoded = negated_where(negative[at + i][k], level * multiplier[k]);
                Floats error = targets[at + i][k] - decoded;
                out->decoded[at + i][k] = decoded;
                out->cost[k] += error * error * weights[at + i];
                points[k] |= (negative[at + i][k] & 1 << (16 + i)) | (shift < 0) << 16;
            }
    }
}

/* Copy a rounding of `count` values into the lanes of `best` in which it costs less. */
static void keep_better(const CodebookSearch *search, size_t count, bool is_first,
                        const Rounding *new, Rounding *best, WideInts is_better) {
    for (size_t k = 0; k < WAYS; k++) {
        Ints mask = is_better[k] = is_first ? splat_int(-1) : new->cost[k] < best->cost[k];
        best->cost[k] = pick(mask, new->cost[k], best->cost[k]);
        for (size_t i = 0; i < count; i++)
            best->decoded[i][k] = pick(mask, new->decoded[i][k], best->decoded[i][k]);
        for (size_t i = 0; i < count / search->width; i++)
            best->points[i][k] = pick_ints(mask, new->points[i][k], best->points[i][k]);
    }
}

/* One group of a block. With feedback, `shares` points at those of its first value's own column. */
typedef struct {
    Wide *values, *errors, targets[LONGEST_GROUP];
    const Loose *weights, *shares;
} CodebookGroup;

static void round_group(const CodebookSearch *search, CodebookGroup *group, const Wide multiplier,
                        float shift, Rounding *out) {
    EACH_WAY out->cost[k] = splat(0);
    for (size_t at = 0; at < search->length; at += VECTOR) {
        Wide targets[VECTOR];
        memcpy(targets, group->targets + at, sizeof targets);
        for (size_t i = 0; group->shares && i < VECTOR; i++)
            accumulate(targets[i], group->shares + (at + i) * SPAN, at, group->errors[0], WAYS);
        Rounding vector, other;
        round_vector(search, targets, group->weights + at, multiplier, shift, &vector);
        if (search->signs == VECTOR_SHIFT) {
            round_vector(search, targets, group->weights + at, multiplier, -shift, &other);
            keep_better(search, VECTOR, false, &other, &vector, (WideInts){{0}});
        }
        EACH_WAY out->cost[k] += vector.cost[k];
        memcpy(out->decoded + at, vector.decoded, VECTOR * sizeof(Wide));
        memcpy(out->points + at / search->width, vector.points,
               VECTOR / search->width * sizeof(Wide));
        for (size_t i = 0; i < VECTOR; i++) EACH_WAY {
                group->errors[at + i][k] = group->values[at + i][k] - vector.decoded[i][k];
            }
    }
}

static Floats guessed_scale(const CodebookSearch *search, Wide *values, size_t k,
                            const Loose *size_weights) {
    Floats size = {0}, peak = {0};
    for (size_t i = 0; i < search->length; i++) {
        size += values[i][k] * values[i][k] * size_weights[i];
        peak = greater(magnitude(values[i][k]), peak);
    }
    for (int lane = 0; lane < LANES; lane++) size[lane] = sqrtf(size[lane]);
    return size + peak * search->peak_share;
}

static void best_try(const CodebookSearch *search, CodebookGroup *group, const Loose *size_weights,
                     Wide best_step, Rounding *best) {
    Floats zero = splat(0), last = splat(search->last_step);
    Wide first, step, multiplier;
    EACH_WAY {
        Floats guess = guessed_scale(search, group->targets, k, size_weights);
        best_step[k] = first[k] = nearest(clamp((guess - 1) * 0.5f, zero, last));
    }
    for (size_t number = 0; number < search->try_count; number++) {
        const Loose *row = search->tries + 2 * number;
        EACH_WAY {
            step[k] = clamp((row[0] == FROM_BEST ? best_step : first)[k] + row[1], zero, last);
            multiplier[k] = 2 * step[k] + 1;
        }
        for (int turn = 0; turn <= (search->signs == GROUP_SHIFT); turn++) {
            float shift = search->signs < GROUP_SHIFT ? 0 : turn ? -0.125f : 0.125f;
            Rounding new;
            WideInts is_better;
            round_group(search, group, multiplier, shift, &new);
            keep_better(search, search->length, !number && !turn, &new, best, is_better);
            EACH_WAY best_step[k] = pick(is_better[k], step[k], best_step[k]);
        }
    }
}

/* Where one block's results go, for the first of `rows` rows. */
typedef struct {
    uint8_t *points, *steps, *unit;
    size_t rows, blocks;
} CodebookOutput;

static void write_wide(const Floats *wide, size_t stride, size_t rows, uint8_t *to) {
    for (size_t k = 0; k < WAYS && k * LANES < rows; k++)
        from_lanes(wide[k], stride, rows - k * LANES, to + 4 * k * LANES * stride);
}

static void fit_codebook_block(const CodebookSearch *search, Wide *values, Wide *errors,
                               const Loose *weights, const Loose *size_weights, const Loose *shares,
                               CodebookOutput out) {
    ScaleFormat float16 = {0x1p-24f, 65504, 0x1p-10f};
    size_t length = search->length, width = search->width;
    Wide unit, step;
    for (size_t k = 0; k < WAYS; k++) {
        Floats largest = {0};
        for (size_t at = 0; at < SPAN; at += length)
            largest = greater(guessed_scale(search, values + at, k, size_weights + at), largest);
        unit[k] = storable(float16, largest / search->top_multiplier, false);
        unit[k] = keep(largest > float16.smallest, unit[k]);
        for (size_t i = 0; i < SPAN; i++) values[i][k] = keep(unit[k] != 0, values[i][k] / unit[k]);
    }
    write_wide(unit, out.blocks, out.rows, out.unit);
    Rounding best = {.cost = {{0}}};
    for (size_t at = 0; at < SPAN; at += length) {
        CodebookGroup group;
        group.values = values + at, group.errors = errors + at, group.weights = weights + at;
        group.shares = shares ? shares + at * SPAN + at : NULL;
        memcpy(group.targets, group.values, length * sizeof(Wide));
        for (size_t i = 0; shares && i < length; i++)
            accumulate(group.targets[i], shares + (at + i) * SPAN, at, errors[0], WAYS);
        best_try(search, &group, size_weights + at, step, &best);
        for (size_t i = 0; i < length; i++) EACH_WAY {
                group.errors[i][k] = group.values[i][k] - best.decoded[i][k];
            }
        write_wide(step, out.blocks * SPAN / length, out.rows, out.steps + 4 * at / length);
        for (size_t i = 0; i < length / width; i++) {
            Wide bits;
            memcpy(bits, best.points[i], sizeof bits);
            write_wide(bits, out.blocks * SPAN / width, out.rows, out.points + 4 * (at / width + i));
        }
    }
}

/* (search, rows, blocks in a row, values, both kinds of weights, shares or None, points, steps,
 *  units) */
static void fit_codebook(Call *call) {
    CodebookSearch search;
    take_codebook_search(call, &search);
    size_t rows = take_count(call), blocks = (size_t)take_between(call, 1, MAX_COUNT);
    size_t columns = product(call, blocks, SPAN), count = product(call, rows, columns);
    const uint8_t *values = take_input(call, count, 4);
    const Loose *weights = (const Loose *)take_input(call, 2 * columns, 4);
    const Loose *shares = take_none(call) ? NULL : (const Loose *)take_input(call, SPAN * SPAN, 4);
    uint8_t *points = take_output(call, count / search.width, 4);
    uint8_t *steps = take_output(call, count / search.length, 4);
    uint8_t *units = take_output(call, count / SPAN, 4);
    void *memory;
    Floats *room = ready(call) ? allocate_vectors(call, (2 * WAYS + 1) * SPAN, &memory) : NULL;
    if (!room) return;
    Wide *tile = (Wide *)room, *errors = tile + SPAN;
    Floats *lanes = room + 2 * WAYS * SPAN;
    for (size_t row = 0; row < rows; row += WAYS * LANES) {
        for (size_t column = 0; column < columns; column += SPAN) {
            for (size_t k = 0, own = row; k < WAYS; k++, own += LANES) {
                if (own < rows)
                    to_lanes(values + 4 * (own * columns + column), columns, rows - own, SPAN, lanes);
                for (size_t i = 0; i < SPAN; i++) tile[i][k] = lanes[i];
            }
            size_t at = 4 * (row * columns + column);
            CodebookOutput out = {points + at / search.width, steps + at / search.length,
                                  units + at / SPAN, rows - row, blocks};
            fit_codebook_block(&search, tile, errors, weights + column, weights + columns + column,
                               shares, out);
        }
    }
    free(memory);
}
