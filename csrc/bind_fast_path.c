/* `_native.FastPath`: checks and issues the common calls on plain tensors, with no Python code in between.
 *
 * One function serves all kinds of call. What differs between them is a row of the table in
 * engines/_fast_path.py. Nothing here reports a mistake in a call: it declines, having changed nothing, and
 * Python then checks the call in full.
 *
 * The functions that return false to decline may also have set an exception.
 */
#include "torch_objects.h"

/* Our own Python frames above `issue`: `CallRunner._run_fast`, and the method that called it. */
#define OWN_FRAMES 2
#define ABSENT_FIELD (-1)
/* The timeout of a call that has none of its own. */
#define UNSET_TIMEOUT (-1)

/* The values of these two enums are those of the classes in engines/_fast_path.py. */
enum passing { ABSENT, BARE, IN_LIST, ONE_PER_RANK };
enum role { INPUT, OUTPUT, INPUT_ON_ROOT };

/* One tensor argument of a call. */
typedef struct {
    int passing;
    int role;
    int has_blocks; /* Its tensor holds a block for each rank, and not just one. */
} operand;

/* Where the C++ value of torch's options keeps each field, or ABSENT_FIELD. */
typedef struct {
    int timeout;   /* An int64_t of milliseconds. */
    int is_async;  /* A bool. */
    int reduce_op; /* A uint8_t. */
    int root;      /* An int64_t. */
} option_offsets;

typedef struct {
    int kind;
    PyObject *options_type; /* None for a send or a receive, which have no options. */
    option_offsets offsets;
    int has_peer;
    PyObject *blocking_callers[CALLERS]; /* Code objects, or NULL. */
    operand operands[2];
} form;

typedef struct {
    PyObject_HEAD
    PyObject *arguments; /* Those of the constructor. They keep the borrowed references below valid. */
    PyObject *comm;
    int rank;
    int size;
    PyObject *find_site; /* Gives the `CallSite` of any line. */
    PyObject *roles;     /* These two give that of a known line faster. None if all frames must be seen. */
    PyObject *sites;
    int compares_sites;
    Py_ssize_t form_count;
    form *forms;
} FastPathObject;

/* The arguments of `issue`. A send or a receive has its peer in the place of the options. */
enum argument { FORM, FIRST_OPERAND, SECOND_OPERAND, OPTIONS, TAG, TIMEOUT, ARGUMENTS };
/* `CallSite`, in rank/_call_sites.py, is read by position. */
enum site_field { SITE_NUMBER, SITE_HASH };

static bool parse_form(PyObject *row, form *form) {
    operand *first = &form->operands[0];
    operand *second = &form->operands[1];
    PyObject *offsets;
    PyObject *callers;
    option_offsets *at = &form->offsets;
    *at = (option_offsets){ABSENT_FIELD, ABSENT_FIELD, ABSENT_FIELD, ABSENT_FIELD};
    if (!PyArg_ParseTuple(row, "iOOpO(iip)(iip)", &form->kind, &form->options_type, &offsets, &form->has_peer,
                          &callers, &first->passing, &first->role, &first->has_blocks, &second->passing,
                          &second->role, &second->has_blocks)) {
        return false;
    }
    if (offsets != Py_None &&
        !PyArg_ParseTuple(offsets, "iiii", &at->timeout, &at->is_async, &at->reduce_op, &at->root)) {
        return false;
    }
    return callers == Py_None ||
           PyArg_ParseTuple(callers, "OO", &form->blocking_callers[0], &form->blocking_callers[1]);
}

static bool reduces(const form *form) { return form->offsets.reduce_op != ABSENT_FIELD; }

static PyObject *fast_path_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    FastPathObject *self = (FastPathObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->arguments = Py_NewRef(args);
    PyObject *rows;
    bool ok = PyArg_ParseTuple(args, "O!OiiOOOp", &PyTuple_Type, &rows, &self->comm, &self->rank, &self->size,
                               &self->find_site, &self->roles, &self->sites, &self->compares_sites);
    if (ok) {
        self->form_count = PyTuple_Size(rows);
        self->forms = calloc((size_t)self->form_count, sizeof(form));
        if (!self->forms) ok = PyErr_NoMemory();
    }
    for (Py_ssize_t i = 0; ok && i < self->form_count; i++) {
        ok = parse_form(PyTuple_GetItem(rows, i), &self->forms[i]);
    }
    if (!ok) Py_CLEAR(self);
    return (PyObject *)self;
}

/* Reading the call. */

/* The value of an int from 0 to 2^63 - 1. Negative for anything else. */
static long long whole_number(PyObject *object) {
    int overflow;
    return PyLong_CheckExact(object) ? PyLong_AsLongLongAndOverflow(object, &overflow) : -1;
}

static bool set_peer(const FastPathObject *self, call *call, long long peer) {
    call->peer = (int32_t)peer;
    return peer >= 0 && peer < self->size;
}

/* Reads torch's options straight from their C++ value. compat/_option_offsets.py has found its layout. */
static bool read_options(const FastPathObject *self, const form *form, PyObject *options, call *call,
                         bool *blocking) {
    const option_offsets *at = &form->offsets;
    if ((PyObject *)Py_TYPE(options) != form->options_type) return false;
    if (at->timeout == ABSENT_FIELD || at->is_async == ABSENT_FIELD) return false;
    const char *value = *(const char **)(options + 1); /* It follows Python's header. */
    if (!value) return false; /* `__init__` has not run. */
    if (*(const int64_t *)(value + at->timeout) != UNSET_TIMEOUT) return false;
    *blocking = !value[at->is_async];
    if (reduces(form)) call->reduce_op = (uint8_t)value[at->reduce_op];
    if (call->reduce_op == OP_PREMUL_SUM) return false; /* It has a factor. */
    return at->root == ABSENT_FIELD || set_peer(self, call, *(const int64_t *)(value + at->root));
}

/* Fills in all that does not depend on the tensors or the user's line. */
static bool read_settings(const FastPathObject *self, const form *form, PyObject *const *args, call *call,
                          bool *blocking) {
    call->kind = (uint8_t)form->kind;
    call->peer = NO_PEER;
    call->timeout = PyLong_AsUnsignedLongLongMask(args[TIMEOUT]);
    call->tag = whole_number(args[TAG]);
    if (call->tag < 0) return false;
    if (form->has_peer) return set_peer(self, call, whole_number(args[OPTIONS]));
    return form->options_type == Py_None || read_options(self, form, args[OPTIONS], call, blocking);
}

static Py_ssize_t tensor_count(const FastPathObject *self, const operand *operand) {
    return operand->passing == ABSENT ? 0 : operand->passing == ONE_PER_RANK ? self->size : 1;
}

static bool is_list_of(PyObject *object, Py_ssize_t length) {
    return PyList_CheckExact(object) && PyList_Size(object) == length;
}

/* Takes the call's tensors out of torch's lists, which another thread could change, into a new tuple. */
static PyObject *tensors_of(const FastPathObject *self, const form *form, PyObject *const *args) {
    Py_ssize_t total = tensor_count(self, &form->operands[0]) + tensor_count(self, &form->operands[1]);
    PyObject *tensors = PyTuple_New(total);
    Py_ssize_t taken = 0;
    for (int i = 0; tensors && i < 2; i++) {
        int passing = form->operands[i].passing;
        Py_ssize_t count = tensor_count(self, &form->operands[i]);
        PyObject *given = args[FIRST_OPERAND + i];
        if (passing == ONE_PER_RANK && is_list_of(given, 1)) given = PyList_GetItem(given, 0);
        if (passing >= IN_LIST && !is_list_of(given, count)) Py_CLEAR(tensors);
        for (Py_ssize_t k = 0; tensors && k < count; k++) {
            PyTuple_SetItem(tensors, taken++, Py_NewRef(passing == BARE ? given : PyList_GetItem(given, k)));
        }
    }
    return tensors;
}

/* Fills in the call's dtype and views. All tensors must be plain, of one dtype, and made of equal blocks. */
static bool read_tensors(const FastPathObject *self, const form *form, PyObject *tensors, op *op) {
    call *call = &op->entry.call;
    size_t block_bytes = 0;
    Py_ssize_t taken = 0;
    call->itemsize = 1; /* That of a barrier. */
    for (const operand *operand = form->operands; taken < PyTuple_Size(tensors); operand++) {
        bool is_input = operand->role == INPUT_ON_ROOT ? call->peer == self->rank : operand->role == INPUT;
        view *view = is_input ? &op->input : &op->output;
        size_t count = (size_t)tensor_count(self, operand);
        size_t blocks = operand->has_blocks ? (size_t)self->size : 1;
        if (!view_make_room(view, count)) return PyErr_NoMemory();
        for (size_t i = 0; i < count; i++, taken++) {
            plain_tensor tensor;
            if (!read_plain_tensor(PyTuple_GetItem(tensors, taken), &tensor)) return false;
            if (taken == 0) {
                call->dtype = tensor.dtype;
                call->itemsize = tensor.itemsize;
                block_bytes = tensor.bytes / tensor.itemsize / blocks * tensor.itemsize;
            }
            if (tensor.dtype != call->dtype || tensor.bytes != blocks * block_bytes) return false;
            /* An all-to-all splits the first dimension, and not just the elements. */
            if (form->kind == KIND_ALL_TO_ALL && (!tensor.rows || tensor.rows % blocks)) return false;
            view->pieces[i] = (piece){.base = tensor.base, .start = view->bytes, .bytes = tensor.bytes};
            view->bytes += tensor.bytes;
        }
    }
    reduction loops;
    return !reduces(form) || reduction_for(&loops, call->dtype, call->reduce_op);
}

/* A new reference to the `CallSite` of the user's line, whose number and hash it also puts in the call.
 * It makes a send or a receive blocking if torch is about to wait for it, which saves making a handle. */
static PyObject *read_site(const FastPathObject *self, const form *form, op *op, bool *blocking) {
    const void *callers[CALLERS] = {0};
    PyObject *site = NULL;
    if (self->sites != Py_None) site = known_call_site(self->roles, self->sites, OWN_FRAMES, callers);
    if (form->blocking_callers[0]) *blocking = !memcmp(callers, form->blocking_callers, sizeof callers);
    if (!site && !PyErr_Occurred()) site = PyObject_CallNoArgs(self->find_site);
    if (!site) return NULL;
    op->entry.call.site = (uint32_t)PyLong_AsLong(PyTuple_GetItem(site, SITE_NUMBER));
    if (self->compares_sites && reduces(form)) {
        op->fingerprint.site = (uint32_t)PyLong_AsLong(PyTuple_GetItem(site, SITE_HASH));
    }
    return site;
}

/* Issuing it. */

/* The `View` of _native.pyi for a view whose pieces are contiguous. */
static PyObject *python_view(const view *view) {
    if (!view->count) Py_RETURN_NONE;
    if (view->count == 1) return Py_BuildValue("Nn", PyLong_FromVoidPtr(view->only.base), view->bytes);
    PyObject *pieces = PyList_New((Py_ssize_t)view->count);
    for (size_t i = 0; pieces && i < view->count; i++) {
        const piece *piece = &view->pieces[i];
        PyObject *item = Py_BuildValue("Nn", PyLong_FromVoidPtr(piece->base), piece->bytes);
        if (!item || PyList_SetItem(pieces, (Py_ssize_t)i, item) < 0) Py_CLEAR(pieces);
    }
    return pieces;
}

/* Hands the call to a communicator that is written in Python, as the one between hosts is. */
static PyObject *issue_in_python(PyObject *comm, const op *op, bool blocking, PyObject *tensors) {
    const call *call = &op->entry.call;
    PyObject *input = python_view(&op->input);
    PyObject *output = input ? python_view(&op->output) : NULL;
    PyObject *issued = NULL;
    if (output) {
        issued = PyObject_CallMethod(comm, "issue", "(OIIK)(BBBBdiLi)OOO", blocking ? Py_True : Py_False,
                                     call->site, op->fingerprint.site, call->timeout, call->kind, call->dtype,
                                     call->itemsize, call->reduce_op, op->weight, call->peer, call->tag, 0,
                                     input, output, tensors);
    }
    Py_XDECREF(input);
    Py_XDECREF(output);
    return issued;
}

/* What `issue` returns for a call that needs a handle or has failed. */
static PyObject *describe_issued(const FastPathObject *self, const form *form, PyObject *issued,
                                 bool blocking, PyObject *tensors, PyObject *site) {
    PyObject *results = PyTuple_GetSlice(tensors, 0, tensor_count(self, &form->operands[0]));
    if (!results) return NULL;
    PyObject *described = PyTuple_Pack(4, issued, blocking ? Py_True : Py_False, results, site);
    Py_DECREF(results);
    return described;
}

/* Reads the call into `op`, and issues it. `native` is the object that holds `op`, if the communicator is the
 * native one. NULL with no exception if the call is declined. */
static PyObject *read_and_issue(const FastPathObject *self, const form *form, PyObject *const *args, op *op,
                                OpObject *native) {
    bool blocking = false;
    op->weight = 1;
    if (!is_unwatched() || !read_settings(self, form, args, &op->entry.call, &blocking)) return NULL;
    PyObject *tensors = tensors_of(self, form, args);
    bool are_plain = tensors && read_tensors(self, form, tensors, op);
    PyObject *site = are_plain ? read_site(self, form, op, &blocking) : NULL;
    PyObject *issued = NULL;
    PyObject *result = NULL;
    if (site && !native) {
        issued = issue_in_python(self->comm, op, blocking, tensors);
    } else if (site && op_start(native, NULL, NULL, blocking, tensors)) {
        issued = Py_NewRef((PyObject *)native);
    }
    if (issued && native && blocking && LOAD(op->state) == STATE_DONE) {
        result = Py_NewRef(Py_True);
    } else if (issued) {
        result = describe_issued(self, form, issued, blocking, tensors, site);
    }
    Py_XDECREF(issued);
    Py_XDECREF(site);
    Py_XDECREF(tensors);
    return result;
}

static PyObject *issue(FastPathObject *self, PyObject *const *args, Py_ssize_t count) {
    long long row = count == ARGUMENTS ? whole_number(args[FORM]) : -1;
    if (row < 0 || row >= self->form_count) {
        return PyErr_Format(PyExc_TypeError, "these are not the arguments of issue");
    }
    PyObject *result;
    if (Py_TYPE(self->comm) == comm_type) {
        OpObject *native = op_new((CommObject *)self->comm);
        result = native ? read_and_issue(self, &self->forms[row], args, &native->op, native) : NULL;
        Py_XDECREF((PyObject *)native);
    } else {
        op description = {0};
        result = read_and_issue(self, &self->forms[row], args, &description, NULL);
        op_free(&description);
    }
    return result ? result : none_or_error();
}

/* What the arguments refer to can lead back to the group that holds this object. */
static int fast_path_traverse(FastPathObject *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->arguments);
    return 0;
}

static void fast_path_dealloc(FastPathObject *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyObject_GC_UnTrack(self);
    free(self->forms);
    Py_XDECREF(self->arguments);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {
    METHOD("issue", issue, METH_FASTCALL),
    {0},
};

PyType_Spec fast_path_spec = {
    .name = "hangless._native.FastPath",
    .basicsize = sizeof(FastPathObject),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .slots =
        (PyType_Slot[]){
            {Py_tp_new, fast_path_new},
            {Py_tp_traverse, fast_path_traverse},
            {Py_tp_dealloc, fast_path_dealloc},
            {Py_tp_methods, methods},
            {0},
        },
};
