/* Transposing a matrix whose rows may be far apart. */
#pragma once

#include "arguments.h"
#include "simd.h"

enum { WIDTH = 16, LINE = 64, BAND = 256 };

typedef uint8_t Row __attribute__((vector_size(WIDTH)));

/* Interleave the items of one half of `a` with those of the same half of `b`. */
#define ZIP_BYTE(size, half, i) \
    ((i) / (size) % 2 * WIDTH + (half) * WIDTH / 2 + (i) / (2 * (size)) * (size) + (i) % (size))
#define ZIP_FOUR(size, half, i) \
    ZIP_BYTE(size, half, i), ZIP_BYTE(size, half, i + 1), ZIP_BYTE(size, half, i + 2), \
        ZIP_BYTE(size, half, i + 3)
#define ZIP(a, b, size, half) \
    SHUFFLE(Row, a, b, ZIP_FOUR(size, half, 0), ZIP_FOUR(size, half, 4), ZIP_FOUR(size, half, 8), \
            ZIP_FOUR(size, half, 12))
#define ZIP_ITEMS(a, b, size, half) \
    (size == 1   ? ZIP(a, b, 1, half) \
     : size == 2 ? ZIP(a, b, 2, half) \
     : size == 4 ? ZIP(a, b, 4, half) \
                 : ZIP(a, b, 8, half))

/* A square of n by n items is transposed by log2(n) perfect shuffles of its rows. */
INLINE void transpose_square(size_t size, const uint8_t *from, ptrdiff_t from_stride, uint8_t *to,
                             size_t to_stride) {
    size_t n = WIDTH / size;
    Row rows[WIDTH], next[WIDTH];
#pragma GCC unroll 16
    for (size_t i = 0; i < n; i++) memcpy(&rows[i], from + (ptrdiff_t)i * from_stride, WIDTH);
#pragma GCC unroll 4
    for (int round = 0; round < __builtin_ctz((unsigned)n); round++) {
#pragma GCC unroll 8
        for (size_t i = 0; i < n / 2; i++) {
            next[2 * i] = ZIP_ITEMS(rows[i], rows[i + n / 2], size, 0);
            next[2 * i + 1] = ZIP_ITEMS(rows[i], rows[i + n / 2], size, 1);
        }
#pragma GCC unroll 16
        for (size_t i = 0; i < n; i++) rows[i] = next[i];
    }
#pragma GCC unroll 16
    for (size_t i = 0; i < n; i++) memcpy(to + i * to_stride, &rows[i], WIDTH);
}

/* For a matrix that is already in the cache. */
INLINE void transpose_small(size_t size, const uint8_t *from, ptrdiff_t from_stride, size_t rows,
                            size_t columns, uint8_t *to, size_t to_stride) {
    size_t n = WIDTH / size, whole_rows = rows - rows % n, whole_columns = columns - columns % n;
    for (size_t c = 0; c < whole_columns; c += n)
        for (size_t r = 0; r < whole_rows; r += n)
            transpose_square(size, from + (ptrdiff_t)r * from_stride + c * size, from_stride,
                             to + c * to_stride + r * size, to_stride);
    for (size_t r = whole_columns == columns ? whole_rows : 0; r < rows; r++)
        for (size_t c = r < whole_rows ? whole_columns : 0; c < columns; c++)
            memcpy(to + c * to_stride + r * size, from + (ptrdiff_t)r * from_stride + c * size,
                   size);
}

/* For a few lines, memcpy takes longer to start than to copy. The last vector may overlap. */
INLINE void copy_short(uint8_t *to, const uint8_t *from, size_t bytes) {
    if (bytes < sizeof(Bytes)) {
        memcpy(to, from, bytes);
        return;
    }
    for (size_t i = 0; i < bytes; i += sizeof(Bytes)) {
        size_t at = MIN(i, bytes - sizeof(Bytes));
        store_bytes(to + at, load_bytes(from + at));
    }
}

/* Rows a power of two apart evict each other from the cache. So each tile is copied in and out
 * by whole cache lines, and transposed in between. */
INLINE void transpose_tiles(size_t size, const uint8_t *from, ptrdiff_t stride, size_t rows,
                            size_t columns, uint8_t *to) {
    _Alignas(LINE) uint8_t before[BAND * LINE], after[BAND * LINE];
    size_t tile_rows = BAND / size, tile_columns = LINE;
    for (size_t r = 0; r < rows; r += tile_rows) {
        for (size_t c = 0; c < columns; c += tile_columns) {
            size_t height = MIN(tile_rows, rows - r), width = MIN(tile_columns, columns - c);
            for (size_t i = 0; i < height; i++) {
                const uint8_t *row = from + (ptrdiff_t)(r + i) * stride + c * size;
                /* Rows far apart defeat the CPU's own guesses, so ask for the next band's. */
                uintptr_t below = (uintptr_t)row + (uintptr_t)stride * tile_rows;
                for (size_t at = 0; at <= width * size; at += LINE)
                    __builtin_prefetch((const void *)(below + at), 0, 2);
                copy_short(before + i * LINE * size, row, width * size);
            }
            transpose_small(size, before, (ptrdiff_t)(LINE * size), height, width, after, BAND);
            for (size_t i = 0; i < width; i++) {
                uint8_t *row = to + ((c + i) * rows + r) * size;
                for (size_t at = BAND; at < 2 * BAND; at += LINE)
                    __builtin_prefetch((const void *)((uintptr_t)row + at), 1, 2);
                copy_short(row, after + i * BAND, height * size);
            }
        }
    }
}

/* (item size, rows, columns, data, out) */
static void transpose(Call *call) {
    size_t size = take_count(call), rows = take_count(call), columns = take_count(call);
    size_t row_bytes = product(call, columns, size);
    ptrdiff_t stride = (ptrdiff_t)row_bytes;
    const uint8_t *from;
    if (is_next(call, ROWS)) {
        const Value *matrix = take(call, ROWS);
        require(call, (size_t)matrix->integer == rows && matrix->size == row_bytes,
                "an array has the wrong size");
        from = matrix->data, stride = matrix->stride;
    } else {
        from = take_input(call, rows, row_bytes);
    }
    uint8_t *to = take_output(call, rows, row_bytes);
    if (!ready(call) || !row_bytes) return;
    switch (size) {
    case 1: transpose_tiles(1, from, stride, rows, columns, to); break;
    case 2: transpose_tiles(2, from, stride, rows, columns, to); break;
    case 4: transpose_tiles(4, from, stride, rows, columns, to); break;
    case 8: transpose_tiles(8, from, stride, rows, columns, to); break;
    default: require(call, false, "items take 1, 2, 4 or 8 bytes");
    }
}
