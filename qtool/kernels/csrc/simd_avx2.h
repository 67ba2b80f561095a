/* The primitives of simd.h for AVX2 and F16C. */
#pragma once

#define INSTRUCTION_SET "AVX2"

INLINE Ints load_i8(const void *from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }
INLINE Ints load_u8(const void *from) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)); }
INLINE Ints load_i16(const void *from) {
    return (Ints)_mm256_cvtepi16_epi32(_mm_loadu_si128(from));
}
INLINE Ints load_u16(const void *from) {
    return (Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}
INLINE Floats load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE Doubles load_doubles(const void *from) {
    return _mm256_cvtps_pd((__m128)_mm_loadu_si128(from));
}

/* Packing works within each half of a register, so a permutation restores the order. */
INLINE Bytes to_bytes(const Ints value[4], uint8_t top) {
    __m256i low = _mm256_packs_epi32((__m256i)value[0], (__m256i)value[1]);
    __m256i high = _mm256_packs_epi32((__m256i)value[2], (__m256i)value[3]);
    __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    __m256i bytes = _mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), order);
    return (Bytes)_mm256_min_epu8(bytes, _mm256_set1_epi8((char)top));
}

INLINE Words to_words(const Ints value[2]) {
    __m256i words = _mm256_packus_epi32((__m256i)value[0], (__m256i)value[1]);
    return (Words)_mm256_permute4x64_epi64(words, 0xD8);
}

INLINE void split_words(const Floats value[2], Words *low, Words *high) {
    __m256i order = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    __m256i a = _mm256_shuffle_epi8((__m256i)value[0], order),
            b = _mm256_shuffle_epi8((__m256i)value[1], order);
    *low = (Words)_mm256_permute4x64_epi64(_mm256_unpacklo_epi64(a, b), 0xD8);
    *high = (Words)_mm256_permute4x64_epi64(_mm256_unpackhi_epi64(a, b), 0xD8);
}

INLINE void store_f16(void *to, Floats value) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Floats lesser(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats greater(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Ints lesser_ints(Ints a, Ints b) { return (Ints)_mm256_min_epi32((__m256i)a, (__m256i)b); }
INLINE Ints greater_ints(Ints a, Ints b) { return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE Words greater_words(Words a, Words b) {
    return (Words)_mm256_max_epu16((__m256i)a, (__m256i)b);
}
INLINE bool any(Ints mask) { return _mm256_movemask_epi8((__m256i)mask); }
INLINE Doubles greater_doubles(Doubles a, Doubles b) { return _mm256_max_pd(a, b); }
INLINE Floats nearest(Floats value) { return _mm256_round_ps(value, _MM_FROUND_NO_EXC); }
INLINE Ints nearest_int(Floats value) { return (Ints)_mm256_cvtps_epi32(value); }

INLINE Shorts high_products(Shorts a, Shorts b) {
    return (Shorts)_mm256_mulhi_epi16((__m256i)a, (__m256i)b);
}
INLINE Ints paired_products(Shorts a, Shorts b) {
    return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

INLINE float highest(Floats value) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(value), _mm256_extractf128_ps(value, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ss(half, _mm_movehdup_ps(half)));
}

INLINE Floats one_of_eight(const float table[8], Ints index) {
    return _mm256_permutevar8x32_ps(load_floats(table), (__m256i)index);
}

INLINE Sixteen one_of_sixteen(Sixteen table, Sixteen index) {
    return (Sixteen)_mm_shuffle_epi8((__m128i)table, (__m128i)index);
}

INLINE Ints gather_at(const uint8_t *table, Ints offset) {
    return (Ints)_mm256_i32gather_epi32((const void *)table, (__m256i)offset, 1);
}

#define HAVE_LOOK_UP 1
INLINE void look_up(const uint8_t planes[4][16], Bytes index, Floats value[4]) {
    /* Unpacking works within each half of a register, so the indices are ordered to suit. */
    __m256i order = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7), bytes[4];
    __m256i ordered = _mm256_permutevar8x32_epi32((__m256i)index, order);
    for (int k = 0; k < 4; k++)
        bytes[k] = _mm256_shuffle_epi8(
            _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)planes[k])), ordered);
    __m256i low = _mm256_unpacklo_epi8(bytes[0], bytes[1]),
            high = _mm256_unpacklo_epi8(bytes[2], bytes[3]);
    value[0] = (Floats)_mm256_unpacklo_epi16(low, high);
    value[1] = (Floats)_mm256_unpackhi_epi16(low, high);
    low = _mm256_unpackhi_epi8(bytes[0], bytes[1]), high = _mm256_unpackhi_epi8(bytes[2], bytes[3]);
    value[2] = (Floats)_mm256_unpacklo_epi16(low, high);
    value[3] = (Floats)_mm256_unpackhi_epi16(low, high);
}

INLINE void stream_bytes(void *to, Bytes value) { _mm256_stream_si256(to, (__m256i)value); }
INLINE void end_stream(void) { _mm_sfence(); }
