/* The primitives of simd.h for AArch64. */
#pragma once

#include <arm_neon.h>

#define INSTRUCTION_SET "NEON"

INLINE Ints load_i8(const void *from) {
    return (Ints)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(load_int(from)))));
}

INLINE Ints load_u8(const void *from) {
    return (Ints)vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_s32(load_int(from)))));
}

INLINE Ints load_i16(const void *from) { return (Ints)vmovl_s16((int16x4_t)vld1_u8(from)); }
INLINE Ints load_u16(const void *from) { return (Ints)vmovl_u16((uint16x4_t)vld1_u8(from)); }
INLINE Floats load_f16(const void *from) {
    return (Floats)vcvt_f32_f16((float16x4_t)vld1_u8(from));
}
INLINE Doubles load_doubles(const void *from) {
    return (Doubles)vcvt_f64_f32((float32x2_t)vld1_u8(from));
}

INLINE Words to_words(const Ints value[2]) {
    return (Words)vqmovun_high_s32(vqmovun_s32((int32x4_t)value[0]), (int32x4_t)value[1]);
}

INLINE Bytes to_bytes(const Ints value[4], uint8_t top) {
    uint8x8_t low = vqmovn_u16((uint16x8_t)to_words(value));
    return (Bytes)vminq_u8(vqmovn_high_u16(low, (uint16x8_t)to_words(value + 2)), vdupq_n_u8(top));
}

INLINE void split_words(const Floats value[2], Words *low, Words *high) {
    *low = (Words)vuzp1q_u16((uint16x8_t)value[0], (uint16x8_t)value[1]);
    *high = (Words)vuzp2q_u16((uint16x8_t)value[0], (uint16x8_t)value[1]);
}

INLINE void store_f16(void *to, Floats value) {
    vst1_u8(to, (uint8x8_t)vcvt_f16_f32((float32x4_t)value));
}

/* FMIN and FMAX treat NaN and the two zeros differently from x86. */
INLINE Floats lesser(Floats a, Floats b) { return pick(a < b, a, b); }
INLINE Floats greater(Floats a, Floats b) { return pick(a > b, a, b); }
INLINE Ints lesser_ints(Ints a, Ints b) { return (Ints)vminq_s32((int32x4_t)a, (int32x4_t)b); }
INLINE Ints greater_ints(Ints a, Ints b) { return (Ints)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }
INLINE Words greater_words(Words a, Words b) {
    return (Words)vmaxq_u16((uint16x8_t)a, (uint16x8_t)b);
}
INLINE bool any(Ints mask) { return vmaxvq_u32((uint32x4_t)mask); }

INLINE Doubles greater_doubles(Doubles a, Doubles b) {
    return (Doubles)vbslq_f64((uint64x2_t)(a > b), (float64x2_t)a, (float64x2_t)b);
}

INLINE Floats nearest(Floats value) { return (Floats)vrndnq_f32((float32x4_t)value); }
INLINE Ints nearest_int(Floats value) { return (Ints)vcvtnq_s32_f32((float32x4_t)value); }

INLINE int32x4x2_t wide_products(int16x8_t a, int16x8_t b) {
    return (int32x4x2_t){{vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)}};
}
INLINE Shorts high_products(Shorts a, Shorts b) {
    int32x4x2_t wide = wide_products((int16x8_t)a, (int16x8_t)b);
    return (Shorts)vuzp2q_s16((int16x8_t)wide.val[0], (int16x8_t)wide.val[1]);
}
INLINE Ints paired_products(Shorts a, Shorts b) {
    int32x4x2_t wide = wide_products((int16x8_t)a, (int16x8_t)b);
    return (Ints)vpaddq_s32(wide.val[0], wide.val[1]);
}

INLINE float highest(Floats value) { return vmaxvq_f32((float32x4_t)value); }

INLINE Floats one_of_eight(const float table[8], Ints index) {
    uint8x16x2_t bytes = {
        {vld1q_u8((const uint8_t *)table), vld1q_u8((const uint8_t *)(table + 4))}};
    return (Floats)vqtbl2q_u8(bytes, (uint8x16_t)((index & 7) * 0x04040404 + 0x03020100));
}

INLINE Sixteen one_of_sixteen(Sixteen table, Sixteen index) {
    return (Sixteen)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)index);
}

#define HAVE_LOOK_UP 1
INLINE void look_up(const uint8_t planes[4][16], Bytes index, Floats value[4]) {
    uint8x16_t bytes[4];
    for (int k = 0; k < 4; k++) bytes[k] = vqtbl1q_u8(vld1q_u8(planes[k]), (uint8x16_t)index);
    uint8x16x2_t low = vzipq_u8(bytes[0], bytes[1]), high = vzipq_u8(bytes[2], bytes[3]);
    for (int k = 0; k < 2; k++) {
        value[2 * k] = (Floats)vzip1q_u16((uint16x8_t)low.val[k], (uint16x8_t)high.val[k]);
        value[2 * k + 1] = (Floats)vzip2q_u16((uint16x8_t)low.val[k], (uint16x8_t)high.val[k]);
    }
}
