/* `_native.cuda_signature`: the key by which a CUDA call is known to repeat an earlier one. */
#include "torch_objects.h"

/* A CUDA call's signature while it is being put together. Longer ones are rare, and get none. */
typedef struct {
    PyObject *parts[64];
    int count;
} signature;

/* It consumes the part, which may be the NULL of an error. */
static bool add_part(signature *signature, PyObject *part) {
    if (part && signature->count < (int)(sizeof signature->parts / sizeof part)) {
        signature->parts[signature->count++] = part;
        return true;
    }
    Py_XDECREF(part);
    return false;
}

/* The index of the tensor's device. NULL with no error for the CPU, whose index is -1. */
static PyObject *device_of(PyObject *tensor) {
    PyObject *index = call_method(tensor, names.get_device);
    if (index && PyLong_AsLong(index) < 0) Py_CLEAR(index);
    return index;
}

/* Adds a tensor on a GPU, an integer, or a list of those. False for anything else. */
static bool add_argument(signature *signature, PyObject *argument) {
    if (is_exact_tensor(argument)) {
        return add_part(signature, device_of(argument)) &&
               add_part(signature, PyObject_GetAttr(argument, names.dtype)) &&
               add_part(signature, call_method(argument, names.numel));
    }
    if (PyLong_CheckExact(argument)) return add_part(signature, Py_NewRef(argument));
    /* The marks around a list keep its items apart from their neighbours. They also bound the recursion. */
    if (!PyList_CheckExact(argument) || !add_part(signature, Py_NewRef(Py_Ellipsis))) return false;
    for (Py_ssize_t i = 0; i < PyList_Size(argument); i++) {
        PyObject *item = Py_NewRef(PyList_GetItem(argument, i)); /* A function mode could change the list. */
        bool is_added = add_argument(signature, item);
        Py_DECREF(item);
        if (!is_added) return false;
    }
    return add_part(signature, Py_NewRef(Py_None));
}

/* Adds these fields of torch's options. A reduce op is added as its hash, which is its code. */
static bool add_options(signature *signature, PyObject *options, PyObject *fields) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(fields); i++) {
        PyObject *value = PyObject_GetAttr(options, PyTuple_GetItem(fields, i));
        Py_hash_t code = value ? PyObject_Hash(value) : -1;
        Py_XDECREF(value);
        if (code < 0 || !add_part(signature, PyLong_FromSsize_t(code))) return false;
    }
    return has_no_timeout(options);
}

static PyObject *signature_of(PyObject *name, PyObject *arguments, PyObject *option_fields) {
    signature signature;
    signature.count = 0;
    bool is_whole = add_part(&signature, Py_NewRef(name));
    for (Py_ssize_t i = 0; is_whole && i < PyTuple_Size(arguments); i++) {
        PyObject *argument = PyTuple_GetItem(arguments, i);
        PyObject *fields = PyDict_GetItem(option_fields, (PyObject *)Py_TYPE(argument));
        is_whole = fields ? add_options(&signature, argument, fields) : add_argument(&signature, argument);
    }
    PyObject *tuple = is_whole && is_unwatched() ? PyTuple_New(signature.count) : NULL;
    for (int i = 0; i < signature.count; i++) {
        if (tuple) {
            PyTuple_SetItem(tuple, i, signature.parts[i]);
        } else {
            Py_DECREF(signature.parts[i]);
        }
    }
    return tuple;
}

static PyObject *cuda_signature(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    enum { NAME, CALL, OPTION_FIELDS, ARGUMENTS };
    if (count != ARGUMENTS || !PyTuple_Check(args[CALL]) || !PyDict_Check(args[OPTION_FIELDS])) {
        return PyErr_Format(PyExc_TypeError, "cuda_signature takes a name, a tuple and a dict");
    }
    PyObject *signature = signature_of(args[NAME], args[CALL], args[OPTION_FIELDS]);
    return signature ? signature : none_or_error();
}

PyMethodDef cuda_signature_functions[] = {
    METHOD("cuda_signature", cuda_signature, METH_FASTCALL),
    {0},
};
