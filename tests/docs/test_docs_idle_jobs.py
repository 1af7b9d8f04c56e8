"""The page on idle jobs."""

import math
import queue
import threading
from datetime import timedelta

from doc_blocks import covers
from jobs import all_reduce
from snapshot_builder import Scene

import hangless
from hangless.diagnosis._idle import idle_warning
from hangless.record._snapshot import Frame, Thread

PAGE = "docs/how-to/find-an-idle-job.md"


@covers(PAGE, "no rank has made a call")
def test_the_sample_of_the_warning(block):
    frames = Frame("/home/me/train.py", 120, "main"), Frame("/home/me/data.py", 31, "read_shard")
    scene = Scene(4, description="dp").view(range(4), issued=39).done(range(4))
    job = scene.threads(range(4), main=Thread("MainThread", frames)).job()
    assert block.text == idle_warning(job, range(4), 30.0, math.inf) + "\n"


def serves(rank, block):
    requests = queue.SimpleQueue()
    requests.put("first")
    threading.Timer(3, requests.put, [None]).start()  # Long enough for a verdict, but for the grace.
    served = []
    block.run(hangless=hangless, timedelta=timedelta, requests=requests, serve=served.append)
    all_reduce()
    return served


@covers(PAGE, "waiting for a request")
def test_a_server_in_a_grace_is_not_idle(block, jobs):
    assert jobs.succeed(serves, 1, block, warn_after=1, idle_timeout=1) == [["first"]]
