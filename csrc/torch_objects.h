/* Reading torch's Python objects: tensors, options, and the flags of whatever must see every call.
 *
 * The module is not linked to torch. `_native.learn` hands it the objects that it must recognise.
 */
#pragma once

#include "bindings.h"

/* The names of the attributes that are read, as interned strings. */
#define TORCH_NAMES(X) X(storage_offset) X(dtype) X(get_device) X(numel) X(timeout)
#define TORCH_NAME_FIELD(name) PyObject *name;
typedef struct {
    TORCH_NAMES(TORCH_NAME_FIELD)
} torch_names;
extern torch_names names;

/* A *plain* tensor is on the CPU, dense, contiguous, real and of no subclass, and has memory behind it. */
typedef struct {
    char *base;
    size_t bytes;
    size_t rows; /* The size of the first dimension, or 0 if there is none. */
    uint8_t dtype;
    uint8_t itemsize;
} plain_tensor;

/* Each of these may set an exception, and then returns false. */

/* False for anything but a plain tensor. */
bool read_plain_tensor(PyObject *, plain_tensor *);
/* Whether it is a `torch.Tensor`, and of no subclass. */
bool is_exact_tensor(PyObject *);
bool has_no_timeout(PyObject *options);
/* Whether nothing, such as the profiler, must see every call. */
bool is_unwatched(void);

static inline PyObject *call_method(PyObject *object, PyObject *method) {
    return PyObject_CallMethodObjArgs(object, method, NULL);
}
