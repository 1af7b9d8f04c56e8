/* A SIGTERM handler that puts the end of the process off, until a Python thread ends it or a timer runs out.
 *
 * It stands in for the default action only, and Python does not know of it. The program runs on meanwhile, as
 * if the signal had been sent later. The timer needs no GIL, so the process ends even if that is never freed.
 */
#include "bindings.h"

#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/syscall.h>

/* Between two looks for a signal that the main thread cannot take. */
#define LOOK_INTERVAL_NS 200000000

static _Atomic pid_t owner; /* Stored last: it releases the variables below. A forked child has no timer. */
static _Atomic bool has_come;
static sem_t wake;
static int timer;
static bool resets_children;
static time_t first_limit;

/* These are system calls, since glibc before 2.34 has the functions in a library of their own. */
static int create_timer(void) {
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGTERM};
    return (int)syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer);
}

static void set_timer(int id, time_t seconds) {
    struct itimerspec once = {.it_value = {.tv_sec = seconds}};
    syscall(SYS_timer_settime, id, 0, &once, NULL);
}

static void on_sigterm(int number, siginfo_t *info, void *context);

/* Whether a library has put the handler back with signal(). The kernel then leaves its `info` unwritten. */
static bool lacks_info(const struct sigaction *action) {
    return action->sa_sigaction == on_sigterm && !(action->sa_flags & SA_SIGINFO);
}

/* A program that signals itself relies on ending there. A library that passes a signal on may give no info. */
static bool may_wait(const siginfo_t *info) {
    struct sigaction current;
    if (sigaction(SIGTERM, NULL, &current) < 0 || lacks_info(&current)) return false;
    pid_t self = getpid();
    return self == LOAD(owner) && info && info->si_code != SI_TIMER && info->si_pid != self;
}

static void on_sigterm(int number, siginfo_t *info, void *context) {
    int saved_errno = errno;
    if (!may_wait(info)) {
        signal(SIGTERM, SIG_DFL);
        raise(SIGTERM); /* It is delivered when this handler returns. */
    } else if (!atomic_exchange(&has_come, true)) {
        set_timer(timer, first_limit);
        sem_post(&wake);
    }
    errno = saved_errno;
}

static void restore_default(void) {
    struct sigaction current;
    if (sigaction(SIGTERM, NULL, &current) == 0 && current.sa_sigaction == on_sigterm) signal(SIGTERM, SIG_DFL);
}

/* The kernel leaves a handled signal to the main thread, even if that is in a wait which only a fatal signal
 * ends, as on NFS. A thread that unblocks the signal takes it over. */
static void take_pending_signal(void) {
    sigset_t only, before;
    sigemptyset(&only);
    sigaddset(&only, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &only, &before);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* For the same reason, the caller gets a timer that signals this very thread. Returns -1 if there is none. */
static int create_own_timer(void) {
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGTERM};
    event._sigev_un._tid = (pid_t)syscall(SYS_gettid);
    int id;
    return syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &id) < 0 ? -1 : id;
}

static void await_wake(void) {
    struct timespec until;
    do {
        take_pending_signal();
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_nsec += LOOK_INTERVAL_NS;
        until.tv_sec += until.tv_nsec / 1000000000;
        until.tv_nsec %= 1000000000;
    } while (sem_timedwait(&wake, &until) < 0 && (errno == EINTR || errno == ETIMEDOUT));
}

static PyObject *delay_sigterm(PyObject *module, PyObject *args) {
    int seconds;
    if (!PyArg_ParseTuple(args, "i", &seconds)) return NULL;
    if (LOAD(owner) != getpid()) {
        if (create_timer() < 0 || sem_init(&wake, 0, 0) < 0) return PyErr_SetFromErrno(PyExc_OSError);
        if (!resets_children) resets_children = pthread_atfork(NULL, NULL, restore_default) == 0;
        first_limit = seconds;
        STORE(has_come, false);
        STORE(owner, getpid());
    }
    if (LOAD(has_come)) Py_RETURN_NONE; /* Only one signal can be put off. Nothing would act on a later one. */
    struct sigaction current;
    if (sigaction(SIGTERM, NULL, &current) == 0 && (current.sa_handler == SIG_DFL || lacks_info(&current))) {
        struct sigaction action = {.sa_sigaction = on_sigterm};
        action.sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK;
        sigaction(SIGTERM, &action, NULL);
    }
    Py_RETURN_NONE;
}

static PyObject *await_sigterm(PyObject *module, PyObject *args) {
    int seconds;
    if (!PyArg_ParseTuple(args, "i", &seconds)) return NULL;
    int own_timer = -1;
    Py_BEGIN_ALLOW_THREADS;
    await_wake();
    if (LOAD(has_come) && (own_timer = create_own_timer()) >= 0) set_timer(own_timer, first_limit);
    Py_END_ALLOW_THREADS;
    if (!LOAD(has_come)) Py_RETURN_FALSE;
    set_timer(timer, seconds);
    if (own_timer >= 0) set_timer(own_timer, seconds);
    Py_RETURN_TRUE;
}

static PyObject *end_sigterm_delay(PyObject *module, PyObject *unused) {
    restore_default();
    if (LOAD(owner) == getpid()) sem_post(&wake);
    Py_RETURN_NONE;
}

static PyObject *has_sigterm_come(PyObject *module, PyObject *unused) {
    return PyBool_FromLong(LOAD(owner) == getpid() && LOAD(has_come));
}

PyMethodDef sigterm_functions[] = {
    METHOD("delay_sigterm", delay_sigterm, METH_VARARGS),
    METHOD("await_sigterm", await_sigterm, METH_VARARGS),
    METHOD("end_sigterm_delay", end_sigterm_delay, METH_NOARGS),
    METHOD("has_sigterm_come", has_sigterm_come, METH_NOARGS),
    {0},
};
