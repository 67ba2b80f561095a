/* How a kernel is called, free of Python so that tests can call it on other CPUs too. */
#ifndef QTOOL_CALL_H
#define QTOOL_CALL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__)
#define HAVE_AVX2 1
#endif

enum { MAX_RESULTS = 10 };

typedef enum { NONE, INTEGER, REAL, TEXT, TUPLE, BUFFER, ROWS } Kind;

/* One argument or result. The items of a tuple follow it in the list. */
typedef struct {
    Kind kind;
    bool writable;
    int64_t integer; /* or how many items a TUPLE has, or how many rows a ROWS has */
    double real;
    uint8_t *data;
    size_t size;      /* in bytes; of one row, for ROWS */
    ptrdiff_t stride; /* from one row to the next */
} Value;

typedef struct {
    const Value *next, *end; /* the arguments not taken yet */
    const char *error;       /* the first thing found wrong */
    int result_count;
    Value results[MAX_RESULTS];
} Call;

/* Each target takes a kernel's name and then that kernel's arguments. */
typedef struct {
    const char *name;
    void (*run)(Call *);
} Target;

extern const Target baseline_target, avx2_target;

#endif
