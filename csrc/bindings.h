/* The Python types. _native.pyi documents them. */
#pragma once

#include <Python.h>

#include "comm.h"

/* The headers of Python 3.12 take no reference here, which the older versions that load this module need. */
#undef Py_RETURN_NONE
#define Py_RETURN_NONE return Py_NewRef(Py_None)

typedef struct {
    PyObject_HEAD
    ledger ledger;
    size_t mapped_bytes;
    unsigned fork_depth;
} LedgerObject;

typedef struct OpObject OpObject;

typedef struct {
    PyObject_HEAD
    comm comm;
    PyObject *ledger;
    unsigned fork_depth;
    bool closed;
    _Atomic unsigned threads_in_stop; /* Threads inside `stop`, without the GIL. */
    /* Calls whose tensors are kept alive here, since the threads that finish them hold no GIL. */
    OpObject *oldest, *newest;
} CommObject;

struct OpObject {
    PyObject_HEAD
    op op;
    CommObject *owner;
    PyObject *kept;
    OpObject *older, *newer;
};

extern PyType_Spec ledger_spec, entry_spec, comm_spec, op_spec;
extern PyTypeObject *ledger_type, *op_type;

static inline bool inherited(const CommObject *self) { return self->fork_depth != fork_depth; }

static inline void free_instance(void *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyObject_Free(self);
    Py_DECREF(type);
}

#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}

/* bind_view.c. These return false with an exception set. */
bool parse_view(PyObject *pieces, view *);
bool parse_sizes(PyObject *sizes, int count, size_t *into);

/* bind_memory.c */
extern PyMethodDef memory_functions[];

/* bind_caller.c */
extern PyMethodDef caller_functions[];
bool caller_init(void);

/* bind_op.c */
void op_keep(OpObject *, PyObject *kept);
void op_release(OpObject *);
/* With `enlisted`, the thread already counts as a waiter and a driver. False if a signal handler raised. */
bool op_wait(OpObject *, uint64_t until, bool is_driver, bool counted);

/* bind_comm.c */
void stop_without_gil(CommObject *);
