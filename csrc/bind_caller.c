/* Finds the user's line on the calling thread's stack. In Python, that costs more than a small transfer does.
 *
 * Several functions here are a chain of steps, in which each is skipped if the one before gave NULL. That
 * leaves one place to drop the references.
 */
#include "bindings.h"

#define REMEMBERED_LINES 256

static PyObject *getframe;
static attribute co_filename;
static attribute f_back;
static attribute f_lasti;

/* The location that was last worked out for an instruction. Python finds an instruction's line by reading a
 * table from the function's start, which is slow in a long one. The GIL guards these. */
static struct remembered_line {
    PyObject *code; /* An owned reference, so that no other code can get its address. */
    long instruction;
    long passed;
    PyObject *location;
} remembered_lines[REMEMBERED_LINES];

bool caller_init(void) {
    getframe = Py_XNewRef(PySys_GetObject("_getframe"));
    PyObject *types = getframe ? PyImport_ImportModule("types") : NULL;
    PyObject *code = types ? PyObject_GetAttrString(types, "CodeType") : NULL;
    PyObject *frame = code ? PyObject_GetAttrString(types, "FrameType") : NULL;
    bool found = frame && find_attribute(&co_filename, code, "co_filename") &&
                 find_attribute(&f_back, frame, "f_back") && find_attribute(&f_lasti, frame, "f_lasti");
    Py_XDECREF(types);
    Py_XDECREF(code);
    Py_XDECREF(frame);
    return found;
}

/* A borrowed reference, which the frame keeps valid. */
static PyObject *code_of(PyObject *frame) {
    PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
    Py_DECREF(code);
    return code;
}

/* The bits that `roles` has for the code's file, or -1 with an exception. */
static long role_of(PyObject *code, PyObject *roles) {
    PyObject *file = read_attribute(&co_filename, code);
    PyObject *role = file ? Py_XNewRef(PyDict_GetItemWithError(roles, file)) : NULL;
    if (!role && !PyErr_Occurred()) role = PyObject_GetItem(roles, file); /* This calls `__missing__`. */
    long bits = role ? PyLong_AsLong(role) : -1;
    Py_XDECREF(file);
    Py_XDECREF(role);
    return bits;
}

/* A new reference to a tuple of the frame's file, its line and `passed`. */
static PyObject *location_of(PyObject *frame, long passed) {
    PyObject *code = code_of(frame);
    PyObject *number = read_attribute(&f_lasti, frame);
    if (!number) return NULL;
    long instruction = PyLong_AsLong(number);
    Py_DECREF(number);
    uint64_t hash = mix((uintptr_t)code, (uint64_t)instruction);
    struct remembered_line *slot = &remembered_lines[hash % REMEMBERED_LINES];
    if (slot->code == code && slot->instruction == instruction && slot->passed == passed) {
        return Py_NewRef(slot->location);
    }
    /* Before the tuple is made: that can let the frame move on, if it is another thread's. */
    int line = PyFrame_GetLineNumber((PyFrameObject *)frame);
    PyObject *location = Py_BuildValue("Nil", read_attribute(&co_filename, code), line, passed);
    if (!location) return NULL;
    struct remembered_line replaced = *slot;
    *slot = (struct remembered_line){Py_NewRef(code), instruction, passed, Py_NewRef(location)};
    Py_XDECREF(replaced.code); /* Last: freeing it can run any code, which may use this slot. */
    Py_XDECREF(replaced.location);
    return location;
}

/* Moves the owned reference `*frame` outward to the first frame whose file `roles` maps to 0. Other files map
 * to bits. If there is no such frame, as on a library's thread, it moves to the innermost one with the
 * highest bits. Returns the file, the line, and the bits passed. */
static PyObject *find_user_frame(PyObject **frame, PyObject *roles, const void *callers[CALLERS]) {
    PyObject *highest = NULL;
    long highest_bits = 0;
    long passed = 0;
    for (int depth = 0;; depth++) {
        PyObject *code = code_of(*frame);
        if (depth < CALLERS) callers[depth] = code;
        long bits = role_of(code, roles);
        PyObject *caller = bits > 0 ? read_attribute(&f_back, *frame) : NULL;
        if (!caller) { /* The frame has been found, or there is an error. */
            Py_XDECREF(highest);
            return bits == 0 ? location_of(*frame, passed) : NULL;
        }
        passed |= bits;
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
            return location_of(*frame, passed);
        }
    }
}

static PyObject *users_frame(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "users_frame takes a frame and roles");
    PyObject *frame = Py_NewRef(args[0]);
    const void *callers[CALLERS];
    PyObject *location = find_user_frame(&frame, args[1], callers);
    PyObject *found = location ? PyTuple_Pack(2, frame, location) : NULL;
    Py_DECREF(frame);
    Py_XDECREF(location);
    return found;
}

PyObject *known_call_site(PyObject *roles, PyObject *sites, long skip, const void *callers[CALLERS]) {
    PyObject *depth = PyLong_FromLong(skip);
    PyObject *frame = depth ? PyObject_CallFunctionObjArgs(getframe, depth, NULL) : NULL;
    Py_XDECREF(depth);
    if (!frame) {
        PyErr_Clear(); /* C++ has called our Python method, on a thread of its own. */
        return NULL;
    }
    PyObject *location = find_user_frame(&frame, roles, callers);
    PyObject *site = location ? Py_XNewRef(PyDict_GetItemWithError(sites, location)) : NULL;
    Py_DECREF(frame);
    Py_XDECREF(location);
    return site;
}

static PyObject *known_site(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "known_site takes roles and sites");
    const void *callers[CALLERS];
    PyObject *site = known_call_site(args[0], args[1], 1, callers);
    return site ? site : none_or_error();
}

PyMethodDef caller_functions[] = {
    METHOD("users_frame", users_frame, METH_FASTCALL),
    METHOD("known_site", known_site, METH_FASTCALL),
    {0},
};
