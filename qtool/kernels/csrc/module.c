/* The Python binding: flattens the arguments, then runs a kernel without the GIL. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "call.h"

#ifdef HAVE_AVX2
#include <cpuid.h>
#endif

/* Enough for five pieces of NumPy's highest rank. */
enum { MAX_VALUES = 1024, MAX_VIEWS = 32, MAX_DEPTH = 8 };

typedef struct {
    int value_count, view_count;
    Value values[MAX_VALUES];
    Py_buffer views[MAX_VIEWS];
} Arguments;

static const Target *targets[2] = {&baseline_target};
static int target_count = 1;

static bool refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return false;
}

static bool add_buffer(Arguments *arguments, PyObject *object, Value *value) {
    if (arguments->view_count == MAX_VIEWS) return refuse("too many arrays");
    Py_buffer *view = &arguments->views[arguments->view_count];
    if (PyObject_GetBuffer(object, view, PyBUF_STRIDES) < 0) return refuse("expected an array");
    arguments->view_count++;
    value->data = view->buf;
    value->writable = !view->readonly;
    if (PyBuffer_IsContiguous(view, 'C')) {
        value->kind = BUFFER;
        value->size = (size_t)view->len;
    } else if (view->ndim == 2 && view->strides[1] == view->itemsize) {
        value->kind = ROWS;
        value->integer = view->shape[0];
        value->size = (size_t)(view->shape[1] * view->itemsize);
        value->stride = view->strides[0];
    } else {
        return refuse("an array is not contiguous");
    }
    return true;
}

static bool add(Arguments *arguments, PyObject *object, int depth) {
    if (arguments->value_count == MAX_VALUES || depth > MAX_DEPTH)
        return refuse("too many arguments");
    Value *value = &arguments->values[arguments->value_count++];
    *value = (Value){.kind = NONE};
    if (object == Py_None) return true;
    if (PyTuple_Check(object)) {
        *value = (Value){.kind = TUPLE, .integer = PyTuple_Size(object)};
        for (Py_ssize_t i = 0; i < value->integer; i++)
            if (!add(arguments, PyTuple_GetItem(object, i), depth + 1)) return false;
    } else if (PyLong_Check(object) || (PyIndex_Check(object) && !PySequence_Check(object))) {
        *value = (Value){.kind = INTEGER, .integer = PyLong_AsLongLong(object)};
        if (value->integer == -1 && PyErr_Occurred()) return refuse("an integer is too large");
    } else if (PyUnicode_Check(object)) {
        Py_ssize_t size;
        const char *text = PyUnicode_AsUTF8AndSize(object, &size);
        if (!text) return false;
        *value = (Value){.kind = TEXT, .data = (uint8_t *)text, .size = (size_t)size};
    } else if (PyFloat_Check(object)) {
        *value = (Value){.kind = REAL, .real = PyFloat_AsDouble(object)};
    } else {
        return add_buffer(arguments, object, value);
    }
    return true;
}

static PyObject *results_of(const Call *call) {
    PyObject *tuple = PyTuple_New(call->result_count);
    for (int i = 0; tuple && i < call->result_count; i++) {
        const Value *value = &call->results[i];
        PyObject *item = value->kind == REAL ? PyFloat_FromDouble(value->real)
                                             : PyLong_FromLongLong(value->integer);
        if (!item || PyTuple_SetItem(tuple, i, item) < 0) Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *run(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    Arguments *arguments = PyMem_Malloc(sizeof *arguments);
    if (!arguments) return PyErr_NoMemory();
    arguments->value_count = arguments->view_count = 0;
    bool ok = true;
    for (Py_ssize_t i = 0; ok && i < count; i++) ok = add(arguments, args[i], 0);
    const Value *first = arguments->values;
    if (ok &&
        (!count || first->kind != INTEGER || (uint64_t)first->integer >= (uint64_t)target_count))
        ok = refuse("this CPU has no such instruction set");
    Call call = {.next = first + 1, .end = first + arguments->value_count};
    if (ok) {
        Py_BEGIN_ALLOW_THREADS
        targets[first->integer]->run(&call);
        Py_END_ALLOW_THREADS
        if (call.error) ok = refuse(call.error);
    }
    while (arguments->view_count) PyBuffer_Release(&arguments->views[--arguments->view_count]);
    PyMem_Free(arguments);
    return ok ? results_of(&call) : NULL;
}

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return Py_BuildValue(target_count == 1 ? "(s)" : "(ss)", targets[0]->name,
                         targets[target_count - 1]->name);
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, "Run a kernel."},
    {"instruction_sets", instruction_sets, METH_NOARGS, "What this CPU runs, the fastest last."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

#ifdef HAVE_AVX2
/* The CPU is asked directly: in a library built by Zig, __builtin_cpu_supports always says no. */
static bool runs_avx2(void) {
    const unsigned needed = bit_OSXSAVE | bit_AVX | bit_F16C, sse_and_avx_state = 6;
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & needed) != needed) return false;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0)); /* what the system saves for a thread */
    if ((a & sse_and_avx_state) != sse_and_avx_state) return false;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && b & bit_AVX2;
}
#endif

PyMODINIT_FUNC PyInit__native(void) {
#ifdef HAVE_AVX2
    if (runs_avx2()) {
        targets[1] = &avx2_target;
        target_count = 2;
    }
#endif
    return PyModuleDef_Init(&definition);
}
