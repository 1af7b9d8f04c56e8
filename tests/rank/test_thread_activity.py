"""Whether a thread that stays at one line is said to move."""

import contextlib
import hashlib
import os
import signal
import subprocess
import sys
import threading
import time

from hangless.rank.process._stacks import take_stacks

HOG = "import os; parent = os.getppid(); print(flush=True)\nwhile os.getppid() == parent: pass"


@contextlib.contextmanager
def starved(thread):
    core = {min(os.sched_getaffinity(0))}
    with subprocess.Popen([sys.executable, "-c", HOG], stdout=subprocess.PIPE) as hog:
        try:
            os.sched_setaffinity(hog.pid, core)
            hog.stdout.readline()
            os.sched_setaffinity(thread, core)
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
            yield
        finally:
            hog.kill()


def watch_the_main_thread(condition):
    while sys._current_frames()[threading.main_thread().ident].f_code is not compute.__code__:
        time.sleep(0.01)
    with starved(os.getpid()) if condition == "starved" else contextlib.nullcontext():
        answers = []
        while len(answers) < 4 or (condition != "starved" and set(answers) == {None}):
            answers.append(take_stacks((), lambda thread: thread is threading.current_thread()).moving)
    print(*answers, flush=True)
    os._exit(0)


def compute():
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)  # Without the GIL, for minutes.


def answers_about_a_busy_thread(condition):
    run = subprocess.run([sys.executable, __file__, condition], capture_output=True, text=True, timeout=60)
    assert run.stdout, run.stderr
    return set(run.stdout.split())


def test_a_thread_that_gets_no_processor_is_not_called_still():
    assert answers_about_a_busy_thread("starved") <= {"True", "None"}


def test_the_main_thread_of_a_fork_is_seen_to_move():
    assert answers_about_a_busy_thread("forked") - {"None"} == {"True"}


if __name__ == "__main__":
    if sys.argv[1] == "forked" and os.fork():
        os.wait()
    else:
        signal.alarm(60)
        threading.Thread(target=watch_the_main_thread, args=sys.argv[1:]).start()
        compute()
