/* `_native.StreamCallFields`: the fields of a call on a CUDA stream. engines/nccl/_call.py adds its methods,
 * and src/hangless/_native.pyi says what each field is. */
#pragma once

#include "bindings.h"

/* Each may be NULL, which Python reads as None. */
#define STREAM_CALL_OBJECTS(X)                                                                         \
    X(comm) X(info) X(metadata) X(earlier) X(entry) X(stream) X(start) X(end) X(work) X(weak_work) \
    X(outcome) X(device) X(blocker) X(ahead)
#define OBJECT_FIELD(name) PyObject *name;

typedef struct {
    PyObject_HEAD
    STREAM_CALL_OBJECTS(OBJECT_FIELD)
    call call; /* What its record will say. */
    long long digest_before;
    int state;
    bool is_message;
    bool is_ordered;
    bool is_internal;
    bool owns_events;
} StreamCallObject;

/* `CudaCallInfo`, in engines/nccl/_call.py, is read by position. */
enum { INFO_METADATA, INFO_AGREED };

extern PyTypeObject *stream_call_type;

/* Gives the field a new reference to the value, which may be NULL. The old value goes last, since freeing
 * it can run any code. */
static inline void set_field(PyObject **field, PyObject *value) {
    PyObject *old = *field;
    *field = Py_XNewRef(value);
    Py_XDECREF(old);
}

static inline bool is_set(PyObject *field) { return field && field != Py_None; }

/* The end of the destructor of a type that the garbage collector tracks. */
static inline void free_tracked(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}
