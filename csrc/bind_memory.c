/* Gives Python the copy and reduce loops, for the calls between hosts, which Python moves. */
#include "bindings.h"

/* PyBUF_WRITE, which the stable ABI of Python 3.10 does not name. */
#define WRITABLE 0x200
/* Smaller work keeps the GIL, since it takes less time than getting the GIL back may. */
#define MIN_BYTES_WITHOUT_GIL (128 * 1024)
/* How many bytes are staged at a time when neither side of a copy is contiguous. */
#define TILE 16384

static PyObject *memory(PyObject *module, PyObject *args) {
    unsigned long long address;
    Py_ssize_t bytes;
    return PyArg_ParseTuple(args, "Kn", &address, &bytes)
               ? PyMemoryView_FromMemory((char *)address, bytes, WRITABLE)
               : NULL;
}

static void copy_view(const view *source, const view *target) {
    char tile[TILE];
    char *flat = view_flat(source, 0, source->bytes);
    if (flat) {
        if (flat != view_flat(target, 0, target->bytes)) view_write(target, 0, source->bytes, flat);
    } else if ((flat = view_flat(target, 0, target->bytes))) {
        view_read(source, 0, source->bytes, flat);
    } else {
        for (size_t at = 0; at < source->bytes; at += TILE) {
            view_read(source, at, smaller(TILE, source->bytes - at), tile);
            view_write(target, at, smaller(TILE, source->bytes - at), tile);
        }
    }
}

static bool parse_two_views(PyObject *args, view *first, view *second) {
    PyObject *a;
    PyObject *b;
    return PyArg_ParseTuple(args, "OO", &a, &b) && parse_view(a, first) && parse_view(b, second);
}

static PyObject *copy(PyObject *module, PyObject *args) {
    view source = {0};
    view target = {0};
    bool parsed = parse_two_views(args, &source, &target);
    if (parsed && source.bytes != target.bytes) {
        PyErr_Format(PyExc_ValueError, "cannot copy %zu bytes into %zu", source.bytes, target.bytes);
    } else if (parsed) {
        PyThreadState *state = source.bytes >= MIN_BYTES_WITHOUT_GIL ? PyEval_SaveThread() : NULL;
        copy_view(&source, &target);
        if (state) PyEval_RestoreThread(state);
    }
    view_free(&source);
    view_free(&target);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *overlap(PyObject *module, PyObject *args) {
    view first = {0};
    view second = {0};
    bool parsed = parse_two_views(args, &first, &second);
    bool found = parsed && views_overlap(&first, PyTuple_GetItem(args, 1) == Py_None ? &first : &second);
    view_free(&first);
    view_free(&second);
    return parsed ? PyBool_FromLong(found) : NULL;
}

static PyObject *reduce_function(PyObject *module, PyObject *args) {
    unsigned dtype;
    unsigned op;
    unsigned long long out;
    unsigned long long bytes;
    PyObject *addresses;
    PyObject *factors;
    int raw;
    int ranks;
    reduction loops;
    if (!PyArg_ParseTuple(args, "IIKO!OKpi", &dtype, &op, &out, &PyList_Type, &addresses, &factors, &bytes,
                          &raw, &ranks)) {
        return NULL;
    }
    size_t count = (size_t)PyList_Size(addresses);
    if (!count || !reduction_for(&loops, dtype, op)) {
        return PyErr_Format(PyExc_ValueError, "nothing to reduce in that way");
    }
    const char **inputs = calloc(count, sizeof *inputs);
    double *weights = calloc(count, sizeof *weights);
    if (!inputs || !weights) PyErr_NoMemory();
    for (size_t i = 0; i < count && !PyErr_Occurred(); i++) {
        inputs[i] = PyLong_AsVoidPtr(PyList_GetItem(addresses, (Py_ssize_t)i));
        PyObject *factor = factors == Py_None ? NULL : PyList_GetItem(factors, (Py_ssize_t)i);
        if (factor) weights[i] = PyFloat_AsDouble(factor);
    }
    if (!PyErr_Occurred()) {
        PyThreadState *state = bytes * count >= MIN_BYTES_WITHOUT_GIL ? PyEval_SaveThread() : NULL;
        reduce_stage(&loops, dtype, (char *)out, inputs, weights, (int)count, bytes, raw, ranks);
        if (state) PyEval_RestoreThread(state);
    }
    free(inputs);
    free(weights);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyMethodDef memory_functions[] = {
    METHOD("memory", memory, METH_VARARGS),
    METHOD("copy", copy, METH_VARARGS),
    METHOD("overlap", overlap, METH_VARARGS),
    METHOD("reduce", reduce_function, METH_VARARGS),
    {0},
};
