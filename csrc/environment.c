/* Changes environment variables while other threads may be reading them.
 *
 * `setenv` may free the array that a `getenv` on another thread is walking, and `unsetenv` shifts it. NCCL's
 * threads read variables at any time. So this builds a new array, switches to it in one store, and frees
 * nothing. The GIL keeps Python's other threads from making a change that would be lost.
 */
#include "bindings.h"

#include <stdlib.h>
#include <string.h>

extern char **environ;

static bool is_among(const char *entry, PyObject *names) {
    for (Py_ssize_t i = 0; i < PyList_Size(names); i++) {
        const char *name = PyBytes_AsString(PyList_GetItem(names, i));
        size_t length = strlen(name);
        if (strncmp(entry, name, length) == 0 && entry[length] == '=') return true;
    }
    return false;
}

static bool has_only_bytes(PyObject *list) {
    for (Py_ssize_t i = 0; i < PyList_Size(list); i++) {
        if (!PyBytes_AsString(PyList_GetItem(list, i))) return false;
    }
    return true;
}

static PyObject *replace_variables(PyObject *module, PyObject *args) {
    PyObject *names;
    PyObject *entries;
    if (!PyArg_ParseTuple(args, "O!O!", &PyList_Type, &names, &PyList_Type, &entries)) return NULL;
    if (!has_only_bytes(names) || !has_only_bytes(entries)) return NULL;
    /* First, since making a list can start the garbage collector, and so let other threads run. */
    PyObject *removed = PyList_New(0);
    if (!removed) return NULL;
    size_t count = 0;
    while (environ && environ[count]) count++;
    char **fresh = calloc(count + (size_t)PyList_Size(entries) + 1, sizeof *fresh);
    if (!fresh) goto out_of_memory;
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (!is_among(environ[i], names)) {
            fresh[kept++] = environ[i];
            continue;
        }
        PyObject *entry = PyBytes_FromString(environ[i]);
        int status = entry ? PyList_Append(removed, entry) : -1;
        Py_XDECREF(entry);
        if (status < 0) goto out_of_memory;
    }
    for (Py_ssize_t i = 0; i < PyList_Size(entries); i++) {
        fresh[kept] = strdup(PyBytes_AsString(PyList_GetItem(entries, i)));
        if (!fresh[kept++]) goto out_of_memory;
    }
    __atomic_store_n(&environ, fresh, __ATOMIC_RELEASE);
    return removed;

out_of_memory:
    free(fresh);
    Py_DECREF(removed);
    return PyErr_NoMemory();
}

PyMethodDef environment_functions[] = {
    METHOD("replace_variables", replace_variables, METH_VARARGS),
    {0},
};
