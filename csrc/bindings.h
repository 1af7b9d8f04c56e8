/* What the files of the Python interface share. src/hangless/_native.pyi documents that interface.
 *
 * The GIL guards the fields of these objects, apart from the `ledger`, `comm` and `op` inside them. Only the
 * stable ABI of Python 3.10 is used, and nothing of torch, so that one build serves all their versions.
 */
#pragma once

#include <Python.h>

#include "comm.h"

/* From Python 3.12 on, the headers take no reference here. The older versions that load this module need it.
 */
#undef Py_RETURN_NONE
#define Py_RETURN_NONE return Py_NewRef(Py_None)

typedef struct {
    PyObject_HEAD
    ledger ledger;
    size_t mapped_bytes;
    unsigned fork_depth; /* That of the process that opened it. */
} LedgerObject;

typedef struct OpObject OpObject;

typedef struct {
    PyObject_HEAD
    comm comm;
    PyObject *ledger;    /* Keeps `comm.ledger` mapped. */
    unsigned fork_depth; /* That of the process that opened it. */
    bool closed;
    _Atomic unsigned threads_in_stop; /* They have no GIL, and `close` must wait for them to leave. */
    /* A list that keeps calls and their tensors alive. The thread that finishes a call has no GIL, so it
     * cannot drop them. A later wait, `issue`, `pending` or `close` does. */
    OpObject *oldest;
    OpObject *newest;
} CommObject;

struct OpObject {
    PyObject_HEAD
    op op;
    CommObject *owner;
    PyObject *kept; /* Keeps the tensors alive. It is NULL unless the call is in its owner's list. */
    OpObject *older;
    OpObject *newer;
};

extern PyType_Spec ledger_spec;
extern PyType_Spec entry_spec;
extern PyType_Spec comm_spec;
extern PyType_Spec op_spec;
extern PyTypeObject *ledger_type;
extern PyTypeObject *entry_type;
extern PyTypeObject *comm_type;
extern PyTypeObject *op_type;

/* Whether this is a forked child's copy, which must touch neither the locks nor the shared memory. */
static inline bool inherited(const CommObject *self) { return self->fork_depth != fork_depth; }

static inline bool is_open(const CommObject *self) { return !self->closed && !inherited(self); }

/* The end of every destructor. An instance of a heap type has a reference to that type. */
static inline void free_instance(void *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static inline PyObject *none_or_error(void) { return PyErr_Occurred() ? NULL : Py_NewRef(Py_None); }

/* An attribute that a type defines in C. Reading it through this skips the search for its name. */
typedef struct {
    PyObject *descriptor;
    descrgetfunc get;
} attribute;

/* Returns false with an exception set. */
static inline bool find_attribute(attribute *attribute, PyObject *type, const char *name) {
    attribute->descriptor = PyObject_GetAttrString(type, name);
    if (!attribute->descriptor) return false;
    attribute->get = PyType_GetSlot(Py_TYPE(attribute->descriptor), Py_tp_descr_get);
    return attribute->get || PyErr_Format(PyExc_TypeError, "%R.%s is no descriptor", type, name);
}

static inline PyObject *read_attribute(const attribute *attribute, PyObject *object) {
    return attribute->get(attribute->descriptor, object, (PyObject *)Py_TYPE(object));
}

/* Sets a field of `names` to its own name, in a function that returns false with an exception set. */
#define INTERN_NAME(name)                           \
    names.name = PyUnicode_InternFromString(#name); \
    if (!names.name) return false;

#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}

/* bind_view.c. These return false with an exception set. */

/* The view must be all zeros before, and needs `view_free` even after a failure. */
bool parse_view(PyObject *pieces, view *);
bool parse_sizes(PyObject *sizes, int count, size_t *into);

/* abort_delay.c */

extern PyMethodDef abort_functions[];

/* sigterm_delay.c */

extern PyMethodDef sigterm_functions[];

/* environment.c */

extern PyMethodDef environment_functions[];

/* words.c */

extern PyMethodDef word_functions[];

/* bind_entry.c */

/* A new `Entry`, whose id it also leaves in `call`. */
PyObject *entry_open(PyObject *ledger, call *, status, uint8_t flags);
/* Records that a CUDA stream waits for the call of this `Entry`. */
void entry_add_stream(PyObject *entry);

/* bind_stream_call.c and bind_stream_steps.c */

extern PyType_Spec stream_call_spec;
extern PyType_Spec stream_steps_spec;
bool stream_steps_init(void);

/* bind_memory.c */

extern PyMethodDef memory_functions[];

/* bind_caller.c */

extern PyMethodDef caller_functions[];
bool caller_init(void);
/* How many of the innermost callers `known_call_site` tells of. */
#define CALLERS 2
/* A new reference to what `sites` has for the user's line, beyond `skip` frames of ours. NULL if it has
 * nothing, or with an exception. `callers` gets the addresses of the first frames' code objects. */
PyObject *known_call_site(PyObject *roles, PyObject *sites, long skip, const void *callers[CALLERS]);

/* torch_objects.c, bind_cuda_signature.c and bind_fast_path.c */

extern PyMethodDef torch_object_functions[];
bool torch_objects_init(void);
extern PyMethodDef cuda_signature_functions[];
extern PyType_Spec fast_path_spec;

/* bind_op.c */

/* Puts a call that has been submitted in its owner's list, with what keeps its tensors alive. */
void op_keep(OpObject *, PyObject *kept);
/* Takes a call that is over out of that list, if it is still there. */
void op_release(OpObject *);
/* Waits until the call is over or `until` has come. False if a signal handler raised.
 * With `counted`, the record shows the thread as a waiter. With `is_driver`, `comm_submit` has already made
 * it a waiter and a driver. */
bool op_wait(OpObject *, uint64_t until, bool is_driver, bool counted);

/* bind_comm.c */

/* A call of this communicator that is all zeros. */
OpObject *op_new(CommObject *);
/* Plans and submits a call whose `call`, views, weight and site's hash are filled in, and waits for it if it
 * is blocking. Sizes are as for `collective_plan`. Returns false with an exception set. */
bool op_start(OpObject *, const size_t *send_sizes, const size_t *receive_sizes, bool blocking,
              PyObject *kept);
/* Stops the communicator. The caller has the GIL, which this releases meanwhile. */
void stop_without_gil(CommObject *);
