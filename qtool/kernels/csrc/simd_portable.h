/* The primitives of simd.h with no intrinsics, for every other CPU. */
#pragma once

#define INSTRUCTION_SET "portable"

#define WIDENING_LOAD(name, Item, Result, count) \
    INLINE Result load_##name(const void *from) { \
        Item items[count]; \
        Result value = {0}; \
        memcpy(items, from, sizeof items); \
        for (int i = 0; i < count; i++) value[i] = items[i]; \
        return value; \
    }

WIDENING_LOAD(i8, int8_t, Ints, LANES)
WIDENING_LOAD(u8, uint8_t, Ints, LANES)
WIDENING_LOAD(i16, int16_t, Ints, LANES)
WIDENING_LOAD(u16, uint16_t, Ints, LANES)
WIDENING_LOAD(doubles, float, Doubles, LANES / 2)

#define SATURATING(Result, Item, vectors, top) \
    int32_t lanes[vectors * LANES]; \
    Item items[vectors * LANES]; \
    Result result; \
    memcpy(lanes, value, sizeof lanes); \
    for (int i = 0; i < vectors * LANES; i++) \
        items[i] = (Item)(lanes[i] < 0 ? 0 : MIN(lanes[i], top)); \
    memcpy(&result, items, sizeof result); \
    return result

INLINE Bytes to_bytes(const Ints value[4], uint8_t top) { SATURATING(Bytes, uint8_t, 4, top); }
INLINE Words to_words(const Ints value[2]) { SATURATING(Words, uint16_t, 2, 65535); }

INLINE void split_words(const Floats value[2], Words *low, Words *high) {
    Words a = (Words)value[0], b = (Words)value[1];
    *low = (Words){a[0], a[2], a[4], a[6], b[0], b[2], b[4], b[6]};
    *high = (Words){a[1], a[3], a[5], a[7], b[1], b[3], b[5], b[7]};
}

INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
INLINE Words greater_words(Words a, Words b) {
    return (Words)pick_ints((Ints)(a > b), (Ints)a, (Ints)b);
}
INLINE Floats lesser(Floats a, Floats b) { return pick(a < b, a, b); }
INLINE Floats greater(Floats a, Floats b) { return pick(a > b, a, b); }
INLINE Ints greater_ints(Ints a, Ints b) { return pick_ints(a > b, a, b); }

INLINE Doubles greater_doubles(Doubles a, Doubles b) {
    return (Doubles)pick_ints((Ints)(a > b), (Ints)a, (Ints)b);
}

/* Floats of this size are 1 apart, so the addition does the rounding. */
INLINE Floats nearest(Floats value) { return (value + 0x1.8p23f) - 0x1.8p23f; }
INLINE Ints nearest_int(Floats value) { return truncated(nearest(value)); }

INLINE float highest(Floats value) {
    float best = value[0];
    for (int i = 1; i < LANES; i++) best = value[i] > best ? value[i] : best;
    return best;
}

INLINE void look_up(const uint8_t planes[4][16], Bytes index, Floats value[4]) {
    for (int i = 0; i < 16 * LANES; i++) ((uint8_t *)value)[i] = planes[i % 4][index[i / 4]];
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
