/* Serves kernel calls over standard input and output, for a CPU that has no Python at hand.
 *
 * A request is a count and that many records, each followed by its bytes. The reply is the
 * writable buffers again, a count and the results. `test_arm.py` is the other end.
 */
#include <stdio.h>
#include <stdlib.h>

#include "call.h"

typedef struct {
    int64_t kind, writable, integer, size;
    double real;
} Record;

static Value read_value(void) {
    Record record;
    if (fread(&record, sizeof record, 1, stdin) != 1) exit(1);
    Value value = {.kind = (Kind)record.kind,
                   .writable = record.writable,
                   .integer = record.integer,
                   .real = record.real,
                   .size = (size_t)record.size};
    value.data = malloc(value.size + 1);
    if (!value.data || fread(value.data, 1, value.size, stdin) != value.size) exit(1);
    return value;
}

int main(void) {
    static Value values[1024];
    int64_t count;
    while (fread(&count, sizeof count, 1, stdin) == 1 && count <= 1024) {
        for (int i = 0; i < count; i++) values[i] = read_value();
        Call call = {.next = values, .end = values + count};
        baseline_target.run(&call);
        if (call.error) return fprintf(stderr, "%s\n", call.error), 1;
        for (int i = 0; i < count; i++) {
            if (values[i].writable) fwrite(values[i].data, 1, values[i].size, stdout);
            free(values[i].data);
        }
        putchar(call.result_count);
        for (const Value *result = call.results; result < call.results + call.result_count;
             result++) {
            Record record = {
                .kind = result->kind, .integer = result->integer, .real = result->real};
            fwrite(&record, sizeof record, 1, stdout);
        }
        fflush(stdout);
    }
    return 0;
}
