/* Parses the `View` and `Sizes` of _native.pyi, which engines/_views.py builds. */
#include "bindings.h"

static size_t size_at(PyObject *tuple, Py_ssize_t index) {
    PyObject *item = PyTuple_GetItem(tuple, index);
    return item ? PyLong_AsSize_t(item) : 0;
}

/* Parses (address, bytes), or (address, bytes, skip, run) followed by a size and a stride for each
 * dimension. PyErr_NoMemory returns NULL, which is false. */
static bool parse_piece(PyObject *tuple, piece *piece) {
    piece->base = (char *)size_at(tuple, 0);
    piece->bytes = size_at(tuple, 1);
    Py_ssize_t length = PyTuple_Size(tuple);
    if (length > 2) {
        piece->skip = size_at(tuple, 2);
        piece->run = size_at(tuple, 3);
        int depth = (int)(length - 4) / 2;
        if (depth < 1 || depth > MAX_DEPTH) {
            PyErr_Format(PyExc_ValueError, "a strided tensor can have at most %d dimensions", MAX_DEPTH);
            return false;
        }
        piece->dimensions = malloc((size_t)depth * sizeof(dimension));
        if (!piece->dimensions) return PyErr_NoMemory();
        piece->depth = depth;
        for (int d = 0; d < depth; d++) {
            piece->dimensions[d] = (dimension){size_at(tuple, 4 + 2 * d), size_at(tuple, 5 + 2 * d)};
        }
    }
    return !PyErr_Occurred();
}

bool parse_view(PyObject *pieces, view *view) {
    if (pieces == Py_None) return true;
    if (PyTuple_CheckExact(pieces)) {
        view_wrap(view, NULL, 0);
        bool parsed = parse_piece(pieces, &view->only);
        view->bytes = view->only.bytes;
        return parsed;
    }
    Py_ssize_t count = PyList_Size(pieces);
    if (count < 0) return false;
    if (!view_make_room(view, (size_t)count)) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!parse_piece(PyList_GetItem(pieces, i), &view->pieces[i])) return false;
        view->pieces[i].start = view->bytes;
        view->bytes += view->pieces[i].bytes;
    }
    return true;
}

bool parse_sizes(PyObject *sizes, int count, size_t *into) {
    for (int i = 0; i < count && !PyErr_Occurred(); i++) {
        into[i] = size_at(sizes, i);
    }
    return !PyErr_Occurred();
}
