/* `_native.Comm`: the shared-memory communicator of comm.h, as a Python type. */
#include <sched.h>

#include "bindings.h"

static PyObject *comm_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    CommObject *self = (CommObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    comm *comm = &self->comm;
    segment *segment = &comm->segment;
    LedgerObject *ledger;
    int fd;
    int sites_must_agree;
    int is_crowded;
    self->closed = true; /* Until it has opened, so that the destructor has nothing to undo. */
    self->fork_depth = fork_depth;
    if (PyArg_ParseTuple(args, "ii(innn)nO!Iiipp", &fd, &comm->rank, &segment->size, &segment->buffer_bytes,
                         &segment->ring_bytes, &segment->verdict_bytes, &comm->one_phase_bytes, ledger_type,
                         &ledger, &comm->group, &comm->alarm_fd, &comm->completion_fd, &sites_must_agree,
                         &is_crowded)) {
        comm->ledger = &ledger->ledger;
        comm->sites_must_agree = sites_must_agree;
        comm->is_crowded = is_crowded;
        errno = segment->size > MAX_RANKS ? EINVAL : comm_open(comm, fd);
        if (!errno) {
            self->ledger = Py_NewRef((PyObject *)ledger);
            self->closed = false;
            return (PyObject *)self;
        }
        PyErr_SetFromErrno(PyExc_OSError);
    }
    Py_DECREF(self);
    return NULL;
}

/* Drops the oldest calls, and so their tensors, up to the first that is still pending. */
static void reap(CommObject *self) {
    while (self->oldest && LOAD(self->oldest->op.state) != STATE_PENDING) {
        op_release(self->oldest);
    }
}

OpObject *op_new(CommObject *self) {
    reap(self);
    OpObject *op = (OpObject *)PyType_GenericAlloc(op_type, 0);
    if (op) op->owner = (CommObject *)Py_NewRef((PyObject *)self);
    return op;
}

/* Checks that the call fits the group, and plans it. Returns 0 or an errno. */
static int plan(comm *comm, op *op, const size_t *send_sizes, const size_t *receive_sizes) {
    call *call = &op->entry.call;
    bool needs_peer = call->kind == KIND_SEND || call->kind == KIND_BROADCAST || call->kind == KIND_REDUCE ||
                      call->kind == KIND_GATHER || call->kind == KIND_SCATTER;
    if (call->kind >= KIND_COUNT || !call->itemsize || call->peer >= comm->segment.size ||
        call->peer < (needs_peer ? 0 : NO_PEER)) {
        return EINVAL;
    }
    op->source = &op->input;
    op->target = &op->output;
    bool counts_output = call->kind == KIND_SCATTER || call->kind == KIND_REDUCE_SCATTER || !op->input.pieces;
    call->count = (counts_output ? op->output.bytes : op->input.bytes) / call->itemsize;
    return is_point_to_point(call) ? 0 : collective_plan(comm, op, send_sizes, receive_sizes);
}

bool op_start(OpObject *op, const size_t *send_sizes, const size_t *receive_sizes, bool blocking,
              PyObject *kept) {
    CommObject *owner = op->owner;
    int error = plan(&owner->comm, &op->op, send_sizes, receive_sizes);
    if (error == ENOMEM) return PyErr_NoMemory();
    if (error) {
        return PyErr_Format(PyExc_ValueError, "the sizes, type or peer of this call do not fit together");
    }
    /* A lone send makes its offer at once, which then travels while Python runs. Beside other calls it is
     * left to the next pass, which may have much to copy. */
    bool offers_now = !blocking && op->op.entry.call.kind == KIND_SEND && !LOAD(owner->comm.pending);
    op->op.entry.status.waiters = blocking ? 1 : 0;
    if (!is_open(owner) || !comm_submit(&owner->comm, &op->op, blocking || offers_now)) {
        STORE(op->op.state, STATE_FAILED);
        return true;
    }
    op_keep(op, kept);
    if (offers_now) {
        Py_BEGIN_ALLOW_THREADS
        comm_drive(&owner->comm, &op->op, 0); /* That time has come, so this makes one pass at most. */
        Py_END_ALLOW_THREADS
    }
    return !blocking || op_wait(op, NEVER, true, true);
}

/* The positions of the arguments of `issue`. */
enum argument { OPTIONS, SPEC, INPUT, OUTPUT, KEPT, SEND_SIZES, RECEIVE_SIZES, MAX_ARGUMENTS };
/* `CallOptions` and `CallSpec` are read by position. These two must match their order in _native.pyi. */
enum options { BLOCKING, SITE, SITE_HASH, TIMEOUT, OPTIONS_LENGTH };
enum spec { KIND, DTYPE, ITEMSIZE, REDUCE_OP, WEIGHT, PEER, TAG, SIGNATURE, SPEC_LENGTH };

/* Fills in a call from the arguments of `issue`. Returns false with an exception set. */
static bool parse_call(PyObject *const *args, op *op) {
    PyObject *options = args[OPTIONS];
    PyObject *spec = args[SPEC];
    call *call = &op->entry.call;
    call->site = (uint32_t)PyLong_AsLong(PyTuple_GetItem(options, SITE));
    op->fingerprint.site = (uint32_t)PyLong_AsLong(PyTuple_GetItem(options, SITE_HASH));
    call->timeout = PyLong_AsUnsignedLongLongMask(PyTuple_GetItem(options, TIMEOUT));
    call->kind = (uint8_t)PyLong_AsLong(PyTuple_GetItem(spec, KIND));
    call->dtype = (uint8_t)PyLong_AsLong(PyTuple_GetItem(spec, DTYPE));
    call->itemsize = (uint8_t)PyLong_AsLong(PyTuple_GetItem(spec, ITEMSIZE));
    call->reduce_op = (uint8_t)PyLong_AsLong(PyTuple_GetItem(spec, REDUCE_OP));
    op->weight = PyFloat_AsDouble(PyTuple_GetItem(spec, WEIGHT));
    call->peer = (int32_t)PyLong_AsLong(PyTuple_GetItem(spec, PEER));
    call->tag = PyLong_AsLongLong(PyTuple_GetItem(spec, TAG));
    call->signature = PyLong_AsUnsignedLongLongMask(PyTuple_GetItem(spec, SIGNATURE));
    return !PyErr_Occurred() && parse_view(args[INPUT], &op->input) && parse_view(args[OUTPUT], &op->output);
}

static PyObject *issue(CommObject *self, PyObject *const *given, Py_ssize_t count) {
    if (count <= KEPT || count > MAX_ARGUMENTS || PyTuple_Size(given[OPTIONS]) != OPTIONS_LENGTH ||
        PyTuple_Size(given[SPEC]) != SPEC_LENGTH) {
        return PyErr_Format(PyExc_TypeError, "these are not the arguments of issue");
    }
    PyObject *args[MAX_ARGUMENTS];
    for (Py_ssize_t i = 0; i < MAX_ARGUMENTS; i++) {
        args[i] = i < count ? given[i] : Py_None;
    }
    size_t room[2][MAX_RANKS];
    size_t *send_sizes = args[SEND_SIZES] == Py_None ? NULL : room[0];
    size_t *receive_sizes = args[RECEIVE_SIZES] == Py_None ? NULL : room[1];
    int size = self->comm.segment.size;
    if (send_sizes && !parse_sizes(args[SEND_SIZES], size, send_sizes)) return NULL;
    if (receive_sizes && !parse_sizes(args[RECEIVE_SIZES], size, receive_sizes)) return NULL;
    OpObject *op = op_new(self);
    if (!op) return NULL;
    bool blocking = PyTuple_GetItem(args[OPTIONS], BLOCKING) == Py_True;
    bool ok = parse_call(args, &op->op) && op_start(op, send_sizes, receive_sizes, blocking, args[KEPT]);
    if (!ok) Py_CLEAR(op);
    return (PyObject *)op;
}

void stop_without_gil(CommObject *self) {
    if (!is_open(self)) return;
    self->threads_in_stop++; /* With the GIL, so that a `close` which comes later sees it. */
    /* The stop may have to wait for another thread's pass, which can be a long copy. */
    Py_BEGIN_ALLOW_THREADS
    comm_stop(&self->comm);
    self->threads_in_stop--;
    Py_END_ALLOW_THREADS
}

static PyObject *stop(CommObject *self, PyObject *unused) {
    stop_without_gil(self);
    Py_RETURN_NONE;
}

/* Closes the communicator. The memory is unmapped only once no thread can be using it. */
static void shut(CommObject *self) {
    if (!is_open(self)) return;
    self->closed = true; /* Before the GIL is released, so that no other thread starts to use it. */
    Py_BEGIN_ALLOW_THREADS
    comm_quiesce(&self->comm);
    while (self->threads_in_stop) {
        sched_yield();
    }
    Py_END_ALLOW_THREADS
    comm_depart(&self->comm, self->comm.rank);
    comm_unmap(&self->comm);
    Py_CLEAR(self->ledger);
    reap(self);
}

static PyObject *close_method(CommObject *self, PyObject *unused) {
    shut(self);
    Py_RETURN_NONE;
}

static PyObject *pending(CommObject *self, PyObject *unused) {
    PyObject *list = PyList_New(0);
    if (!list || inherited(self)) return list;
    for (OpObject *op = self->oldest; op; op = op->newer) {
        if (PyList_Append(list, (PyObject *)op) < 0) {
            Py_DECREF(list);
            return NULL;
        }
    }
    /* A second loop, over the copy: dropping a tensor can run any code, which may change the owner's list. */
    for (Py_ssize_t i = PyList_Size(list) - 1; i >= 0; i--) {
        OpObject *op = (OpObject *)PyList_GetItem(list, i);
        if (LOAD(op->op.state) == STATE_PENDING) continue;
        op_release(op);
        PySequence_DelItem(list, i);
    }
    return list;
}

static PyObject *depart(CommObject *self, PyObject *argument) {
    long rank = PyLong_AsLong(argument);
    if (rank < 0 || rank >= self->comm.segment.size) {
        return PyErr_Format(PyExc_ValueError, "no rank %R", argument);
    }
    if (is_open(self)) comm_depart(&self->comm, (int)rank);
    Py_RETURN_NONE;
}

static PyObject *latch(CommObject *self, PyObject *verdict) {
    char *data;
    Py_ssize_t bytes;
    if (PyBytes_AsStringAndSize(verdict, &data, &bytes) < 0) return NULL;
    if ((size_t)bytes > self->comm.segment.verdict_bytes - sizeof(verdict_area)) {
        return PyErr_Format(PyExc_ValueError, "a verdict of %zd bytes is too long", bytes);
    }
    if (is_open(self)) comm_latch(&self->comm, data, (size_t)bytes);
    Py_RETURN_NONE;
}

static PyObject *get_verdict(CommObject *self, void *unused) {
    const verdict_area *area = is_open(self) ? comm_verdict(&self->comm) : NULL;
    return area ? PyBytes_FromStringAndSize(area->data, (Py_ssize_t)area->bytes) : Py_NewRef(Py_None);
}
static PyObject *get_departed(CommObject *self, void *unused) {
    return PyLong_FromUnsignedLongLong(is_open(self) ? LOAD(segment_control(&self->comm.segment)->departed)
                                                     : 0);
}
static PyObject *get_alarmed(CommObject *self, void *unused) {
    return PyBool_FromLong(LOAD(self->comm.alarmed));
}
static PyObject *get_stopped(CommObject *self, void *unused) {
    return PyBool_FromLong(LOAD(self->comm.stopped));
}
static PyObject *get_out_of_memory(CommObject *self, void *unused) {
    return PyBool_FromLong(LOAD(self->comm.out_of_memory));
}
static PyObject *get_issued(CommObject *self, void *unused) {
    return PyLong_FromUnsignedLongLong(self->comm.issued);
}
static PyObject *get_completed(CommObject *self, void *unused) {
    return PyLong_FromUnsignedLongLong(LOAD(self->comm.completed));
}

static void comm_dealloc(CommObject *self) {
    shut(self);
    Py_XDECREF(self->ledger);
    free_instance(self);
}

static PyMethodDef methods[] = {
    METHOD("issue", issue, METH_FASTCALL),
    METHOD("stop", stop, METH_NOARGS),
    METHOD("close", close_method, METH_NOARGS),
    METHOD("pending", pending, METH_NOARGS),
    METHOD("depart", depart, METH_O),
    METHOD("latch", latch, METH_O),
    {0},
};

static PyGetSetDef attributes[] = {
    {"verdict", (getter)get_verdict},
    {"departed", (getter)get_departed},
    {"alarmed", (getter)get_alarmed},
    {"issued", (getter)get_issued},
    {"completed", (getter)get_completed},
    {"stopped", (getter)get_stopped},
    {"out_of_memory", (getter)get_out_of_memory},
    {0},
};

PyType_Spec comm_spec = {
    .name = "hangless._native.Comm",
    .basicsize = sizeof(CommObject),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots =
        (PyType_Slot[]){
            {Py_tp_new, comm_new},
            {Py_tp_dealloc, comm_dealloc},
            {Py_tp_methods, methods},
            {Py_tp_getset, attributes},
            {0},
        },
};
