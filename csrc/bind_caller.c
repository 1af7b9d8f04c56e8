/* What every call must find out about its tensor and its caller. In Python, that costs more than a small
 * transfer does.
 *
 * Several functions here are a chain of steps, in which each is skipped if the one before gave NULL. That
 * leaves one place to drop the references.
 */
#include "bindings.h"

/* A tensor with no storage has its offset for an address. Real memory is seldom below this, so only a lower
 * address needs a closer look. engines/_views.py has the same constant. */
#define LOW_ADDRESS (1ull << 36)

/* The names of the attributes that are read, as interned strings. */
#define NAMES(X)                                                                                    \
    X(layout) X(is_cpu) X(is_nested) X(is_contiguous) X(is_neg) X(data_ptr) X(storage_offset)       \
    X(nbytes) X(dtype) X(reduceOp) X(asyncOp) X(timeout) X(co_filename) X(f_back)        \
    X(get_device) X(numel)
#define FIELD(name) PyObject *name;
static struct { NAMES(FIELD) } names;

/* The arguments of `learn`, and `sys._getframe`. */
static struct {
    PyObject *tensor_type;
    PyObject *strided;
    PyObject *options_type;
    PyObject *unset_timeout;
    PyObject *all_reduces; /* The `CallSpec` for each dtype and reduce op. */
    PyObject *watchers;    /* Functions that say whether something, such as the profiler, must see calls. */
    PyObject *getframe;
} known;

bool caller_init(void) {
#define INTERN(name)                                \
    names.name = PyUnicode_InternFromString(#name); \
    if (!names.name) return false;
    NAMES(INTERN)
    known.getframe = Py_XNewRef(PySys_GetObject("_getframe"));
    return known.getframe != NULL;
}

static PyObject *learn(PyObject *module, PyObject *args) {
    if (!PyArg_ParseTuple(args, "OOOOO!O!", &known.tensor_type, &known.strided, &known.options_type,
                          &known.unset_timeout, &PyDict_Type, &known.all_reduces, &PyTuple_Type,
                          &known.watchers)) {
        /* No object has these types, so the rest is never used. */
        known.options_type = NULL;
        known.tensor_type = NULL;
        return NULL;
    }
    Py_INCREF(args); /* Never dropped: it keeps all the borrowed references valid. */
    Py_RETURN_NONE;
}

static PyObject *none_or_error(void) { return PyErr_Occurred() ? NULL : Py_NewRef(Py_None); }

/* Python's `is`. It consumes the answer, which may be the NULL of an error. */
static bool is(PyObject *answer, PyObject *expected) {
    Py_XDECREF(answer);
    return answer == expected;
}

static PyObject *call_method(PyObject *object, PyObject *method) {
    return PyObject_CallMethodObjArgs(object, method, NULL);
}

/* Python's `not`. It consumes the answer, and gives false for the NULL of an error. */
static bool is_false(PyObject *answer) {
    bool found = answer && PyObject_IsTrue(answer) == 0;
    Py_XDECREF(answer);
    return found;
}

static PyObject *flat(PyObject *module, PyObject *tensor) {
    if ((PyObject *)Py_TYPE(tensor) != known.tensor_type ||
        !is(PyObject_GetAttr(tensor, names.layout), known.strided) ||
        !is(PyObject_GetAttr(tensor, names.is_cpu), Py_True) ||
        !is(PyObject_GetAttr(tensor, names.is_nested), Py_False) ||
        !is(call_method(tensor, names.is_contiguous), Py_True) ||
        !is(call_method(tensor, names.is_neg), Py_False)) {
        return none_or_error();
    }
    PyObject *address = call_method(tensor, names.data_ptr);
    PyObject *bytes = NULL;
    PyObject *piece = NULL;
    if (!address) return NULL;
    size_t number = PyLong_AsSize_t(address);
    /* A low address is real memory if it is not 0 and there is no offset that could account for it. */
    if (number >= LOW_ADDRESS || (number && is_false(call_method(tensor, names.storage_offset)))) {
        bytes = PyObject_GetAttr(tensor, names.nbytes);
        if (bytes) piece = PyTuple_Pack(2, address, bytes);
    }
    Py_DECREF(address);
    Py_XDECREF(bytes);
    return piece ? piece : none_or_error();
}

/* A new reference to the name of the frame's file. */
static PyObject *file_of(PyObject *frame) {
    PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
    PyObject *file = PyObject_GetAttr(code, names.co_filename);
    Py_DECREF(code);
    return file;
}

/* The frame's file, its line and `passed`. It consumes `file`, which may be the NULL of an error. */
static PyObject *location_of(PyObject *frame, PyObject *file, long passed) {
    PyObject *line = PyErr_Occurred() ? NULL : PyLong_FromLong(PyFrame_GetLineNumber((PyFrameObject *)frame));
    PyObject *all_bits = line ? PyLong_FromLong(passed) : NULL;
    PyObject *location = all_bits ? PyTuple_Pack(3, file, line, all_bits) : NULL;
    Py_XDECREF(file);
    Py_XDECREF(line);
    Py_XDECREF(all_bits);
    return location;
}

/* Moves the owned reference `*frame` outward to the first frame whose file `roles` maps to 0. Other files map
 * to bits. If there is no such frame, as on a library's thread, it moves to the innermost one with the highest
 * bits. Returns the file, the line, and the bits passed. */
static PyObject *find_user_frame(PyObject **frame, PyObject *roles) {
    PyObject *highest = NULL;
    long highest_bits = 0;
    for (long passed = 0;;) {
        PyObject *file = file_of(*frame);
        PyObject *role = file ? PyObject_GetItem(roles, file) : NULL;
        long bits = role ? PyLong_AsLong(role) : 0;
        PyObject *caller = bits > 0 ? PyObject_GetAttr(*frame, names.f_back) : NULL;
        Py_XDECREF(role);
        if (!caller) { /* The frame has been found, or there is an error. */
            Py_XDECREF(highest);
            return location_of(*frame, file, passed);
        }
        passed |= bits;
        Py_DECREF(file);
        if (bits > highest_bits) {
            Py_XDECREF(highest);
            highest = *frame;
            highest_bits = bits;
        } else {
            Py_DECREF(*frame);
        }
        *frame = caller;
        if (caller == Py_None) {
            Py_DECREF(caller);
            *frame = highest;
            return location_of(*frame, file_of(*frame), passed);
        }
    }
}

static PyObject *users_frame(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "users_frame takes a frame and roles");
    PyObject *frame = Py_NewRef(args[0]);
    PyObject *location = find_user_frame(&frame, args[1]);
    PyObject *found = location ? PyTuple_Pack(2, frame, location) : NULL;
    Py_DECREF(frame);
    Py_XDECREF(location);
    return found;
}

/* The next two return a borrowed reference, or NULL with or without an error. */

/* The `CallSite` of the user's line, if a call has been made from there before. */
static PyObject *known_call_site(PyObject *roles, PyObject *sites) {
    /* True stands for a depth of 1, which skips our own Python method. */
    PyObject *frame = PyObject_CallFunctionObjArgs(known.getframe, Py_True, NULL);
    if (!frame) {
        PyErr_Clear(); /* C++ has called that method, on a thread of its own. */
        return NULL;
    }
    PyObject *location = find_user_frame(&frame, roles);
    PyObject *site = location ? PyDict_GetItemWithError(sites, location) : NULL;
    Py_DECREF(frame);
    Py_XDECREF(location);
    return site;
}

/* The `CallSpec` for the tensor's dtype and the options' reduce op, whose hash is its code. */
static PyObject *known_all_reduce(PyObject *tensor, PyObject *options) {
    PyObject *op = PyObject_GetAttr(options, names.reduceOp);
    Py_hash_t code = op ? PyObject_Hash(op) : -1;
    PyObject *dtype = code >= 0 ? PyObject_GetAttr(tensor, names.dtype) : NULL;
    PyObject *number = dtype ? PyLong_FromSsize_t(code) : NULL;
    PyObject *key = number ? PyTuple_Pack(2, dtype, number) : NULL;
    PyObject *spec = key ? PyDict_GetItemWithError(known.all_reduces, key) : NULL;
    Py_XDECREF(op);
    Py_XDECREF(dtype);
    Py_XDECREF(number);
    Py_XDECREF(key);
    return spec;
}

static bool is_unwatched(void) {
    for (Py_ssize_t i = PyTuple_Size(known.watchers) - 1; i >= 0; i--) {
        if (!is_false(PyObject_CallNoArgs(PyTuple_GetItem(known.watchers, i)))) return false;
    }
    return true;
}

static bool has_no_timeout(PyObject *options) {
    PyObject *timeout = PyObject_GetAttr(options, names.timeout);
    bool unset = timeout && PyObject_RichCompareBool(timeout, known.unset_timeout, Py_EQ) == 1;
    Py_XDECREF(timeout);
    return unset;
}

/* Whether the call is blocking and has no timeout of its own, and no watcher must see it. */
static bool is_plain_blocking_call(PyObject *options) {
    return is(PyObject_GetAttr(options, names.asyncOp), Py_False) && is_unwatched() &&
           has_no_timeout(options);
}

/* The whole of a repeated all-reduce, with no Python code between the checks and `issue`. */
static PyObject *all_reduce_again(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    enum { TENSORS, OPTIONS, TIMEOUT, ISSUE, ROLES, SITES, ARGUMENTS };
    /* `CallSite`, in rank/_call_sites.py, is read by position: its number must stay its first field. */
    enum { SITE_NUMBER };
    if (count != ARGUMENTS) {
        return PyErr_Format(PyExc_TypeError, "all_reduce_again takes %d arguments", ARGUMENTS);
    }
    if ((PyObject *)Py_TYPE(args[OPTIONS]) != known.options_type || !is_plain_blocking_call(args[OPTIONS]) ||
        !PyList_CheckExact(args[TENSORS]) || PyList_Size(args[TENSORS]) != 1) {
        return none_or_error();
    }
    PyObject *tensor = Py_NewRef(PyList_GetItem(args[TENSORS], 0));
    PyObject *memory = flat(module, tensor);
    PyObject *op = NULL;
    PyObject *spec = memory && memory != Py_None ? known_all_reduce(tensor, args[OPTIONS]) : NULL;
    PyObject *site = spec ? known_call_site(args[ROLES], args[SITES]) : NULL;
    /* `CallOptions`, by position: blocking, the site's number, no hash to compare (False is 0), the timeout.
     */
    PyObject *call_options =
        site ? PyTuple_Pack(4, Py_True, PyTuple_GetItem(site, SITE_NUMBER), Py_False, args[TIMEOUT]) : NULL;
    if (call_options) {
        op = PyObject_CallFunctionObjArgs(args[ISSUE], call_options, spec, memory, Py_None, tensor, NULL);
    }
    Py_XDECREF(call_options);
    Py_XDECREF(memory);
    Py_DECREF(tensor);
    return op ? op : none_or_error();
}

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
    if ((PyObject *)Py_TYPE(argument) == known.tensor_type) {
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
    bool is_whole = known.tensor_type && add_part(&signature, Py_NewRef(name));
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

static PyObject *known_site(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "known_site takes roles and sites");
    PyObject *site = known_call_site(args[0], args[1]);
    return site ? Py_NewRef(site) : none_or_error();
}

PyMethodDef caller_functions[] = {
    METHOD("learn", learn, METH_VARARGS),
    METHOD("flat", flat, METH_O),
    METHOD("users_frame", users_frame, METH_FASTCALL),
    METHOD("all_reduce_again", all_reduce_again, METH_FASTCALL),
    METHOD("known_site", known_site, METH_FASTCALL),
    METHOD("cuda_signature", cuda_signature, METH_FASTCALL),
    {0},
};
