/* The primitives of simd.h with no intrinsics, for every other CPU. */
#pragma once

#define INSTRUCTION_SET "portable"

/* Each item is repeated until it fills a lane, for a shift to extend. */
INLINE Words twice_each(Words value) {
    return SHUFFLE(Words, value, value, 0, 8, 1, 9, 2, 10, 3, 11);
}
INLINE Ints repeated_words(const void *from) {
    return (Ints)twice_each((Words)(Longs){(int64_t)load_long(from)});
}

INLINE Ints repeated_bytes(const void *from) {
    Ints bytes = {load_int(from)};
    return (Ints)twice_each((Words)SHUFFLE(Bytes, bytes, bytes, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20,
                                           5, 21, 6, 22, 7, 23));
}

INLINE Ints load_i8(const void *from) { return repeated_bytes(from) >> 24; }
INLINE Ints load_u8(const void *from) { return (Ints)((Bits)repeated_bytes(from) >> 24); }
INLINE Ints load_i16(const void *from) { return repeated_words(from) >> 16; }
INLINE Ints load_u16(const void *from) { return (Ints)((Bits)repeated_words(from) >> 16); }
INLINE Doubles load_doubles(const void *from) {
    return (Doubles){load_float(from), load_float((const char *)from + 4)};
}

INLINE void split_words(const Floats value[2], Words *low, Words *high) {
    *low = SHUFFLE(Words, value[0], value[1], 0, 2, 4, 6, 8, 10, 12, 14);
    *high = SHUFFLE(Words, value[0], value[1], 1, 3, 5, 7, 9, 11, 13, 15);
}

INLINE Words words_up_to(const Ints value[2], int32_t top) {
    Ints a = pick_ints(value[0] > top, splat_int(top), value[0] & (value[0] > 0));
    Ints b = pick_ints(value[1] > top, splat_int(top), value[1] & (value[1] > 0));
    return SHUFFLE(Words, a, b, 0, 2, 4, 6, 8, 10, 12, 14);
}

INLINE Words to_words(const Ints value[2]) { return words_up_to(value, 65535); }

INLINE Bytes to_bytes(const Ints value[4], uint8_t top) {
    return SHUFFLE(Bytes, words_up_to(value, top), words_up_to(value + 2, top), 0, 2, 4, 6, 8, 10,
                   12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
}

INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
INLINE Words greater_words(Words a, Words b) {
    return (Words)pick_ints((Ints)(a > b), (Ints)a, (Ints)b);
}
INLINE Floats lesser(Floats a, Floats b) { return pick(a < b, a, b); }
INLINE Floats greater(Floats a, Floats b) { return pick(a > b, a, b); }
INLINE Ints lesser_ints(Ints a, Ints b) { return pick_ints(a < b, a, b); }
INLINE Ints greater_ints(Ints a, Ints b) { return pick_ints(a > b, a, b); }

INLINE Doubles greater_doubles(Doubles a, Doubles b) {
    return (Doubles)pick_ints((Ints)(a > b), (Ints)a, (Ints)b);
}

/* Floats of this size are 1 apart, so the addition does the rounding. */
INLINE Floats nearest(Floats value) { return (value + 0x1.8p23f) - 0x1.8p23f; }
INLINE Ints nearest_int(Floats value) { return truncated(nearest(value)); }

INLINE Shorts high_products(Shorts a, Shorts b) {
    for (int i = 0; i < 2 * LANES; i++) a[i] = (int16_t)(a[i] * b[i] >> 16);
    return a;
}
INLINE Ints paired_products(Shorts a, Shorts b) {
    Bits sums = {0};
    for (int i = 0; i < 2 * LANES; i++) sums[i / 2] += (uint32_t)(a[i] * b[i]);
    return (Ints)sums;
}

INLINE float highest(Floats value) {
    float best = value[0];
    for (int i = 1; i < LANES; i++) best = value[i] > best ? value[i] : best;
    return best;
}

INLINE Floats one_of_eight(const float table[8], Ints index) {
    index &= 7;
    return (Floats){table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
}

INLINE Sixteen one_of_sixteen(Sixteen table, Sixteen index) {
    for (int i = 0; i < 16; i++) index[i] = table[index[i]];
    return index;
}

INLINE Floats load_f16(const void *from) {
    Ints half = load_u16(from), rest = half & 0x7FFF;
    Floats value = (Floats)((rest << 13) + (112 << 23) + ((rest >= 0x7C00) & (112 << 23)));
    value = pick(rest < 0x400, to_floats(rest) * 0x1p-24f, value);
    return with_sign(value, (Floats)((Bits)half << 16));
}

/* Any NaN becomes 0x7E00. */
INLINE void store_f16(uint8_t *to, Floats value) {
    Floats size = lesser(magnitude(value), splat(65536));
    Floats base = greater(binade(size), splat(0x1p-14f)), shifter = base * 0x1p13f;
    Ints half = (Ints)(size + shifter) - (Ints)shifter + (((Ints)base >> 13) - (113 << 10));
    half = pick_ints(value != value, splat_int(0x7E00), half | ((Ints)value >> 16 & 0x8000));
    for (int i = 0; i < LANES; i++) store_word(to + 2 * i, (uint16_t)half[i]);
}
