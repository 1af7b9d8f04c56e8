"""A forked child can take the process's locks, although a thread that it lacks held them at the fork."""

import contextlib
import os
import signal
import subprocess
import threading

import pytest
from waiting import LIMIT

from hangless.compat import _graphs, _nccl
from hangless.group import _work
from hangless.testing import _plant
from hangless.testing.processes import _fork_server

VARIABLE = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


def process_locks():
    return {
        "first use": _work._first_use_lock,
        "captures": _graphs.captures().lock,
        "environment": _nccl.environment._lock,
        "plant": _plant._lock,
        "fork server": _fork_server._lock,
    }


@contextlib.contextmanager
def held_by_another_thread(*blocks):
    inside, may_leave = threading.Event(), threading.Event()

    def hold():
        with contextlib.ExitStack() as stack:
            for block in blocks:
                stack.enter_context(block)
            inside.set()
            may_leave.wait(LIMIT)

    thread = threading.Thread(target=hold)
    thread.start()
    assert inside.wait(LIMIT)
    yield
    may_leave.set()
    thread.join()


def in_a_child(function):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(5)
            os.write(writer, repr(function()).encode())
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with os.fdopen(reader) as answer:
        return answer.read()


def still_locked():
    return [name for name, lock in process_locks().items() if not lock.acquire(blocking=False)]


def forks_while_locked(*_):
    with held_by_another_thread(*process_locks().values()):
        return in_a_child(still_locked)


def variable_in_c():
    return subprocess.check_output(["printenv", VARIABLE], text=True).strip()


def variable_around_a_new_backend():
    before = variable_in_c()
    with _nccl.environment.disarmed():
        inside = variable_in_c()
    return before, inside, variable_in_c()


def forks_while_a_backend_is_made(*_):
    os.environ[VARIABLE] = "2"
    with held_by_another_thread(_nccl.environment.disarmed()):
        return in_a_child(variable_around_a_new_backend)


@pytest.mark.parametrize(
    ("scenario", "expected"), [(forks_while_locked, []), (forks_while_a_backend_is_made, ("2", "0", "2"))]
)
def test_a_child_starts_afresh(jobs, scenario, expected):
    [outcome] = jobs.run(scenario, 1, timeout=None)
    assert outcome.value == repr(expected), outcome.output
