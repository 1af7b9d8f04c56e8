/* `_native.Ledger`: maps a ledger's file, for calls and notes to be recorded in. */
#include <string.h>
#include <sys/mman.h>

#include "bindings.h"
#include "guard.h"

static PyObject *ledger_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    int fd;
    unsigned capacity;
    unsigned bytes_after_ring = 0;
    if (!PyArg_ParseTuple(args, "iI|I", &fd, &capacity, &bytes_after_ring)) return NULL;
    size_t bytes = LEDGER_HEADER_BYTES + (size_t)capacity * sizeof(record) + bytes_after_ring;
    void *mapping = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapping == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError);
    madvise(mapping, bytes, MADV_DONTFORK); /* A forked child must not write its parent's records. */
    PyObject *object = guard_add(mapping, bytes) ? PyType_GenericAlloc(type, 0) : PyErr_NoMemory();
    LedgerObject *self = (LedgerObject *)object;
    if (!self) {
        guard_remove(mapping);
        munmap(mapping, bytes);
        return NULL;
    }
    ledger_init(&self->ledger, mapping, capacity);
    self->mapped_bytes = bytes;
    self->fork_depth = fork_depth;
    return (PyObject *)self;
}

/* A forked child never had the mapping, and may have something else at its address. */
static bool is_mapped(LedgerObject *self) { return self->fork_depth == fork_depth; }

static void ledger_dealloc(LedgerObject *self) {
    if (is_mapped(self)) {
        guard_remove(self->ledger.header);
        munmap(self->ledger.header, self->mapped_bytes);
    }
    free_instance(self);
}

static bool is_word(unsigned offset) {
    if (offset % 8 == 0 && offset < LEDGER_HEADER_BYTES) return true;
    PyErr_Format(PyExc_ValueError, "no word at %u", offset);
    return false;
}

static _Atomic uint64_t *word_at(LedgerObject *self, unsigned offset) {
    return (_Atomic uint64_t *)self->ledger.header + offset / 8;
}

/* The address of these bytes of the file, or NULL with an exception set. */
static char *bytes_at(LedgerObject *self, Py_ssize_t offset, Py_ssize_t size) {
    if (offset >= 0 && size >= 0 && (size_t)offset + (size_t)size <= self->mapped_bytes) {
        return (char *)self->ledger.header + offset;
    }
    PyErr_Format(PyExc_ValueError, "no %zd bytes at %zd", size, offset);
    return NULL;
}

/* Python has no atomic store, and without one the monitor could read half of a word. */
static PyObject *ledger_store(LedgerObject *self, PyObject *args) {
    unsigned offset;
    unsigned long long value;
    if (!PyArg_ParseTuple(args, "IK", &offset, &value) || !is_word(offset)) return NULL;
    if (is_mapped(self)) STORE(*word_at(self, offset), value);
    Py_RETURN_NONE;
}

static PyObject *ledger_load(LedgerObject *self, PyObject *args) {
    unsigned offset;
    if (!PyArg_ParseTuple(args, "I", &offset) || !is_word(offset)) return NULL;
    return PyLong_FromUnsignedLongLong(is_mapped(self) ? LOAD(*word_at(self, offset)) : 0);
}

static PyObject *ledger_read(LedgerObject *self, PyObject *args) {
    Py_ssize_t offset;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "nn", &offset, &size)) return NULL;
    char *source = bytes_at(self, offset, size);
    return source ? PyBytes_FromStringAndSize(source, is_mapped(self) ? size : 0) : NULL;
}

static PyObject *ledger_write(LedgerObject *self, PyObject *args) {
    Py_ssize_t offset;
    PyObject *data;
    if (!PyArg_ParseTuple(args, "nS", &offset, &data)) return NULL;
    char *target = bytes_at(self, offset, PyBytes_Size(data));
    if (!target) return NULL;
    if (is_mapped(self)) memcpy(target, PyBytes_AsString(data), (size_t)PyBytes_Size(data));
    Py_RETURN_NONE;
}

/* The check, the copy and the store are one step, in which no signal handler of Python's can run. */
static PyObject *ledger_write_notes(LedgerObject *self, PyObject *args) {
    Py_ssize_t offset;
    PyObject *data;
    unsigned long long expected;
    unsigned long long following;
    if (!PyArg_ParseTuple(args, "nSKK", &offset, &data, &expected, &following)) return NULL;
    char *target = bytes_at(self, offset, PyBytes_Size(data));
    if (!target) return NULL;
    if (!is_mapped(self) || LOAD(*word_at(self, LEDGER_NOTES_WORD)) != expected) Py_RETURN_FALSE;
    atomic_thread_fence(memory_order_release); /* No reader may see these bytes with an earlier word. */
    memcpy(target, PyBytes_AsString(data), (size_t)PyBytes_Size(data));
    STORE(*word_at(self, LEDGER_NOTES_WORD), following);
    Py_RETURN_TRUE;
}

static PyObject *touch(LedgerObject *self, PyObject *unused) {
    if (is_mapped(self)) ledger_touch(&self->ledger);
    Py_RETURN_NONE;
}

static PyMethodDef ledger_methods[] = {
    METHOD("store", ledger_store, METH_VARARGS),
    METHOD("touch", touch, METH_NOARGS),
    METHOD("load", ledger_load, METH_VARARGS),
    METHOD("read", ledger_read, METH_VARARGS),
    METHOD("write", ledger_write, METH_VARARGS),
    METHOD("write_notes", ledger_write_notes, METH_VARARGS),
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
