/* Taking a call's arguments in order. After a failure, every function gives a harmless value. */
#pragma once

#include <string.h>

#include "call.h"

/* Far above any real size, and low enough that sums and byte counts cannot wrap around. */
#define MAX_COUNT (SIZE_MAX >> 8)

static bool require(Call *call, bool condition, const char *error) {
    if (!condition && !call->error) call->error = error;
    return !call->error;
}

static bool is_next(const Call *call, Kind kind) {
    return call->next < call->end && call->next->kind == kind;
}

static const Value *take(Call *call, Kind kind) {
    static const Value nothing;
    bool ok = require(call, is_next(call, kind), "an argument is missing or of the wrong type");
    return ok ? call->next++ : &nothing;
}

/* Take the next argument only if it is None. */
static bool take_none(Call *call) { return is_next(call, NONE) && take(call, NONE); }

static void take_tuple(Call *call, size_t items) {
    require(call, (size_t)take(call, TUPLE)->integer == items, "a tuple has the wrong length");
}

static int64_t take_between(Call *call, int64_t lowest, int64_t highest) {
    int64_t value = take(call, INTEGER)->integer;
    bool ok = require(call, lowest <= value && value <= highest, "an integer is out of range");
    return ok ? value : lowest;
}

static size_t take_count(Call *call) { return (size_t)take_between(call, 0, MAX_COUNT); }
static bool take_flag(Call *call) { return take_between(call, 0, 1); }
static float take_float(Call *call) { return (float)take(call, REAL)->real; }

static size_t product(Call *call, size_t a, size_t b) {
    return require(call, !b || a <= MAX_COUNT / b, "a size is too large") ? a * b : 0;
}

/* The position of a name in a table whose rows are, or start with, a name. */
#define TAKE_CHOICE(call, table) \
    take_choice(call, table, sizeof *(table), sizeof(table) / sizeof *(table))

static size_t take_choice(Call *call, const void *table, size_t row_size, size_t rows) {
    const Value *text = take(call, TEXT);
    for (size_t i = 0; i < rows; i++) {
        const char *name = *(const char *const *)((const char *)table + i * row_size);
        if (strlen(name) == text->size && !memcmp(name, text->data, text->size)) return i;
    }
    require(call, false, "an unknown name");
    return 0;
}

static const uint8_t *take_input(Call *call, size_t count, size_t item_size) {
    const Value *buffer = take(call, BUFFER);
    require(call, buffer->size == product(call, count, item_size), "an array has the wrong size");
    return buffer->data;
}

static uint8_t *take_output(Call *call, size_t count, size_t item_size) {
    require(call, !is_next(call, BUFFER) || call->next->writable, "an output is read-only");
    return (uint8_t *)take_input(call, count, item_size);
}

/* Whether every argument has been taken and found right. */
static bool ready(Call *call) {
    return require(call, call->next == call->end, "too many arguments");
}

static void give_integer(Call *call, int64_t value) {
    call->results[call->result_count++] = (Value){.kind = INTEGER, .integer = value};
}

static void give_real(Call *call, double value) {
    call->results[call->result_count++] = (Value){.kind = REAL, .real = value};
}
