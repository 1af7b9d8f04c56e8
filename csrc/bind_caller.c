/* Finds the user's line on the calling thread's stack. In Python, that costs more than a small transfer does.
 *
 * Several functions here are a chain of steps, in which each is skipped if the one before gave NULL. That
 * leaves one place to drop the references.
 */
#include "bindings.h"

static struct {
    PyObject *co_filename;
    PyObject *f_back;
} names;
static PyObject *getframe;

bool caller_init(void) {
    names.co_filename = PyUnicode_InternFromString("co_filename");
    names.f_back = PyUnicode_InternFromString("f_back");
    getframe = Py_XNewRef(PySys_GetObject("_getframe"));
    return names.co_filename && names.f_back && getframe;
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

PyObject *known_call_site(PyObject *roles, PyObject *sites, long skip) {
    PyObject *depth = PyLong_FromLong(skip);
    PyObject *frame = depth ? PyObject_CallFunctionObjArgs(getframe, depth, NULL) : NULL;
    Py_XDECREF(depth);
    if (!frame) {
        PyErr_Clear(); /* C++ has called our Python method, on a thread of its own. */
        return NULL;
    }
    PyObject *location = find_user_frame(&frame, roles);
    PyObject *site = location ? Py_XNewRef(PyDict_GetItemWithError(sites, location)) : NULL;
    Py_DECREF(frame);
    Py_XDECREF(location);
    return site;
}

static PyObject *known_site(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "known_site takes roles and sites");
    PyObject *site = known_call_site(args[0], args[1], 1);
    return site ? site : none_or_error();
}

PyMethodDef caller_functions[] = {
    METHOD("users_frame", users_frame, METH_FASTCALL),
    METHOD("known_site", known_site, METH_FASTCALL),
    {0},
};
