/* `_native.Op`: one call of the shared-memory communicator, and the wait for it. */
#include "bindings.h"

/* A wait takes the GIL back this often to run Python's signal handlers. A signal that interrupts a sleep is
 * handled at once, so this bounds the delay of one that comes at any other moment. */
#define SIGNAL_CHECK_INTERVAL (50 * MILLISECOND)

static bool is_pending(OpObject *self) {
    return LOAD(self->op.state) == STATE_PENDING && !inherited(self->owner);
}

void op_keep(OpObject *self, PyObject *kept) {
    CommObject *owner = self->owner;
    self->kept = Py_NewRef(kept);
    self->older = owner->newest;
    OpObject **link = owner->newest ? &owner->newest->newer : &owner->oldest;
    *link = self;
    owner->newest = self;
    Py_INCREF((PyObject *)self);
}

void op_release(OpObject *self) {
    if (!self->kept) return;
    OpObject **link_from_older = self->older ? &self->older->newer : &self->owner->oldest;
    *link_from_older = self->newer;
    OpObject **link_from_newer = self->newer ? &self->newer->older : &self->owner->newest;
    *link_from_newer = self->older;
    /* A sparse call keeps its result until `received` takes it. */
    if (self->op.entry.call.kind != KIND_SPARSE_ALL_REDUCE) op_free(&self->op);
    Py_CLEAR(self->kept); /* After the unlinking: freeing a tensor can run any code, and switch threads. */
    Py_DECREF(self);
}

bool op_wait(OpObject *self, uint64_t until, bool is_driver, bool counted) {
    comm *comm = &self->owner->comm;
    op *op = &self->op;
    bool timed = until != NEVER;
    bool ok = true;
    if (counted && !is_driver && is_pending(self)) {
        entry_add_waiter(comm->ledger, &op->entry, timed, 1);
    } else if (counted && !is_driver && is_open(self->owner)) {
        comm_note_late_wait(comm, op);
    }
    while (is_driver || (is_pending(self) && comm_add_driver(comm, op))) {
        is_driver = false;
        Py_BEGIN_ALLOW_THREADS
        comm_drive(comm, op, smaller(until, clock_now() + SIGNAL_CHECK_INTERVAL));
        Py_END_ALLOW_THREADS
        if (!is_pending(self)) break;
        ok = PyErr_CheckSignals() == 0;
        if (!ok || clock_now() >= until) break;
    }
    /* The caller is about to forget the call, so nothing may go on writing its tensors. */
    if (!ok) stop_without_gil(self->owner);
    if (counted && is_pending(self)) entry_add_waiter(comm->ledger, &op->entry, timed, -1);
    if (!is_pending(self)) op_release(self);
    return ok;
}

/* A call that was pending at a fork has failed as far as the child is concerned. */
static PyObject *state_of(OpObject *self) {
    return PyLong_FromLong(inherited(self->owner) && LOAD(self->op.state) == STATE_PENDING
                               ? STATE_FAILED
                               : LOAD(self->op.state));
}

static PyObject *wait_method(OpObject *self, PyObject *args) {
    long long duration = -1;
    int counted = true;
    if (!PyArg_ParseTuple(args, "|Lp", &duration, &counted)) return NULL;
    if (!op_wait(self, duration < 0 ? NEVER : clock_now() + (uint64_t)duration, false, counted)) return NULL;
    return state_of(self);
}

static PyObject *poll_method(OpObject *self, PyObject *unused) {
    if (is_pending(self) && !(LOAD(self->op.entry.flags) & FLAG_POLLED)) {
        comm_watch(&self->owner->comm, &self->op, FLAG_POLLED);
    }
    return state_of(self);
}

static PyObject *notify_method(OpObject *self, PyObject *unused) {
    return PyBool_FromLong(is_pending(self) && comm_watch(&self->owner->comm, &self->op, FLAG_HAS_FUTURE));
}

/* The sizes of the blocks that the offsets bound. Where there are no blocks, each rank gets `same`. */
static PyObject *sizes_of(const size_t *offsets, int count, size_t same) {
    PyObject *sizes = PyTuple_New(count);
    for (int i = 0; sizes && i < count; i++) {
        PyObject *size = PyLong_FromSize_t(offsets[0] == 0 ? offsets[i + 1] - offsets[i] : same);
        if (!size || PyTuple_SetItem(sizes, i, size) < 0) Py_CLEAR(sizes);
    }
    return sizes;
}

static PyObject *sizes_method(OpObject *self, PyObject *unused) {
    op *op = &self->op;
    int count = op->send_offsets ? self->owner->comm.segment.size : 0;
    return Py_BuildValue("NN", sizes_of(op->send_offsets, count, op->input.bytes),
                         sizes_of(op->receive_offsets, count, 0));
}

static PyObject *received_method(OpObject *self, PyObject *unused) {
    view *spare = &self->op.spare;
    if (LOAD(self->op.state) != STATE_DONE || !spare->count) {
        return PyErr_Format(PyExc_ValueError, "nothing was received");
    }
    PyObject *bytes = PyByteArray_FromStringAndSize(spare->only.base, (Py_ssize_t)spare->bytes);
    if (bytes) op_free(&self->op);
    return bytes;
}

static PyObject *get_state(OpObject *self, void *unused) { return state_of(self); }
static PyObject *get_id(OpObject *self, void *unused) {
    return PyLong_FromUnsignedLongLong(self->op.entry.call.id);
}
static PyObject *get_seq(OpObject *self, void *unused) {
    return PyLong_FromUnsignedLongLong(self->op.entry.call.seq);
}
static PyObject *get_kind(OpObject *self, void *unused) { return PyLong_FromLong(self->op.entry.call.kind); }
static PyObject *get_kept(OpObject *self, void *unused) {
    return Py_NewRef(self->kept ? self->kept : Py_None);
}
/* `op.peer` belongs to whichever thread moves the call, so it is read only once the call is done. */
static PyObject *get_peer(OpObject *self, void *unused) {
    return PyLong_FromLong(LOAD(self->op.state) == STATE_DONE ? self->op.peer : self->op.entry.call.peer);
}
static PyObject *get_mismatch(OpObject *self, void *unused) {
    return PyBool_FromLong(LOAD(self->op.entry.flags) & FLAG_MISMATCH);
}

static void op_dealloc(OpObject *self) {
    op_free(&self->op);
    Py_XDECREF((PyObject *)self->owner);
    free_instance(self);
}

static PyMethodDef methods[] = {
    METHOD("wait", wait_method, METH_VARARGS),        METHOD("poll", poll_method, METH_NOARGS),
    METHOD("notify", notify_method, METH_NOARGS),     METHOD("sizes", sizes_method, METH_NOARGS),
    METHOD("received", received_method, METH_NOARGS), {0},
};

static PyGetSetDef attributes[] = {
    {"state", (getter)get_state},       {"id", (getter)get_id},
    {"seq", (getter)get_seq},           {"kind", (getter)get_kind},
    {"peer", (getter)get_peer},         {"kept", (getter)get_kept},
    {"mismatch", (getter)get_mismatch}, {0},
};

PyType_Spec op_spec = {
    .name = "hangless._native.Op",
    .basicsize = sizeof(OpObject),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots =
        (PyType_Slot[]){
            {Py_tp_dealloc, op_dealloc},
            {Py_tp_methods, methods},
            {Py_tp_getset, attributes},
            {0},
        },
};
