/* A SIGABRT handler that gives a Python thread a moment to write down what the rank was doing.
 *
 * Gloo aborts a rank, at times an innocent one, when the sizes in a call differ. The evidence is then only in
 * that process's memory. The handler does nothing but write to an eventfd and sleep, so it is signal-safe.
 */
#include "bindings.h"

#include <poll.h>
#include <signal.h>

enum stage { NO_ABORT, ABORTING, NOTICED, RELEASED };

static _Atomic int stage;
static _Atomic int wake_fd = -1; /* Stored last: it releases the three variables below. */
static pid_t owner;              /* A forked child has no thread that would answer. */
static uint64_t notice_timeout;
static uint64_t release_timeout;
static struct sigaction previous;
static bool is_installed;

static void await_release(int fd) {
    uint64_t one = 1;
    int expected = NO_ABORT;
    atomic_compare_exchange_strong(&stage, &expected, ABORTING); /* Another thread may have been first. */
    if (write(fd, &one, sizeof one) < 0) return;
    uint64_t began = clock_now();
    for (int now = LOAD(stage); now != RELEASED; now = LOAD(stage)) {
        /* If the aborting thread has the GIL, nobody ever notices. */
        if (clock_now() - began > (now == NOTICED ? release_timeout : notice_timeout)) return;
        poll(NULL, 0, 2);
    }
}

static void on_sigabrt(int number) {
    int saved_errno = errno;
    int fd = LOAD(wake_fd);
    if (fd >= 0 && getpid() == owner) await_release(fd);
    sigaction(SIGABRT, &previous, NULL);
    raise(SIGABRT); /* It is delivered when this handler returns. */
    errno = saved_errno;
}

static PyObject *delay_aborts(PyObject *module, PyObject *args) {
    int fd;
    unsigned long long until_noticed = 0;
    unsigned long long until_released = 0;
    if (!PyArg_ParseTuple(args, "i|KK", &fd, &until_noticed, &until_released)) return NULL;
    owner = getpid();
    notice_timeout = until_noticed;
    release_timeout = until_released;
    STORE(wake_fd, fd);
    if (fd >= 0 && !is_installed) {
        is_installed = true;
        struct sigaction action = {.sa_handler = on_sigabrt, .sa_flags = SA_ONSTACK};
        sigaction(SIGABRT, &action, &previous);
    }
    Py_RETURN_NONE;
}

static PyObject *notice_abort(PyObject *module, PyObject *unused) {
    int expected = ABORTING;
    atomic_compare_exchange_strong(&stage, &expected, NOTICED);
    return PyBool_FromLong(LOAD(stage) == NOTICED);
}

static PyObject *release_abort(PyObject *module, PyObject *unused) {
    STORE(stage, RELEASED);
    Py_RETURN_NONE;
}

PyMethodDef abort_functions[] = {
    METHOD("delay_aborts", delay_aborts, METH_VARARGS),
    METHOD("notice_abort", notice_abort, METH_NOARGS),
    METHOD("release_abort", release_abort, METH_NOARGS),
    {0},
};
