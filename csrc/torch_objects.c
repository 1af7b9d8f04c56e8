/* Reads torch's Python objects. See torch_objects.h. */
#include "torch_objects.h"

/* A tensor with no storage has its offset for an address. Real memory is seldom below this, so only a lower
 * address needs a closer look. engines/_views.py has the same constant. */
#define LOW_ADDRESS (1ull << 36)

/* What is used of DLPack's C exchange API, whose layout is fixed for a major version. */
#define DLPACK_MAJOR 1
#define DLPACK_CPU 1

typedef struct {
    char *data;
    int32_t device_type;
    int32_t device_index;
    int32_t depth;
    uint32_t dtype; /* Not used: it is the same for torch's uint4 as for uint8. */
    int64_t *shape; /* These two belong to the tensor, and are valid until other code runs. */
    int64_t *strides;
    uint64_t offset;
} dlpack_tensor;

typedef struct {
    uint32_t major;
    uint32_t minor;
    void *older_version;
    void *functions_for_owned_tensors[3];
    int (*describe)(void *object, dlpack_tensor *);
} dlpack_api;

torch_names names;

/* What `learn` was told. */
static struct {
    PyObject *tensor_type;
    attribute dtype; /* These three are those of a tensor. */
    attribute layout;
    attribute is_neg;
    PyObject *strided;
    PyObject *dtypes; /* The code and the item size of each real dtype. */
    PyObject *unset_timeout;
    PyObject *watchers;
    const dlpack_api *dlpack; /* NULL if torch has none that fits. Then no tensor is plain. */
} known;

bool torch_objects_init(void) {
    TORCH_NAMES(INTERN_NAME)
    return true;
}

static const dlpack_api *dlpack_api_in(PyObject *capsule) {
    const char *name = "dlpack_exchange_api";
    const dlpack_api *api = PyCapsule_IsValid(capsule, name) ? PyCapsule_GetPointer(capsule, name) : NULL;
    return api && api->major == DLPACK_MAJOR && api->describe ? api : NULL;
}

static PyObject *learn(PyObject *module, PyObject *args) {
    typeof(known) given;
    PyObject *capsule;
    if (!PyArg_ParseTuple(args, "OOOO!OO!", &given.tensor_type, &capsule, &given.strided, &PyDict_Type,
                          &given.dtypes, &given.unset_timeout, &PyTuple_Type, &given.watchers)) {
        return NULL;
    }
    if (!find_attribute(&given.dtype, given.tensor_type, "dtype") ||
        !find_attribute(&given.layout, given.tensor_type, "layout") ||
        !find_attribute(&given.is_neg, given.tensor_type, "is_neg")) {
        return NULL;
    }
    given.dlpack = dlpack_api_in(capsule);
    known = given;
    Py_INCREF(args); /* Never dropped: it keeps all the borrowed references valid. */
    Py_RETURN_NONE;
}

/* Python's `is`. It consumes the answer, which may be the NULL of an error. */
static bool is(PyObject *answer, PyObject *expected) {
    Py_XDECREF(answer);
    return answer == expected;
}

/* Python's `not`. It consumes the answer, and gives false for the NULL of an error. */
static bool is_false(PyObject *answer) {
    bool found = answer && PyObject_IsTrue(answer) == 0;
    Py_XDECREF(answer);
    return found;
}

bool is_exact_tensor(PyObject *object) { return (PyObject *)Py_TYPE(object) == known.tensor_type; }

static bool read_dtype(PyObject *tensor, plain_tensor *plain) {
    PyObject *dtype = read_attribute(&known.dtype, tensor);
    PyObject *found = dtype ? PyDict_GetItemWithError(known.dtypes, dtype) : NULL;
    Py_XDECREF(dtype);
    if (!found) return false;
    plain->dtype = (uint8_t)PyLong_AsLong(PyTuple_GetItem(found, 0));
    plain->itemsize = (uint8_t)PyLong_AsLong(PyTuple_GetItem(found, 1));
    return true;
}

/* False unless the tensor is contiguous and on the CPU. The item size has been read. */
static bool read_memory(PyObject *tensor, plain_tensor *plain) {
    dlpack_tensor described;
    if (known.dlpack->describe(tensor, &described)) {
        PyErr_Clear(); /* It is nested or on the meta device, for example. The checked call says which. */
        return false;
    }
    if (described.device_type != DLPACK_CPU) return false;
    int64_t elements = 1;
    for (int d = described.depth - 1; d >= 0; d--) {
        if (described.shape[d] != 1 && described.strides[d] != elements) return false;
        elements *= described.shape[d];
    }
    plain->base = (char *)((uintptr_t)described.data + described.offset);
    plain->bytes = (size_t)elements * plain->itemsize;
    plain->rows = described.depth ? (size_t)described.shape[0] : 0;
    return true;
}

bool read_plain_tensor(PyObject *tensor, plain_tensor *plain) {
    /* The layout comes first because DLPack refuses a sparse tensor with a C++ exception, which is slow. */
    if (!known.dlpack || !is_exact_tensor(tensor) || !read_dtype(tensor, plain) ||
        !is(read_attribute(&known.layout, tensor), known.strided) ||
        !is(PyObject_CallFunctionObjArgs(known.is_neg.descriptor, tensor, NULL), Py_False) ||
        !read_memory(tensor, plain)) {
        return false;
    }
    /* A low address is real memory if it is not 0 and there is no offset that could account for it. */
    uintptr_t address = (uintptr_t)plain->base;
    return address >= LOW_ADDRESS || (address && is_false(call_method(tensor, names.storage_offset)));
}

bool is_unwatched(void) {
    for (Py_ssize_t i = PyTuple_Size(known.watchers) - 1; i >= 0; i--) {
        if (!is_false(PyObject_CallNoArgs(PyTuple_GetItem(known.watchers, i)))) return false;
    }
    return true;
}

bool has_no_timeout(PyObject *options) {
    PyObject *timeout = PyObject_GetAttr(options, names.timeout);
    bool unset = timeout && PyObject_RichCompareBool(timeout, known.unset_timeout, Py_EQ) == 1;
    Py_XDECREF(timeout);
    return unset;
}

PyMethodDef torch_object_functions[] = {
    METHOD("learn", learn, METH_VARARGS),
    {0},
};
