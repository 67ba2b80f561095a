/* Sums of errors, in float64.
 *
 * A strip is first summed as if it were all finite. If it is not, the sums show it, and the
 * strip is summed again with zeros in those places.
 */
#pragma once

#include "lines.h"
#include "source.h"

typedef struct {
    double signal, noise;
} Loss;

static Loss loss_of(const Loose *values, const Loose *decoded, size_t count) {
    Doubles signal[2] = {{0}}, noise[2] = {{0}};
    for (size_t i = 0; i < count; i += LANES) {
        for (size_t k = 0; k < 2; k++) {
            Doubles x = load_doubles(values + i + k * LANES / 2);
            Doubles error = load_doubles(decoded + i + k * LANES / 2) - x;
            signal[k] += x * x;
            noise[k] += error * error;
        }
    }
    return (Loss){total_doubles(signal[0] + signal[1]), total_doubles(noise[0] + noise[1])};
}

static void add_loss(Loss *loss, const Loose *values, float *decoded, size_t count) {
    Loss part = loss_of(values, decoded, count);
    if (!isfinite(part.signal)) {
        Strip finite;
        for (size_t i = 0; i < count; i += LANES) {
            Floats value = load_floats(values + i);
            store_floats(finite.at + i, keep(is_finite(value), value));
            store_floats(decoded + i, keep(is_finite(value), load_floats(decoded + i)));
        }
        part = loss_of(finite.at, decoded, count);
    }
    loss->signal += part.signal;
    loss->noise += part.noise;
}

enum { AA, BB, AB, DD, ABS_D, SUMS };

typedef struct {
    double sums[SUMS];
    double max_d;
} Errors;

INLINE Doubles magnitudes(Doubles value) { return (Doubles)((Longs)value & INT64_MAX); }

static Errors errors_of(const Loose *a, const Loose *b, size_t count) {
    Doubles sums[SUMS] = {{0}}, max_d = {0};
    for (size_t i = 0; i < count; i += LANES / 2) {
        Doubles x = load_doubles(a + i), y = load_doubles(b + i), d = magnitudes(y - x);
        sums[AA] += x * x;
        sums[BB] += y * y;
        sums[AB] += x * y;
        sums[DD] += d * d;
        sums[ABS_D] += d;
        max_d = greater_doubles(max_d, d);
    }
    Errors errors = {0};
    for (int s = 0; s < SUMS; s++) errors.sums[s] = total_doubles(sums[s]);
    for (int i = 0; i < LANES / 2; i++)
        errors.max_d = max_d[i] > errors.max_d ? max_d[i] : errors.max_d;
    return errors;
}

/* Copy the pairs that are finite, count the others, and count those of them that differ. */
static int32_t keep_finite(const Loose *a, const Loose *b, size_t count, Strip kept[2],
                           int64_t *mismatched) {
    Ints others = {0}, different = {0};
    for (size_t i = 0; i < count; i += LANES) {
        Floats x = load_floats(a + i), y = load_floats(b + i);
        Ints finite = is_finite(x) & is_finite(y);
        others -= ~finite;
        different -= ~(finite | (x == y) | ((x != x) & (y != y)));
        store_floats(kept[0].at + i, keep(finite, x));
        store_floats(kept[1].at + i, keep(finite, y));
    }
    *mismatched += total(different);
    return total(others);
}

static int64_t count_beyond(const Loose *a, const Loose *b, size_t count, double atol,
                            double rtol) {
    Longs tally = {0};
    for (size_t i = 0; i < count; i += LANES / 2) {
        Doubles x = load_doubles(a + i);
        tally -= (Longs)(magnitudes(load_doubles(b + i) - x) > atol + rtol * magnitudes(x));
    }
    return total((Ints)tally);
}

/* (a, b, atol, rtol, lines) -> the fields of ErrorSums */
static void error_sums(Call *call) {
    Source first, second;
    take_source(call, &first);
    take_source(call, &second);
    double atol = take(call, REAL)->real, rtol = take(call, REAL)->real;
    require(call, first.count == second.count, "the operands differ in size");
    Lines lines;
    take_lines(call, &lines, first.count);
    if (!ready(call)) return;

    Errors all = {0};
    int64_t finite = 0, worst = -1, beyond = 0, mismatched = 0;
    for (size_t done = 0; done < first.count; done += STRIP) {
        Strip kept[2];
        size_t count = MIN(STRIP, first.count - done);
        const Loose *a = read_source(&first, count), *b = read_source(&second, count);
        const Loose *x = a, *y = b;
        Errors part = errors_of(x, y, padded(count));
        finite += (int64_t)count;
        if (!isfinite(part.sums[ABS_D])) {
            finite -= keep_finite(a, b, padded(count), kept, &mismatched);
            x = kept[0].at, y = kept[1].at;
            part = errors_of(x, y, padded(count));
        }
        for (int s = 0; s < SUMS; s++) all.sums[s] += part.sums[s];
        add_lines(&lines, x, y, count);
        if (part.max_d > atol) beyond += count_beyond(x, y, padded(count), atol, rtol);
        for (size_t i = 0; (worst < 0 || part.max_d > all.max_d) && i < count; i++) {
            if (fabs((double)b[i] - a[i]) != part.max_d) continue;
            all.max_d = part.max_d;
            worst = (int64_t)(done + i);
        }
    }
    give_integer(call, finite);
    for (int s = 0; s < SUMS; s++) give_real(call, all.sums[s]);
    give_real(call, all.max_d);
    give_integer(call, worst);
    give_integer(call, beyond);
    give_integer(call, mismatched);
}
