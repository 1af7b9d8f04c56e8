/* `_native.Entry`: the record of a call that Python moves, such as a group's creation or a call on NCCL.
 *
 * Its methods do nothing once the call has finished, and nothing in a forked child.
 */
#include "bindings.h"

typedef struct {
    PyObject_HEAD
    entry entry;
    record *held;   /* The record, while Python holds it. */
    unsigned holds; /* Python's holds, which the ledger counts as one. */
    /* NULL once the call has finished and is not held, so that an old handle keeps no ledger open. */
    LedgerObject *owner;
} EntryObject;

static ledger *ledger_of(EntryObject *self) { return &self->owner->ledger; }
/* Whether the entry still has a ledger, and that ledger is this process's own. */
static bool is_ours(EntryObject *self) { return self->owner && self->owner->fork_depth == fork_depth; }
static bool is_pending(EntryObject *self) { return is_ours(self) && !self->entry.finished; }

static PyObject *begin(PyTypeObject *type, LedgerObject *owner, const call *call, status status,
                       uint8_t flags) {
    EntryObject *self = (EntryObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->owner = (LedgerObject *)Py_NewRef((PyObject *)owner);
    self->entry.call = *call;
    self->entry.status = status;
    self->entry.flags = flags;
    if (is_ours(self)) entry_begin(ledger_of(self), &self->entry);
    return (PyObject *)self;
}

static PyObject *entry_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    LedgerObject *owner;
    call call = {.itemsize = 1, .peer = NO_PEER};
    status status = {0};
    uint8_t flags = 0;
    if (!PyArg_ParseTuple(args, "O!IKBIKH|BBBKiLKBHKK", ledger_type, &owner, &call.group, &call.seq,
                          &call.kind, &call.site, &call.timeout, &status.waiters, &call.dtype, &call.itemsize,
                          &call.reduce_op, &call.count, &call.peer, &call.tag, &call.signature, &flags,
                          &status.timed_waiters, &call.issued_at, &status.finished_at)) {
        return NULL;
    }
    return begin(type, owner, &call, status, flags);
}

PyObject *entry_open(PyObject *ledger, call *call, status status, uint8_t flags) {
    if (Py_TYPE(ledger) != ledger_type) return PyErr_Format(PyExc_TypeError, "an entry needs a ledger");
    PyObject *self = begin(entry_type, (LedgerObject *)ledger, call, status, flags);
    if (self) call->id = ((EntryObject *)self)->entry.call.id;
    return self;
}

void entry_add_stream(PyObject *object) {
    EntryObject *self = (EntryObject *)object;
    if (object && Py_TYPE(object) == entry_type && is_pending(self)) {
        entry_add_waiter(ledger_of(self), &self->entry, true, 1);
    }
}

static PyObject *hold(EntryObject *self, PyObject *unused) {
    if (is_pending(self) && !self->held) {
        entry_insist(ledger_of(self), &self->entry);
        self->held = entry_hold(ledger_of(self), &self->entry);
    }
    self->holds += self->held ? 1 : 0;
    return PyBool_FromLong(self->held != NULL);
}

static PyObject *insist(EntryObject *self, PyObject *unused) {
    if (is_pending(self)) entry_insist(ledger_of(self), &self->entry);
    Py_RETURN_NONE;
}

static void drop_hold(EntryObject *self) {
    if (is_ours(self)) ledger_release(ledger_of(self), self->held);
    self->held = NULL;
    if (self->entry.finished) Py_CLEAR(self->owner);
}

static PyObject *release(EntryObject *self, PyObject *unused) {
    if (self->holds) {
        self->holds--;
        if (self->holds == 0) drop_hold(self);
    }
    Py_RETURN_NONE;
}

static PyObject *blocked(EntryObject *self, PyObject *args) {
    unsigned long long began = 0;
    unsigned long long waited = 0;
    bool is_awaited = false;
    if (!PyArg_ParseTuple(args, "|K", &began)) return NULL;
    if (is_pending(self)) {
        waited = entry_blocked(ledger_of(self), &self->entry, began ? began : clock_now(), &is_awaited);
    }
    return Py_BuildValue("KN", waited, PyBool_FromLong(is_awaited));
}

static PyObject *set_blocked(EntryObject *self, PyObject *args) {
    unsigned long long at;
    unsigned long long waited;
    if (!PyArg_ParseTuple(args, "KK", &at, &waited)) return NULL;
    if (is_pending(self)) entry_set_blocked(ledger_of(self), &self->entry, at, waited);
    Py_RETURN_NONE;
}

static PyObject *moved(EntryObject *self, PyObject *unused) {
    if (is_pending(self)) entry_moved(ledger_of(self), &self->entry);
    Py_RETURN_NONE;
}

static PyObject *flag(EntryObject *self, PyObject *args) {
    uint8_t flags;
    if (!PyArg_ParseTuple(args, "B", &flags)) return NULL;
    if (is_pending(self)) entry_flag(ledger_of(self), &self->entry, flags);
    Py_RETURN_NONE;
}

static PyObject *match(EntryObject *self, PyObject *args) {
    int peer;
    unsigned long long bytes;
    if (!PyArg_ParseTuple(args, "iK", &peer, &bytes)) return NULL;
    if (is_pending(self)) entry_match(ledger_of(self), &self->entry, peer, bytes);
    Py_RETURN_NONE;
}

static PyObject *add_waiter(EntryObject *self, PyObject *args) {
    int timed, change;
    if (!PyArg_ParseTuple(args, "pi", &timed, &change)) return NULL;
    if (is_pending(self)) entry_add_waiter(ledger_of(self), &self->entry, timed, change);
    Py_RETURN_NONE;
}

static PyObject *finish(EntryObject *self, PyObject *done) {
    enum state state = done == Py_None ? STATE_EMPTY : done == Py_True ? STATE_DONE : STATE_FAILED;
    if (is_pending(self)) entry_finish(ledger_of(self), &self->entry, state);
    if (!self->held) Py_CLEAR(self->owner);
    Py_RETURN_NONE;
}

static PyObject *finish_with(EntryObject *self, PyObject *offered) {
    uint64_t value = PyLong_AsUnsignedLongLongMask(offered);
    if (PyErr_Occurred()) return NULL;
    self->entry.status.offered = value; /* With the GIL, which every writer of this entry has. */
    return finish(self, Py_True);
}

static PyObject *get_id(EntryObject *self, void *unused) {
    return PyLong_FromUnsignedLongLong(self->entry.call.id);
}

/* A call that is dropped unfinished has failed. Its record must not stay pending for good. */
static void entry_dealloc(EntryObject *self) {
    if (is_pending(self)) entry_finish(ledger_of(self), &self->entry, STATE_FAILED);
    drop_hold(self);
    Py_XDECREF(self->owner);
    free_instance(self);
}

static PyMethodDef methods[] = {
    METHOD("hold", hold, METH_NOARGS),
    METHOD("release", release, METH_NOARGS),
    METHOD("blocked", blocked, METH_VARARGS),
    METHOD("set_blocked", set_blocked, METH_VARARGS),
    METHOD("moved", moved, METH_NOARGS),
    METHOD("flag", flag, METH_VARARGS),
    METHOD("match", match, METH_VARARGS),
    METHOD("add_waiter", add_waiter, METH_VARARGS),
    METHOD("finish", finish, METH_O),
    METHOD("finish_with", finish_with, METH_O),
    METHOD("insist", insist, METH_NOARGS),
    {0},
};

static PyGetSetDef attributes[] = {
    {"id", (getter)get_id},
    {0},
};

PyType_Spec entry_spec = {
    .name = "hangless._native.Entry",
    .basicsize = sizeof(EntryObject),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots =
        (PyType_Slot[]){
            {Py_tp_new, entry_new},
            {Py_tp_dealloc, entry_dealloc},
            {Py_tp_methods, methods},
            {Py_tp_getset, attributes},
            {0},
        },
};
