"""The mark for tests in which py-spy must attach to a process."""

import subprocess

import pytest

from hangless.monitor.local._stack_dump import find_py_spy


def _may_trace():
    with subprocess.Popen(["sleep", "10"]) as child:
        answer = subprocess.run([find_py_spy(), "dump", "--pid", str(child.pid)], capture_output=True)
        child.kill()
    return b"Permission" not in answer.stderr


needs_ptrace = pytest.mark.skipif(not find_py_spy() or not _may_trace(), reason="py-spy may not attach")
