/* The type of stream_call.h. */
#include "stream_call.h"

#include <structmember.h>

PyTypeObject *stream_call_type;

static uint64_t number_at(PyObject *tuple, Py_ssize_t index) {
    PyObject *item = PyTuple_GetItem(tuple, index);
    return item ? PyLong_AsUnsignedLongLongMask(item) : 0;
}

static PyObject *stream_call_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    enum { COMM, INFO, SITE, TIMEOUT };
    /* `CallMetadata`, in engines/_tracked.py, is read by position. Its tag is not used on a stream. */
    enum { KIND, DTYPE, ITEMSIZE, REDUCE_OP, ELEMENTS, PEER, TAG, SIGNATURE };
    PyObject *info = PyTuple_GetItem(args, INFO);
    PyObject *metadata = info ? PyTuple_GetItem(info, INFO_METADATA) : NULL;
    if (!metadata) return NULL;
    call call = {
        .site = (uint32_t)number_at(args, SITE),
        .timeout = number_at(args, TIMEOUT),
        .kind = (uint8_t)number_at(metadata, KIND),
        .dtype = (uint8_t)number_at(metadata, DTYPE),
        .itemsize = (uint8_t)number_at(metadata, ITEMSIZE),
        .reduce_op = (uint8_t)number_at(metadata, REDUCE_OP),
        .count = number_at(metadata, ELEMENTS),
        .peer = (int32_t)number_at(metadata, PEER),
        .signature = number_at(metadata, SIGNATURE),
    };
    StreamCallObject *self = PyErr_Occurred() ? NULL : (StreamCallObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->comm = Py_NewRef(PyTuple_GetItem(args, COMM));
    self->info = Py_NewRef(info);
    self->metadata = Py_NewRef(metadata);
    self->call = call;
    self->state = STATE_FAILED; /* Until the communicator has accepted it. */
    self->is_message = is_point_to_point(&call);
    self->owns_events = true;
    return (PyObject *)self;
}

/* It hides the `__init__` of the Python class's other base. */
static int stream_call_init(PyObject *self, PyObject *args, PyObject *keywords) { return 0; }

static int traverse(StreamCallObject *self, visitproc visit, void *arg) {
#define VISIT(name) Py_VISIT(self->name);
    STREAM_CALL_OBJECTS(VISIT)
    Py_VISIT(Py_TYPE((PyObject *)self));
    return 0;
}

static int clear(StreamCallObject *self) {
#define CLEAR(name) Py_CLEAR(self->name);
    STREAM_CALL_OBJECTS(CLEAR)
    return 0;
}

static void dealloc(StreamCallObject *self) {
    PyObject_GC_UnTrack(self);
    clear(self);
    free_tracked((PyObject *)self);
}

#define OBJECT_MEMBER(name) {#name, T_OBJECT, offsetof(StreamCallObject, name)},
static PyMemberDef members[] = {
    STREAM_CALL_OBJECTS(OBJECT_MEMBER)
    {"id", T_ULONGLONG, offsetof(StreamCallObject, call.id), READONLY},
    {"seq", T_ULONGLONG, offsetof(StreamCallObject, call.seq), READONLY},
    {"site", T_UINT, offsetof(StreamCallObject, call.site), READONLY},
    {"timeout", T_ULONGLONG, offsetof(StreamCallObject, call.timeout), READONLY},
    {"kind", T_UBYTE, offsetof(StreamCallObject, call.kind), READONLY},
    {"peer", T_INT, offsetof(StreamCallObject, call.peer), READONLY},
    {"digest_before", T_LONGLONG, offsetof(StreamCallObject, digest_before), READONLY},
    {"state", T_INT, offsetof(StreamCallObject, state)},
    {"is_message", T_BOOL, offsetof(StreamCallObject, is_message), READONLY},
    {"is_ordered", T_BOOL, offsetof(StreamCallObject, is_ordered), READONLY},
    {"is_internal", T_BOOL, offsetof(StreamCallObject, is_internal), READONLY},
    {"owns_events", T_BOOL, offsetof(StreamCallObject, owns_events)},
    {0},
};

PyType_Spec stream_call_spec = {
    .name = "hangless._native.StreamCallFields",
    .basicsize = sizeof(StreamCallObject),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .slots =
        (PyType_Slot[]){
            {Py_tp_new, stream_call_new},
            {Py_tp_init, stream_call_init},
            {Py_tp_dealloc, dealloc},
            {Py_tp_traverse, traverse},
            {Py_tp_clear, clear},
            {Py_tp_members, members},
            {0},
        },
};
