/* `_native.Ledger`: maps the header and the ring of a ledger's file, for calls to be recorded in. */
#include <sys/mman.h>

#include "bindings.h"

static PyObject *ledger_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    int fd;
    unsigned capacity;
    if (!PyArg_ParseTuple(args, "iI", &fd, &capacity)) return NULL;
    size_t bytes = LEDGER_HEADER_BYTES + (size_t)capacity * sizeof(record);
    void *mapping = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapping == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError);
    madvise(mapping, bytes, MADV_DONTFORK); /* A forked child must not write its parent's records. */
    LedgerObject *self = (LedgerObject *)PyType_GenericAlloc(type, 0);
    if (!self) {
        munmap(mapping, bytes);
        return NULL;
    }
    ledger_init(&self->ledger, mapping, capacity);
    self->mapped_bytes = bytes;
    self->fork_depth = fork_depth;
    return (PyObject *)self;
}

static void ledger_dealloc(LedgerObject *self) {
    /* A forked child never had the mapping, and may have something else at its address. */
    if (self->fork_depth == fork_depth) munmap(self->ledger.header, self->mapped_bytes);
    free_instance(self);
}

/* Python has no atomic store, and without one the monitor could read half of a word. */
static PyObject *ledger_store(LedgerObject *self, PyObject *args) {
    unsigned offset;
    unsigned long long value;
    if (!PyArg_ParseTuple(args, "IK", &offset, &value)) return NULL;
    if (offset % 8 || offset >= LEDGER_HEADER_BYTES) {
        return PyErr_Format(PyExc_ValueError, "no word at %u", offset);
    }
    if (self->fork_depth == fork_depth) STORE(((_Atomic uint64_t *)self->ledger.header)[offset / 8], value);
    Py_RETURN_NONE;
}

static PyMethodDef ledger_methods[] = {
    METHOD("store", ledger_store, METH_VARARGS),
    {0},
};

PyType_Spec ledger_spec = {
    .name = "hangless._native.Ledger",
    .basicsize = sizeof(LedgerObject),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots =
        (PyType_Slot[]){
            {Py_tp_new, ledger_new},
            {Py_tp_dealloc, ledger_dealloc},
            {Py_tp_methods, ledger_methods},
            {0},
        },
};
