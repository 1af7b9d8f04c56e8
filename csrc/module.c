/* Creates the module `hangless._native`, and wraps the system calls that some builds of Python lack.
 * comm.h is the place to start reading this folder. */
#include "stream_call.h"

#include <sys/mman.h>

#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif

unsigned fork_depth;
PyTypeObject *ledger_type;
PyTypeObject *entry_type;
PyTypeObject *comm_type;
PyTypeObject *op_type;

/* Runs in the child of every fork. */
static void count_fork(void) { fork_depth++; }

/* Returns the result of a system call, or raises OSError. */
static PyObject *checked(long result) {
    return result < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(result);
}

static PyObject *memfd(PyObject *module, PyObject *args) {
    const char *name;
    return PyArg_ParseTuple(args, "s", &name) ? checked(syscall(SYS_memfd_create, name, MFD_CLOEXEC)) : NULL;
}

static PyObject *pidfd(PyObject *module, PyObject *args) {
    int pid;
    return PyArg_ParseTuple(args, "i", &pid) ? checked(syscall(SYS_pidfd_open, pid, 0)) : NULL;
}

static PyObject *signal_thread(PyObject *module, PyObject *args) {
    int pid;
    int thread;
    int number;
    return PyArg_ParseTuple(args, "iii", &pid, &thread, &number)
               ? checked(syscall(SYS_tgkill, pid, thread, number))
               : NULL;
}

/* The GIL guards both. */
static unsigned long python_runs;
static bool is_count_pending;

static int add_python_run(void *unused) {
    python_runs++;
    is_count_pending = false;
    return 0;
}

/* The interpreter makes a pending call on the main thread, between two instructions. Unlike a signal, it
 * does not disturb a thread that is in native code. */
static PyObject *count_python_runs(PyObject *module, PyObject *unused) {
    if (!is_count_pending) is_count_pending = Py_AddPendingCall(add_python_run, NULL) == 0;
    return PyLong_FromUnsignedLong(python_runs);
}

static PyObject *segment_bytes_function(PyObject *module, PyObject *args) {
    segment s = {0};
    if (!PyArg_ParseTuple(args, "(innn)", &s.size, &s.buffer_bytes, &s.ring_bytes, &s.verdict_bytes)) {
        return NULL;
    }
    return PyLong_FromSize_t(segment_bytes(&s));
}

static PyObject *can_reduce(PyObject *module, PyObject *args) {
    unsigned dtype;
    unsigned op;
    reduction loops;
    return PyArg_ParseTuple(args, "II", &dtype, &op) ? PyBool_FromLong(reduction_for(&loops, dtype, op))
                                                     : NULL;
}

static PyMethodDef functions[] = {
    METHOD("memfd", memfd, METH_VARARGS),
    METHOD("pidfd", pidfd, METH_VARARGS),
    METHOD("signal_thread", signal_thread, METH_VARARGS),
    METHOD("count_python_runs", count_python_runs, METH_NOARGS),
    METHOD("segment_bytes", segment_bytes_function, METH_VARARGS),
    METHOD("can_reduce", can_reduce, METH_VARARGS),
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "hangless._native", NULL, -1, functions};

static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    ledger_type = add_type(module, &ledger_spec);
    if (!ledger_type) goto failed;
    entry_type = add_type(module, &entry_spec);
    if (!entry_type) goto failed;
    op_type = add_type(module, &op_spec);
    if (!op_type) goto failed;
    comm_type = add_type(module, &comm_spec);
    if (!comm_type) goto failed;
    if (!add_type(module, &fast_path_spec)) goto failed;
    stream_call_type = add_type(module, &stream_call_spec);
    if (!stream_call_type) goto failed;
    if (!add_type(module, &stream_steps_spec) || !stream_steps_init()) goto failed;
    if (PyModule_AddFunctions(module, memory_functions) < 0) goto failed;
    if (PyModule_AddFunctions(module, caller_functions) < 0) goto failed;
    if (PyModule_AddFunctions(module, torch_object_functions) < 0) goto failed;
    if (PyModule_AddFunctions(module, cuda_signature_functions) < 0) goto failed;
    if (PyModule_AddFunctions(module, abort_functions) < 0) goto failed;
    if (PyModule_AddFunctions(module, sigterm_functions) < 0) goto failed;
    if (PyModule_AddFunctions(module, environment_functions) < 0) goto failed;
    if (PyModule_AddFunctions(module, word_functions) < 0) goto failed;
    if (!caller_init() || !torch_objects_init()) goto failed;
    if (PyModule_AddStringConstant(module, "REDUCE_LOOPS", reduce_init()) < 0) goto failed;
    if (PyModule_AddIntConstant(module, "MAX_RANKS", MAX_RANKS) < 0) goto failed;
    pthread_atfork(NULL, NULL, count_fork);
    return module;

failed:
    Py_DECREF(module);
    return NULL;
}
