/* The questions that every call asks about its tensors and its caller. In Python they cost more than a small transfer. */
#include "bindings.h"

/* With no memory behind it, a tensor's address is just its offset. Real ones are seldom this low. */
#define LOW_ADDRESS (1ull << 36)

#define NAMES(X)                                                                                                  \
    X(layout) X(is_cpu) X(is_nested) X(is_contiguous) X(is_neg) X(data_ptr) X(storage_offset) X(nbytes) X(dtype)  \
    X(reduceOp) X(asyncOp) X(timeout) X(co_filename) X(f_back)
#define FIELD(name) PyObject *name;
static struct { NAMES(FIELD) } names;

/* What Python has told us of torch. */
static struct {
    PyObject *tensor_type, *strided, *options_type, *unset_timeout, *all_reduces, *watchers, *getframe;
} known;

bool caller_init(void) {
#define INTERN(name) if (!(names.name = PyUnicode_InternFromString(#name))) return false;
    NAMES(INTERN)
    return (known.getframe = Py_XNewRef(PySys_GetObject("_getframe"))) != NULL;
}

static PyObject *learn(PyObject *module, PyObject *args) {
    if (!PyArg_ParseTuple(args, "OOOOO!O!", &known.tensor_type, &known.strided, &known.options_type, &known.unset_timeout,
                          &PyDict_Type, &known.all_reduces, &PyTuple_Type, &known.watchers)) {
        known.tensor_type = known.options_type = NULL;
        return NULL;
    }
    Py_INCREF(args); /* Kept for good. */
    Py_RETURN_NONE;
}

static PyObject *none_or_error(void) { return PyErr_Occurred() ? NULL : Py_NewRef(Py_None); }

/* Consumes the answer, which may be the NULL of an error. */
static bool is(PyObject *answer, PyObject *expected) {
    Py_XDECREF(answer);
    return answer == expected;
}

static PyObject *call_method(PyObject *object, PyObject *method) { return PyObject_CallMethodObjArgs(object, method, NULL); }

static bool is_false(PyObject *answer) {
    bool found = answer && PyObject_IsTrue(answer) == 0;
    Py_XDECREF(answer);
    return found;
}

static PyObject *flat(PyObject *module, PyObject *tensor) {
    if ((PyObject *)Py_TYPE(tensor) != known.tensor_type || !is(PyObject_GetAttr(tensor, names.layout), known.strided) ||
        !is(PyObject_GetAttr(tensor, names.is_cpu), Py_True) || !is(PyObject_GetAttr(tensor, names.is_nested), Py_False) ||
        !is(call_method(tensor, names.is_contiguous), Py_True) || !is(call_method(tensor, names.is_neg), Py_False)) {
        return none_or_error();
    }
    PyObject *address = call_method(tensor, names.data_ptr), *bytes = NULL, *piece = NULL;
    if (!address) return NULL;
    size_t number = PyLong_AsSize_t(address);
    if (number >= LOW_ADDRESS || (number && is_false(call_method(tensor, names.storage_offset)))) {
        if ((bytes = PyObject_GetAttr(tensor, names.nbytes))) piece = PyTuple_Pack(2, address, bytes);
    }
    Py_DECREF(address);
    Py_XDECREF(bytes);
    return piece ? piece : none_or_error();
}

/* Moves `*frame` outward to the first whose file has no role, and returns its file, its line and the roles passed. */
static PyObject *find_user_frame(PyObject **frame, PyObject *roles) {
    for (long passed = 0;;) {
        PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)*frame);
        PyObject *file = PyObject_GetAttr(code, names.co_filename), *role = file ? PyObject_GetItem(roles, file) : NULL;
        long bits = role ? PyLong_AsLong(role) : 0;
        PyObject *caller = bits > 0 ? PyObject_GetAttr(*frame, names.f_back) : NULL;
        Py_DECREF(code);
        Py_XDECREF(role);
        if (!caller || caller == Py_None) {
            PyObject *line = PyErr_Occurred() ? NULL : PyLong_FromLong(PyFrame_GetLineNumber((PyFrameObject *)*frame));
            PyObject *all = line ? PyLong_FromLong(passed) : NULL, *location = all ? PyTuple_Pack(3, file, line, all) : NULL;
            Py_XDECREF(caller), Py_XDECREF(file), Py_XDECREF(line), Py_XDECREF(all);
            return location;
        }
        passed |= bits;
        Py_DECREF(file);
        Py_DECREF(*frame);
        *frame = caller;
    }
}

static PyObject *users_frame(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "users_frame takes a frame and roles");
    PyObject *frame = Py_NewRef(args[0]), *location = find_user_frame(&frame, args[1]);
    PyObject *found = location ? PyTuple_Pack(2, frame, location) : NULL;
    Py_DECREF(frame);
    Py_XDECREF(location);
    return found;
}

/* These two return a borrowed reference, or NULL with or without an error. */

static PyObject *known_call_site(PyObject *roles, PyObject *sites) {
    PyObject *frame = PyObject_CallFunctionObjArgs(known.getframe, Py_True, NULL); /* Beyond the method that called us. */
    if (!frame) {
        PyErr_Clear(); /* C++ called it, on a thread of its own. */
        return NULL;
    }
    PyObject *location = find_user_frame(&frame, roles), *site = location ? PyDict_GetItemWithError(sites, location) : NULL;
    Py_DECREF(frame);
    Py_XDECREF(location);
    return site;
}

static PyObject *known_all_reduce(PyObject *tensor, PyObject *options) {
    PyObject *op = PyObject_GetAttr(options, names.reduceOp);
    Py_hash_t code = op ? PyObject_Hash(op) : -1;
    PyObject *dtype = code >= 0 ? PyObject_GetAttr(tensor, names.dtype) : NULL;
    PyObject *number = dtype ? PyLong_FromSsize_t(code) : NULL, *key = number ? PyTuple_Pack(2, dtype, number) : NULL;
    PyObject *spec = key ? PyDict_GetItemWithError(known.all_reduces, key) : NULL;
    Py_XDECREF(op), Py_XDECREF(dtype), Py_XDECREF(number), Py_XDECREF(key);
    return spec;
}

static bool blocks_unwatched_with_no_limit_of_its_own(PyObject *options) {
    if (!is(PyObject_GetAttr(options, names.asyncOp), Py_False)) return false;
    for (Py_ssize_t i = PyTuple_Size(known.watchers) - 1; i >= 0; i--) {
        if (!is_false(PyObject_CallNoArgs(PyTuple_GetItem(known.watchers, i)))) return false;
    }
    PyObject *limit = PyObject_GetAttr(options, names.timeout);
    bool unset = limit && PyObject_RichCompareBool(limit, known.unset_timeout, Py_EQ) == 1;
    Py_XDECREF(limit);
    return unset;
}

static PyObject *all_reduce_again(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    enum { TENSORS, OPTIONS, TIMEOUT, ISSUE, ROLES, SITES, ARGUMENTS };
    if (count != ARGUMENTS) return PyErr_Format(PyExc_TypeError, "all_reduce_again takes %d arguments", ARGUMENTS);
    if ((PyObject *)Py_TYPE(args[OPTIONS]) != known.options_type || !blocks_unwatched_with_no_limit_of_its_own(args[OPTIONS]) ||
        !PyList_CheckExact(args[TENSORS]) || PyList_Size(args[TENSORS]) != 1) {
        return none_or_error();
    }
    PyObject *tensor = Py_NewRef(PyList_GetItem(args[TENSORS], 0)), *memory = flat(module, tensor), *op = NULL;
    PyObject *spec = memory && memory != Py_None ? known_all_reduce(tensor, args[OPTIONS]) : NULL;
    PyObject *site = spec ? known_call_site(args[ROLES], args[SITES]) : NULL;
    PyObject *call_options = site ? PyTuple_Pack(4, Py_True, PyTuple_GetItem(site, 0), Py_False, args[TIMEOUT]) : NULL;
    if (call_options) op = PyObject_CallFunctionObjArgs(args[ISSUE], call_options, spec, memory, Py_None, tensor, NULL);
    Py_XDECREF(call_options), Py_XDECREF(memory), Py_DECREF(tensor);
    return op ? op : none_or_error();
}

PyMethodDef caller_functions[] = {
    METHOD("learn", learn, METH_VARARGS), METHOD("flat", flat, METH_O), METHOD("users_frame", users_frame, METH_FASTCALL),
    METHOD("all_reduce_again", all_reduce_again, METH_FASTCALL), {0}};
