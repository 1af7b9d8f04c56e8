"""Waiting for a task that has ended takes no time."""

import threading

from waiting import until

from hangless.system._background import BackgroundTask


def test_the_wait_for_a_task_that_has_ended_already_returns():
    task = BackgroundTask(lambda sleep: "done")
    until(lambda: not task.is_running)
    task.wait(threading.TIMEOUT_MAX)
    assert task.result == "done"


def test_the_wait_for_a_task_that_goes_on_is_given_up():
    task = BackgroundTask(lambda sleep: sleep(threading.TIMEOUT_MAX))
    task.wait(0.01)
    assert task.is_running
    task.close()
