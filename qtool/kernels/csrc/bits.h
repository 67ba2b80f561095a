/* Rows of codes below 8 bits as bit streams, lowest bits first. */
#pragma once

#include "arguments.h"
#include "simd.h"

#define EACH_BYTE UINT64_C(0x0101010101010101)

typedef struct {
    unsigned bits;
    size_t rows, count, row_bytes;
} Rows;

/* Take the bits of a code, the rows, and the codes and bytes of a row. */
static Rows take_rows(Call *call) {
    Rows rows = {.bits = (unsigned)take_between(call, 1, 8)};
    rows.rows = take_count(call);
    rows.count = (size_t)take_between(call, 1, MAX_COUNT);
    rows.row_bytes = take_count(call);
    require(call, rows.count * rows.bits <= rows.row_bytes * 8, "the rows cannot hold the codes");
    /* Rows with no spare bits are one long row. */
    if (rows.count * rows.bits == rows.row_bytes * 8) {
        rows.count = product(call, rows.count, rows.rows);
        rows.row_bytes = product(call, rows.row_bytes, rows.rows);
        rows.rows = 1;
    }
    return rows;
}

/* Eight codes take `bits` bytes. Three halvings move them to a byte each, or back. */
typedef struct {
    uint64_t halves, quarters, eighths;
} Masks;

INLINE Masks masks_for(unsigned bits) {
    return (Masks){(UINT64_C(1) << 4 * bits) - 1, ((UINT64_C(1) << 2 * bits) - 1) * 0x100000001,
                   ((UINT64_C(1) << bits) - 1) * 0x1000100010001};
}

INLINE uint64_t scatter(uint64_t word, unsigned bits, bool is_signed) {
    Masks masks = masks_for(bits);
    word = (word & masks.halves) | (word >> 4 * bits & masks.halves) << 32;
    word = (word & masks.quarters) | (word >> 2 * bits & masks.quarters) << 16;
    word = (word & masks.eighths) | (word >> bits & masks.eighths) << 8;
    return is_signed ? word | (word >> (bits - 1) & EACH_BYTE) * (0xFFu << bits & 0xFF) : word;
}

INLINE uint64_t gather(uint64_t word, unsigned bits) {
    Masks masks = masks_for(bits);
    word = (word & masks.eighths) | (word >> 8 & masks.eighths) << bits;
    word = (word & masks.quarters) | (word >> 16 & masks.quarters) << 2 * bits;
    return (word & masks.halves) | (word >> 32 & masks.halves) << 4 * bits;
}

INLINE uint64_t load_some(const uint8_t *from, size_t bytes) {
    if (bytes >= 8) return load_long(from);
    uint64_t word = 0;
    while (bytes--) word = word << 8 | from[bytes];
    return word;
}

INLINE void store_some(uint8_t *to, size_t bytes, uint64_t word) {
    if (bytes >= 8) store_long(to, word);
    else
        for (size_t i = 0; i < bytes; i++) to[i] = (uint8_t)(word >> 8 * i);
}

INLINE void unpack_nibbles(const uint8_t *restrict from, size_t count, uint8_t sign,
                           bool high_first, uint8_t *restrict to) {
    for (size_t i = 0; i < count / 2; i++) {
        to[2 * i + high_first] = (uint8_t)(((from[i] & 15) ^ sign) - sign);
        to[2 * i + !high_first] = (uint8_t)(((from[i] >> 4) ^ sign) - sign);
    }
    if (count % 2)
        to[count - 1] = (uint8_t)(((from[count / 2] >> 4 * high_first & 15) ^ sign) - sign);
}

/* (bits, rows, count, row_bytes, data, signed, high_first, out) */
static void unpack(Call *call) {
    Rows rows = take_rows(call);
    const uint8_t *from = take_input(call, rows.rows, rows.row_bytes);
    bool is_signed = take_flag(call), high_first = take_flag(call);
    uint8_t *to = take_output(call, rows.rows, rows.count);
    if (!ready(call)) return;
    for (; rows.rows--; from += rows.row_bytes, to += rows.count) {
        if (rows.bits == 4 && high_first) unpack_nibbles(from, rows.count, 8 * is_signed, true, to);
        else if (rows.bits == 4) unpack_nibbles(from, rows.count, 8 * is_signed, false, to);
        else
            for (size_t i = 0, byte = 0; i < rows.count; i += 8, byte += rows.bits) {
                uint64_t word = load_some(from + byte, rows.row_bytes - byte);
                store_some(to + i, rows.count - i, scatter(word, rows.bits, is_signed));
            }
    }
}

/* (bits, runs, bytes of a run, count, fields, data, order, out): fields as rows of their own. */
static void unpack_rows(Call *call) {
    unsigned bits = (unsigned)take_between(call, 1, 8);
    size_t runs = take_count(call), run_bytes = (size_t)take_between(call, 1, 32);
    size_t count = (size_t)take_between(call, 1, MAX_COUNT), fields = take_count(call);
    const uint8_t *from = take_input(call, product(call, runs, run_bytes), count);
    const uint8_t *order = take_input(call, fields, 1);
    uint8_t *to = take_output(call, product(call, runs, fields), count);
    for (size_t k = 0; k < fields && !call->error; k++)
        require(call, order[k] * bits / 8 < run_bytes, "a field lies outside its run");
    if (!ready(call)) return;
    for (; runs--; from += run_bytes * count)
        for (size_t k = 0; k < fields; k++, to += count) {
            const uint8_t *row = from + order[k] * bits / 8 * count;
            unsigned shift = order[k] * bits % 8, mask = (1u << bits) - 1;
            size_t i = 0;
            for (; i + sizeof(Bytes) <= count; i += sizeof(Bytes))
                store_bytes(to + i, (Bytes)((Words)load_bytes(row + i) >> shift) & (uint8_t)mask);
            for (; i < count; i++) to[i] = (uint8_t)(row[i] >> shift & mask);
        }
}

INLINE void pack_nibbles(const uint8_t *restrict from, size_t count, uint8_t *restrict to) {
    for (size_t i = 0; i < count / 2; i++) {
        uint16_t pair = load_word(from + 2 * i) & 0x0F0F;
        to[i] = (uint8_t)(pair | pair >> 4);
    }
    if (count % 2) to[count / 2] = from[count - 1] & 15;
}

/* (bits, rows, count, row_bytes, codes, out) */
static void pack(Call *call) {
    Rows rows = take_rows(call);
    const uint8_t *from = take_input(call, rows.rows, rows.count);
    uint8_t *to = take_output(call, rows.rows, rows.row_bytes);
    if (!ready(call)) return;
    size_t used = (rows.count * rows.bits + 7) / 8;
    for (; rows.rows--; from += rows.count, to += rows.row_bytes) {
        if (rows.bits == 4) pack_nibbles(from, rows.count, to);
        else
            for (size_t i = 0, byte = 0; i < rows.count; i += 8, byte += rows.bits)
                store_some(to + byte, used - byte,
                           gather(load_some(from + i, rows.count - i), rows.bits));
        if (used < rows.row_bytes) memset(to + used, 0, rows.row_bytes - used);
    }
}

/* (bits, shift, runs, count, codes, out): bits from `shift` up of 8 / bits rows make one row. */
static void pack_rows(Call *call) {
    unsigned bits = (unsigned)take_between(call, 1, 8), shift = (unsigned)take_between(call, 0, 7);
    size_t runs = take_count(call), count = take_count(call), fields = 8 / bits;
    const uint8_t *from = take_input(call, product(call, runs, fields), count);
    uint8_t *to = take_output(call, runs, count);
    if (!ready(call) || !count) return;
    uint64_t mask = ((1u << bits) - 1) * UINT64_C(0x0101010101010101);
    for (; runs--; from += fields * count, to += count)
        for (size_t i = 0; i < count; i += 8) {
            uint64_t word = 0;
            for (size_t k = 0; k < fields; k++)
                word |= (load_some(from + k * count + i, count - i) >> shift & mask) << k * bits;
            store_some(to + i, count - i, word);
        }
}
