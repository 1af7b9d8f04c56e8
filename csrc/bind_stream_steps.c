/* `_native.StreamSteps`: the steps that every CUDA call goes through, and the state that they change.
 *
 * They are native only for speed. engines/nccl/ decides when each is taken, and deals with errors.
 * src/hangless/_native.pyi describes the methods and fields.
 *
 * A call into Python, such as to record an event, can raise at any point and let other threads run. So no
 * borrowed reference is kept across one, other than to the arguments.
 */
#include "stream_call.h"

#include <structmember.h>

#define DIGEST_MASK 0x7fffffffffffffffll /* A digest is stored in the record's tag, which is signed. */
#define MAX_SPARE_EVENTS 1024

#define OBJECTS(X)                                                                                       \
    X(lock) X(communicator) X(_ledger) X(_inside) X(_pending) X(_last_on_stream) X(_last_launches)       \
    X(_streams) X(_spare_events) X(threads) X(_device) X(_new_event) X(_stream_address) X(_stream_object) \
    X(_is_capturing)

typedef struct {
    PyObject_HEAD
    OBJECTS(OBJECT_FIELD)
    unsigned _group;
    unsigned long long issued;
    unsigned long long _issued_messages;
    long long _digest;
    Py_ssize_t _poll_at_count;
    unsigned long last_thread; /* It is in `threads`. */
    bool stopped;
} StepsObject;

#define NAMES(X) \
    X(acquire) X(release) X(record) X(wait) X(group) X(get_future_result) X(poll_events) X(_flag_ahead)
static struct { NAMES(OBJECT_FIELD) } names;

bool stream_steps_init(void) {
    NAMES(INTERN_NAME)
    return true;
}

/* Calls a method with no argument or one, and drops its result. False if it raised. */
static bool run(void *object, PyObject *method, PyObject *argument) {
    PyObject *result = PyObject_CallMethodObjArgs(object, method, argument, NULL);
    Py_XDECREF(result);
    return result != NULL;
}

static PyObject *none_if(bool has_succeeded) { return has_succeeded ? Py_NewRef(Py_None) : NULL; }

/* A launch is a tuple of one call or more. */
static bool is_launch(PyObject *calls) {
    Py_ssize_t count = calls && PyTuple_CheckExact(calls) ? PyTuple_Size(calls) : 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!PyObject_TypeCheck(PyTuple_GetItem(calls, i), stream_call_type)) return false;
    }
    return count > 0;
}

static StreamCallObject *call_at(PyObject *calls, Py_ssize_t index) {
    return (StreamCallObject *)PyTuple_GetItem(calls, index);
}

static StreamCallObject *last_of(PyObject *calls) { return call_at(calls, PyTuple_Size(calls) - 1); }

/* Checks what all methods rely on: that the fields are set, and that the first argument is a launch. */
static bool check(StepsObject *self, PyObject *const *args, Py_ssize_t count, Py_ssize_t expected) {
#define IS_SET(name) self->name &&
    if (OBJECTS(IS_SET) count == expected && is_launch(args[0])) return true;
    PyErr_SetString(PyExc_TypeError, "a field of StreamSteps is not set, or its arguments are wrong");
    return false;
}

/* Whether the call was on the device whose streams and events are at hand. Python's small ints are shared. */
static bool is_on_last_device(StepsObject *self, StreamCallObject *call) {
    return call->device == self->_device;
}

/* The current stream and its address, as new references. */
typedef struct {
    PyObject *address;
    PyObject *object;
} stream;

static void drop_stream(stream *stream) {
    Py_XDECREF(stream->address);
    Py_XDECREF(stream->object);
}

/* The object is kept, since making it takes microseconds. The stream needs `drop_stream` in any case. */
static bool find_stream(StepsObject *self, stream *stream) {
    stream->address = PyObject_CallFunctionObjArgs(self->_stream_address, self->_device, NULL);
    if (!stream->address) return false;
    stream->object = Py_XNewRef(PyDict_GetItem(self->_streams, stream->address));
    if (stream->object) return true;
    stream->object = PyObject_CallFunctionObjArgs(self->_stream_object, self->_device, NULL);
    return stream->object && PyDict_SetItem(self->_streams, stream->address, stream->object) == 0;
}

/* Records an event on the stream and returns it. It reuses that of a finished call if there is one. */
static PyObject *record_event(StepsObject *self, PyObject *stream) {
    Py_ssize_t spare = PyList_Size(self->_spare_events);
    PyObject *event = spare > 0 ? Py_NewRef(PyList_GetItem(self->_spare_events, spare - 1))
                                : PyObject_CallNoArgs(self->_new_event);
    if (spare > 0 && PyList_SetSlice(self->_spare_events, spare - 1, spare, NULL) < 0) Py_CLEAR(event);
    if (event && !run(event, names.record, stream)) Py_CLEAR(event);
    return event;
}

/* The digest that follows from one more collective. It is Python's hash of the pair, or -1 on an error. */
static long long next_digest(long long digest, PyObject *info) {
    PyObject *agreed = digest < 0 ? NULL : PyTuple_GetItem(info, INFO_AGREED);
    PyObject *number = agreed ? PyLong_FromLongLong(digest) : NULL;
    PyObject *pair = number ? PyTuple_Pack(2, number, agreed) : NULL;
    Py_hash_t hash = pair ? PyObject_Hash(pair) : -1;
    Py_XDECREF(number);
    Py_XDECREF(pair);
    return hash == -1 ? -1 : hash & DIGEST_MASK;
}

/* Numbers and records a call, and makes it pending. The caller holds the lock. */
static bool enter(StepsObject *self, StreamCallObject *call, stream *stream, PyObject *start, bool ordered) {
    long long digest = self->_digest;
    if (call->is_message) {
        call->call.seq = self->_issued_messages + 1;
        call->call.tag = call->owns_events; /* Whether it can end by itself. */
    } else {
        Py_ssize_t earlier = is_set(call->earlier) ? PyTuple_Size(call->earlier) : 0;
        for (Py_ssize_t i = 0; i < earlier; i++) {
            digest = next_digest(digest, PyTuple_GetItem(call->earlier, i));
        }
        digest = next_digest(digest, call->info);
        if (digest < 0 || earlier < 0) return false;
        call->call.seq = self->issued + (uint64_t)earlier + 1;
        call->call.tag = digest;
    }
    call->call.group = self->_group;
    status status = {.timed_waiters = ordered}; /* A stream that waits for a call counts as one of those. */
    PyObject *entry = entry_open(self->_ledger, &call->call, status, FLAG_ON_STREAM);
    if (!entry) return false;
    set_field(&call->entry, entry);
    Py_DECREF(entry);
    set_field(&call->device, self->_device);
    set_field(&call->stream, stream->object);
    set_field(&call->start, start);
    set_field(&call->blocker, PyDict_GetItem(self->_last_on_stream, stream->address));
    call->is_ordered = ordered;
    call->is_internal = !ordered;
    call->digest_before = self->_digest;
    if (PyDict_SetItem(self->_pending, (PyObject *)call, Py_None) < 0) return false;
    *(call->is_message ? &self->_issued_messages : &self->issued) = call->call.seq;
    self->_digest = digest;
    call->state = STATE_PENDING;
    return true;
}

/* Notes that the launch follows the last one on that stream of the backend's. */
static bool queue_behind(StepsObject *self, PyObject *calls, PyObject *backend_stream) {
    PyObject *ahead = PyDict_GetItem(self->_last_launches, backend_stream);
    if (!is_launch(ahead) || last_of(ahead)->state != STATE_PENDING) return true;
    bool follows_message = last_of(ahead)->is_message;
    for (Py_ssize_t i = 0; i < PyTuple_Size(calls); i++) {
        set_field(&call_at(calls, i)->ahead, ahead);
    }
    return !follows_message || run(self, names._flag_ahead, calls);
}

/* Adds this thread to `threads`. */
static bool note_thread(StepsObject *self) {
    unsigned long ident = PyThread_get_thread_ident();
    if (ident == self->last_thread) return true;
    PyObject *thread = PyLong_FromUnsignedLong(ident);
    bool is_noted = thread && PySet_Add(self->threads, thread) == 0;
    Py_XDECREF(thread);
    if (is_noted) self->last_thread = ident;
    return is_noted;
}

/* Gives the calls a start event and records. They stay `FAILED` if the group has been stopped. */
static bool begin(StepsObject *self, PyObject *calls, stream *stream, bool ordered,
                  PyObject *backend_stream) {
    if (is_set(backend_stream) && !queue_behind(self, calls, backend_stream)) return false;
    if (!note_thread(self) || !find_stream(self, stream)) return false;
    PyObject *start = record_event(self, stream->object);
    PyObject *lock = Py_NewRef(self->lock);
    bool has_succeeded = start && run(lock, names.acquire, NULL);
    if (has_succeeded) {
        Py_ssize_t count = PyTuple_Size(calls);
        for (Py_ssize_t i = 0; i < count && has_succeeded && !self->stopped; i++) {
            call_at(calls, i)->owns_events = count == 1;
            has_succeeded = enter(self, call_at(calls, i), stream, start, ordered);
        }
        /* An error must not be set while the lock's method runs. */
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        has_succeeded = run(lock, names.release, NULL) && has_succeeded;
        if (type) PyErr_Restore(type, value, traceback);
    }
    Py_DECREF(lock);
    Py_XDECREF(start);
    return has_succeeded;
}

/* Gives calls that were just launched the means to see their end. Returns the handle, or None. */
static PyObject *follow(StepsObject *self, PyObject *calls, stream *stream, PyObject *backend_stream,
                        PyObject *work) {
    /* Without a handle, the backend has used the current stream. */
    bool is_on_stream = !last_of(calls)->is_internal || work == Py_None;
    /* This wait blocks the stream, and not the thread. */
    if (is_on_stream && work != Py_None && !run(work, names.wait, NULL)) return NULL;
    PyObject *end = is_on_stream ? record_event(self, stream->object) : NULL;
    if (is_on_stream && !end) return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_Size(calls); i++) {
        StreamCallObject *call = call_at(calls, i);
        if (call->state == STATE_PENDING) set_field(end ? &call->end : &call->work, end ? end : work);
    }
    Py_XDECREF(end);
    int status = 0;
    if (is_on_stream) {
        status = PyDict_SetItem(self->_last_on_stream, stream->address, (PyObject *)last_of(calls));
    } else if (is_set(backend_stream)) {
        /* Only now, since launches that overlap on two threads reach the stream in any order. */
        status = PyDict_SetItem(self->_last_launches, backend_stream, calls);
    }
    bool is_poll_due = PyDict_Size(self->_pending) > self->_poll_at_count;
    if (status < 0 || (is_poll_due && !run(self, names.poll_events, NULL))) return NULL;
    return Py_NewRef(is_on_stream ? Py_None : work);
}

/* Calls the stock group's method, with the protocol of `Communicator.inside`. */
static PyObject *call_nccl(StepsObject *self, PyObject *calls, PyObject *name, PyObject *arguments) {
    PyObject *key = PyTuple_GetItem(calls, 0);
    PyObject *inside = Py_NewRef(self->_inside);
    PyObject *thread = PyLong_FromUnsignedLong(PyThread_get_thread_ident());
    bool has_entered = thread && PyDict_SetItem(inside, key, thread) == 0;
    PyObject *group = has_entered ? PyObject_GetAttr(self->communicator, names.group) : NULL;
    PyObject *method = group ? PyObject_GetAttr(group, name) : NULL;
    PyObject *work = method ? PyObject_CallObject(method, arguments) : NULL;
    Py_XDECREF(method);
    Py_XDECREF(group);
    Py_XDECREF(thread);
    /* The entry goes last. While it is there the communicator keeps the backend, so dropping `group` above
     * could not run the backend's destructor on this thread. */
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (has_entered && PyDict_DelItem(inside, key) < 0) Py_CLEAR(work);
    if (type) PyErr_Restore(type, value, traceback);
    Py_DECREF(inside);
    return work;
}

static PyObject *launch_again(StepsObject *self, PyObject *const *args, Py_ssize_t count) {
    enum { CALLS, BACKEND_STREAM, NAME, CALL_ARGUMENTS, ARGUMENTS };
    if (!check(self, args, count, ARGUMENTS)) return NULL;
    stream stream = {0};
    PyObject *result = NULL;
    if (begin(self, args[CALLS], &stream, args[BACKEND_STREAM] == Py_None, args[BACKEND_STREAM])) {
        if (last_of(args[CALLS])->state != STATE_PENDING) {
            result = Py_NewRef(Py_None);
        } else {
            PyObject *work = call_nccl(self, args[CALLS], args[NAME], args[CALL_ARGUMENTS]);
            result = work ? follow(self, args[CALLS], &stream, args[BACKEND_STREAM], work) : NULL;
            Py_XDECREF(work);
        }
    }
    drop_stream(&stream);
    return result;
}

static PyObject *begin_method(StepsObject *self, PyObject *const *args, Py_ssize_t count) {
    enum { CALLS, ORDERED, BACKEND_STREAM, ARGUMENTS };
    if (!check(self, args, count, ARGUMENTS)) return NULL;
    stream stream = {0};
    bool has_succeeded = begin(self, args[CALLS], &stream, args[ORDERED] == Py_True, args[BACKEND_STREAM]);
    drop_stream(&stream);
    return has_succeeded ? PyBool_FromLong(last_of(args[CALLS])->state == STATE_PENDING) : NULL;
}

static PyObject *follow_method(StepsObject *self, PyObject *const *args, Py_ssize_t count) {
    enum { CALLS, BACKEND_STREAM, WORK, ARGUMENTS };
    if (!check(self, args, count, ARGUMENTS)) return NULL;
    stream stream = {0};
    bool is_found = find_stream(self, &stream);
    PyObject *result = is_found ? follow(self, args[CALLS], &stream, args[BACKEND_STREAM], args[WORK]) : NULL;
    drop_stream(&stream);
    return result;
}

/* Replaces the calls' handle, which keeps their outputs alive, with other means to see their end. */
static bool let_go_of_work(StepsObject *self, PyObject *calls, PyObject *stream, PyObject *work) {
    PyObject *outcome = PyObject_CallMethodObjArgs(work, names.get_future_result, NULL);
    PyObject *weak_work = outcome ? PyWeakref_NewRef(work, NULL) : NULL;
    PyObject *end = weak_work ? record_event(self, stream) : NULL;
    for (Py_ssize_t i = 0; end && i < PyTuple_Size(calls); i++) {
        StreamCallObject *call = call_at(calls, i);
        if (call->state != STATE_PENDING) continue;
        set_field(&call->outcome, outcome);
        set_field(&call->weak_work, weak_work);
        set_field(&call->end, end);
        set_field(&call->work, NULL);
    }
    Py_XDECREF(outcome);
    Py_XDECREF(weak_work);
    Py_XDECREF(end);
    return end != NULL;
}

/* Records that a stream waits for the calls and those ahead. Once one launch is ordered, so are the rest. */
static void mark_ordered(PyObject *calls) {
    while (is_launch(calls) && last_of(calls)->state == STATE_PENDING && !last_of(calls)->is_ordered) {
        for (Py_ssize_t i = 0; i < PyTuple_Size(calls); i++) {
            call_at(calls, i)->is_ordered = true;
            entry_add_stream(call_at(calls, i)->entry);
        }
        calls = last_of(calls)->ahead;
    }
}

static PyObject *order_after(StepsObject *self, PyObject *const *args, Py_ssize_t count) {
    enum { CALLS, WORK, ARGUMENTS };
    if (!check(self, args, count, ARGUMENTS)) return NULL;
    StreamCallObject *last = last_of(args[CALLS]);
    if (last->state != STATE_PENDING) Py_RETURN_NONE;
    PyObject *is_capturing = PyObject_CallNoArgs(self->_is_capturing);
    Py_XDECREF(is_capturing); /* It is True or False, which live on. */
    if (is_capturing != Py_False) return none_if(is_capturing);
    if (!is_on_last_device(self, last)) {
        mark_ordered(args[CALLS]);
        Py_RETURN_NONE;
    }
    stream stream = {0};
    bool has_succeeded = find_stream(self, &stream) &&
                         PyDict_SetItem(self->_last_on_stream, stream.address, (PyObject *)last) == 0;
    if (has_succeeded && is_set(last->work)) {
        has_succeeded = let_go_of_work(self, args[CALLS], stream.object, args[WORK]);
    }
    if (has_succeeded) mark_ordered(args[CALLS]);
    drop_stream(&stream);
    return none_if(has_succeeded);
}

static bool keep_event(StepsObject *self, PyObject *event) {
    bool is_kept = is_set(event) && PyList_Size(self->_spare_events) < MAX_SPARE_EVENTS;
    return !is_kept || PyList_Append(self->_spare_events, event) == 0;
}

static PyObject *retire(StepsObject *self, PyObject *const *args, Py_ssize_t count) {
    enum { CALLS, IS_DONE, ARGUMENTS };
    if (!check(self, args, count, ARGUMENTS)) return NULL;
    bool is_done = args[IS_DONE] == Py_True;
    for (Py_ssize_t i = 0; i < PyTuple_Size(args[CALLS]); i++) {
        StreamCallObject *call = call_at(args[CALLS], i);
        if (call->state != STATE_PENDING) continue;
        call->state = is_done ? STATE_DONE : STATE_FAILED;
        if (PyDict_DelItem(self->_pending, (PyObject *)call) < 0) return NULL;
        bool reuses_events = is_done && call->owns_events && is_on_last_device(self, call);
        if (reuses_events && !(keep_event(self, call->start) && keep_event(self, call->end))) return NULL;
        Py_CLEAR(call->start);
        Py_CLEAR(call->end);
        Py_CLEAR(call->work);
        Py_CLEAR(call->outcome);
        /* Or the calls of a stream would keep all earlier ones alive. */
        Py_CLEAR(call->blocker);
        Py_CLEAR(call->ahead);
    }
    Py_RETURN_NONE;
}

static int traverse(StepsObject *self, visitproc visit, void *arg) {
#define VISIT(name) Py_VISIT(self->name);
    OBJECTS(VISIT)
    Py_VISIT(Py_TYPE((PyObject *)self));
    return 0;
}

static int clear(StepsObject *self) {
#define CLEAR(name) Py_CLEAR(self->name);
    OBJECTS(CLEAR)
    return 0;
}

static void dealloc(StepsObject *self) {
    PyObject_GC_UnTrack(self);
    clear(self);
    free_tracked((PyObject *)self);
}

static PyMethodDef methods[] = {
    METHOD("launch_again", launch_again, METH_FASTCALL),
    METHOD("order_after", order_after, METH_FASTCALL),
    METHOD("_begin", begin_method, METH_FASTCALL),
    METHOD("_follow", follow_method, METH_FASTCALL),
    METHOD("_retire", retire, METH_FASTCALL),
    {0},
};

#define OBJECT_MEMBER(name) {#name, T_OBJECT_EX, offsetof(StepsObject, name)},
#define MEMBER(name, type) {#name, type, offsetof(StepsObject, name)}
static PyMemberDef members[] = {
    OBJECTS(OBJECT_MEMBER)
    MEMBER(_group, T_UINT),
    MEMBER(issued, T_ULONGLONG),
    MEMBER(_issued_messages, T_ULONGLONG),
    MEMBER(_digest, T_LONGLONG),
    MEMBER(_poll_at_count, T_PYSSIZET),
    MEMBER(stopped, T_BOOL),
    {0},
};

PyType_Spec stream_steps_spec = {
    .name = "hangless._native.StreamSteps",
    .basicsize = sizeof(StepsObject),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .slots =
        (PyType_Slot[]){
            {Py_tp_new, PyType_GenericNew},
            {Py_tp_dealloc, dealloc},
            {Py_tp_traverse, traverse},
            {Py_tp_clear, clear},
            {Py_tp_methods, methods},
            {Py_tp_members, members},
            {0},
        },
};
