/* Vectors of the CPU's own width, by the vector extension of GCC and Clang.
 *
 * Operators do most of the work. Each `simd_*.h` supplies what they cannot say well:
 *   load_i8, load_u8, load_i16, load_u16, load_f16, load_doubles    widening loads
 *   store_f16                              a narrowing store, ties to even
 *   to_bytes(four, top), to_words(two)     lanes clamped to 0..top, or to 0..65535
 *   split_words(two, low, high)            the halves of every lane
 *   any                                    whether a mask has a true lane
 *   lesser(a, b), greater(a, b)            a if a < b (or a > b), else b
 *   greater_ints, _words, _doubles         the same for other lanes, as is lesser_ints
 *   nearest, nearest_int                   ties to even, for magnitudes up to 2^22
 *   high_products(a, b)                    of Shorts: a * b >> 16
 *   paired_products(a, b)                  of Shorts: each lane's two products, added
 *   highest                                the greatest lane
 *   one_of_eight(table, index)             table[index % 8], for each lane
 *   one_of_sixteen(table, index)           the same for 16 bytes, with indices below 16
 *   gather_at(table, offset)               the four bytes at table + offset, for each lane
 *   stream_bytes, end_stream               aligned stores that may bypass the cache, and their end
 *   look_up(planes, index, four)           from 16 floats whose byte k is in planes[k]; optional
 */
#pragma once

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || FLT_EVAL_METHOD == 2 || __FINITE_MATH_ONLY__
#error "the kernels need a little-endian CPU and strict IEEE arithmetic"
#endif

#ifdef USE_AVX2
#define LANES 8
#else
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

/* Lanes of `a` and then `b`, by their constant positions. */
#ifdef __clang__
#define SHUFFLE(Type, a, b, ...) __builtin_shufflevector((Type)(a), (Type)(b), __VA_ARGS__)
#else
#define SHUFFLE(Type, a, b, ...) __builtin_shuffle((Type)(a), (Type)(b), (Type){__VA_ARGS__})
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint8_t Bytes __attribute__((vector_size(4 * LANES)));
typedef uint16_t Words __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef double Doubles __attribute__((vector_size(4 * LANES)));
typedef int64_t Longs __attribute__((vector_size(4 * LANES)));
typedef uint8_t Sixteen __attribute__((vector_size(16)));

/* A caller's arrays may start at any address, so they are only reached by copying. */
#define ACCESSORS(Type, name) \
    INLINE Type load_##name(const void *from) { \
        Type value; \
        memcpy(&value, from, sizeof value); \
        return value; \
    } \
    INLINE void store_##name(void *to, Type value) { memcpy(to, &value, sizeof value); }

ACCESSORS(Floats, floats)
ACCESSORS(Ints, ints)
ACCESSORS(Bytes, bytes)
ACCESSORS(Words, words)
ACCESSORS(Sixteen, sixteen)
ACCESSORS(float, float)
ACCESSORS(int32_t, int)
ACCESSORS(uint16_t, word)
ACCESSORS(uint64_t, long)

INLINE Floats splat(float value) { return value - (Floats){0}; }
INLINE Ints splat_int(int32_t value) { return value + (Ints){0}; }
INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
INLINE Ints truncated(Floats value) { return __builtin_convertvector(value, Ints); }
INLINE Ints pick_ints(Ints mask, Ints a, Ints b) { return (mask & a) | (~mask & b); }
INLINE Floats pick(Ints mask, Floats a, Floats b) {
    return (Floats)pick_ints(mask, (Ints)a, (Ints)b);
}
INLINE Floats keep(Ints mask, Floats value) { return (Floats)(mask & (Ints)value); }
INLINE Floats magnitude(Floats value) { return (Floats)((Ints)value & INT32_MAX); }
INLINE Floats binade(Floats value) { return (Floats)((Ints)value & 0x7F800000); }
INLINE Ints is_finite(Floats value) { return magnitude(value) < INFINITY; }

INLINE Floats with_sign(Floats positive, Floats sign) {
    return (Floats)((Ints)positive | ((Ints)sign & INT32_MIN));
}

#if defined(USE_AVX2)
#include "simd_avx2.h"
#elif defined(__aarch64__)
#include "simd_neon.h"
#else
#include "simd_portable.h"
#endif

#ifndef USE_AVX2
INLINE Ints gather_at(const uint8_t *table, Ints offset) {
    Ints found;
    for (int i = 0; i < LANES; i++) found[i] = load_int(table + offset[i]);
    return found;
}

INLINE void stream_bytes(void *to, Bytes value) { store_bytes(to, value); }
INLINE void end_stream(void) {}
#endif

/* NaN gives `low`. */
INLINE Floats clamp(Floats value, Floats low, Floats high) {
    return lesser(greater(value, low), high);
}

/* Comparisons give -1 for true, so subtracting them from a tally counts them. */
INLINE int32_t total(Ints tally) {
    int32_t sum = 0;
    for (int i = 0; i < LANES; i++) sum += tally[i];
    return sum;
}

INLINE double total_doubles(Doubles sums) {
    double sum = 0;
    for (int i = 0; i < LANES / 2; i++) sum += sums[i];
    return sum;
}

/* The bits of magnitudes sort as integers, with NaN above infinity, so one maximum finds both. */
INLINE Ints raise_peak(Ints peak, Floats value) {
    return greater_ints(peak, (Ints)magnitude(value));
}
INLINE bool exceeds(Ints peak, float limit) { return any(peak > (Ints)splat(limit)); }
