"""Events for the tests of `hangless offenders`."""

import itertools
from datetime import datetime, timedelta, timezone

from hangless.record._events import FORMAT, VERSION, Event, EventKind, encode_event
from hangless.record._verdict import Area, Cause

_START = datetime.now(timezone.utc).replace(microsecond=0) - timedelta(hours=1)
_numbers = itertools.count()


def verdict(*hosts, cause="raised", points_to="hardware", kind="verdict", **fields):
    """By default a fault of the hardware in a job of its own, later than all that were made before."""
    number = next(_numbers)
    defaults = {
        "id": f"{number:032x}",
        "time": _START + timedelta(milliseconds=number),
        "job": f"20260304-021109-{number:08x}",
        "written_on": "writer",
        "summary": f"summary {number}",
        "message": f"summary {number}\n\n  More text.",
        "culprits": tuple(range(len(hosts))),
        "hosts": hosts,
    }
    area = points_to and Area(points_to)
    return Event(
        FORMAT, VERSION, kind=EventKind(kind), cause=Cause(cause), points_to=area, **(defaults | fields)
    )


def as_lines(*events):
    return b"".join(map(encode_event, events))
