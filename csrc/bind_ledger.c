#include <sys/mman.h>

#include "bindings.h"

static PyObject *ledger_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    int fd;
    unsigned capacity;
    if (!PyArg_ParseTuple(args, "iI", &fd, &capacity)) return NULL;
    size_t bytes = LEDGER_HEADER_BYTES + (size_t)capacity * sizeof(record);
    void *mapping = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapping == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError);
    madvise(mapping, bytes, MADV_DONTFORK);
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
    if (self->fork_depth == fork_depth) munmap(self->ledger.header, self->mapped_bytes);
    free_instance(self);
}

static PyObject *ledger_store(LedgerObject *self, PyObject *args) {
    unsigned offset;
    unsigned long long value;
    if (!PyArg_ParseTuple(args, "IK", &offset, &value)) return NULL;
    if (offset % 8 || offset >= LEDGER_HEADER_BYTES) return PyErr_Format(PyExc_ValueError, "no word at %u", offset);
    if (self->fork_depth == fork_depth) STORE(((_Atomic uint64_t *)self->ledger.header)[offset / 8], value);
    Py_RETURN_NONE;
}

static PyMethodDef ledger_methods[] = {METHOD("store", ledger_store, METH_VARARGS), {0}};

PyType_Spec ledger_spec = {
    "hangless._native.Ledger", sizeof(LedgerObject), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, ledger_new}, {Py_tp_dealloc, ledger_dealloc}, {Py_tp_methods, ledger_methods}, {0}}};

typedef struct {
    PyObject_HEAD
    entry entry;
    record *held;
    LedgerObject *owner;
} EntryObject;

static PyObject *entry_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    LedgerObject *owner;
    unsigned group, site;
    unsigned long long timeout;
    if (!PyArg_ParseTuple(args, "O!IIK", ledger_type, &owner, &group, &site, &timeout)) return NULL;
    EntryObject *self = (EntryObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->owner = (LedgerObject *)Py_NewRef((PyObject *)owner);
    self->entry.call = (call){.kind = KIND_CREATE, .group = group, .site = site, .timeout = timeout, .peer = NO_PEER};
    self->entry.standing.waiters = 1;
    entry_begin(&owner->ledger, &self->entry);
    entry_insist(&owner->ledger, &self->entry);
    self->held = entry_hold(&owner->ledger, &self->entry);
    return (PyObject *)self;
}

static void entry_dealloc(EntryObject *self) {
    if (self->owner->fork_depth == fork_depth) {
        if (!self->entry.finished) entry_finish(&self->owner->ledger, &self->entry, STATE_FAILED);
        ledger_release(&self->owner->ledger, self->held);
    }
    Py_DECREF(self->owner);
    free_instance(self);
}

static PyObject *entry_blocked_method(EntryObject *self, PyObject *since) {
    uint64_t now = PyLong_AsUnsignedLongLong(since);
    bool wanted;
    if (PyErr_Occurred()) return NULL;
    return PyLong_FromUnsignedLongLong(entry_blocked(&self->owner->ledger, &self->entry, now, &wanted));
}

static PyObject *entry_finish_method(EntryObject *self, PyObject *done) {
    if (!self->entry.finished) {
        entry_finish(&self->owner->ledger, &self->entry, done == Py_True ? STATE_DONE : STATE_FAILED);
    }
    Py_RETURN_NONE;
}

static PyMethodDef entry_methods[] = {
    METHOD("blocked", entry_blocked_method, METH_O), METHOD("finish", entry_finish_method, METH_O), {0}};

PyType_Spec entry_spec = {
    "hangless._native.Creation", sizeof(EntryObject), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, entry_new}, {Py_tp_dealloc, entry_dealloc}, {Py_tp_methods, entry_methods}, {0}}};
