"""Python's exceptions, whatever their text. Another family takes the place of those whose text it knows.

Sources: CPython's tracebacks and argparse; the excepthook in torch/distributed/distributed_c10d.py, which
from torch 2.3 puts the global rank before each line of an uncaught one; torch/distributed/checkpoint/api.py.
"""

from __future__ import annotations

import builtins
import re
from typing import NamedTuple

from hangless.importers import _calls as calls
from hangless.importers.logs._events import Chain, Event, Meaning, Process, Role, Weight
from hangless.importers.logs._facts import LogFacts
from hangless.importers.logs._message import CONTEXT_SIZE, Message
from hangless.importers.logs.formats._family import Family
from hangless.importers.logs.formats._host_memory import OUT_OF_HOST_MEMORY
from hangless.importers.logs.formats._raised import NAME, is_uncaught, was_survived
from hangless.record._snapshot import Frame
from hangless.record._verdict import Area, Cause

FAMILY = Family()

# The start of an exception's name. Only prefixes may come before it in its line.
_NAME_START = re.compile(rf"(?:^|^\s\s|[:|)\]\"]\s{{0,3}}|Z\s|\t)({NAME})$")
_WHOLE_NAME = re.compile(rf"({NAME})(?:: )?")
_RANK_BEFORE = re.compile(r"\[rank(\d{1,6})$")
_FRAME = re.compile(r'File\s+\\?"([^"\r\n]{1,300}?)\\?",\s+line\s+(\d{1,9}),\s+in\s+([^\s\\]{1,200})')
# When a checkpoint fails, every rank prints the failed rank's traceback under this heading.
_OF_ANOTHER_RANK = re.compile(r"call last\): \(RANK (\d{1,6})\)")
_CHECKPOINT_RANK = (
    "A checkpoint's error numbers ranks within its group, which is taken to hold the whole job."
)
# What a launcher raises when a rank has failed, and a line of NCCL's errors. Their own families read them.
_OF_ANOTHER_FAMILY = re.compile(
    r"ChildFailedError|SignalException|Process(?:Raised|Exited)Exception|CalledProcessError|^nccl"
)
# Exceptions that a rank gets because another has failed.
_OF_A_VICTIM = re.compile(
    r"Dist(?:Backend|Network|Store)?Error|CollectiveError|Rendezvous\w+Error|NCCL (?:comm|error|Error|op)|"
    r"third_party/gloo|gloo/transport|^RuntimeError: .*(?:by peer|Broken pipe)"
)
_OF_A_STOP = re.compile(r"SIGTERM|[Ss]ignal:? (?:15|Terminated|Interrupt|Hangup|Quit)")
# Exceptions that often come from the end of another process, or from the garbage that an aborted call leaves.
_OFTEN_SECONDARY = re.compile(
    r"Connection\w*Error|BrokenPipeError|EOFError|TimeoutError|UnpicklingError|Actor\w+Error|queue\.Empty|"
    r"by peer|exited unexpectedly|[Tt]imed? ?out|NCCL|[Gg]loo"
)
# How the texts of a victim's RuntimeError begin, with 0 for any number. A line may be cut off inside them.
_VICTIM_OPENINGS = (
    "Broken pipe",
    "Connection reset by peer",
    "DataLoader worker (pid 0) is killed by signal: Terminated",
    "DDP expects same model across all ranks",
    "Detected mismatch between collectives on ranks.",
    "Gloo connectFullMesh failed",
    "NCCL communicator was aborted",
    "ProcessGroupWrapper: Monitored Barrier",
    "Rank 0 failed to pass monitoredBarrier",
    "Rank 0 successfully reached monitoredBarrier",
    "Socket Timeout",
    "Stop_waiting response is expected",
    "Timed out",
)
_BAD_ARGUMENTS = ("AssertionError", "AttributeError", "TypeError", "ValueError")

_RAISED = Meaning(Role.FAULT, Cause.RAISED, Area.CODE)
_RAISED_FOR_ANY_REASON = Meaning(Role.FAULT, Cause.RAISED)
_BADLY_STARTED = Meaning(Role.FAULT, Cause.RAISED, Area.SETUP)
_PERHAPS_SECONDARY = Meaning(Role.FAULT, Cause.RAISED, weight=Weight.WEAK)
_UNCLEAR = Meaning(Role.UNCLEAR)
_FOLLOWED = Meaning(Role.FOLLOWED)
_INTERRUPTED = Meaning(Role.SIGNALLED)
_CONTEXT = Meaning(Role.CONTEXT)


class _Traceback(NamedTuple):
    frames: tuple[Frame, ...] = ()
    """Outermost first."""
    heading: str = ""


@FAMILY.reads(r"Error(?:: ?(?=\S)|:?(?=[\r\n]|$))", floods=True)
@FAMILY.reads(r"Exception(?:: ?(?=\S)|:?(?=[\r\n]|$))", floods=True)
def _exception(facts: LogFacts, message: Message) -> None:
    start = _NAME_START.search(message.prefix)
    word = message.found[0].partition(":")[0]
    if start and (start[1] or word == "Exception") and not was_survived(message):
        _note_exception(facts, message, start[1] + word)


@FAMILY.reads(r"\]: (?=(?:\w{1,60}\.){0,9}[A-Z]\w{0,60}(?::\x20|[\r\n]))", "Traceback", floods=True)
def _exception_of_another_name(facts: LogFacts, after_prefix: Message) -> None:
    """Such as StopIteration. Only its place, right below a traceback's last frame, shows it to be one."""
    found = _WHOLE_NAME.match(after_prefix.block.text, after_prefix.found.end())
    if not found or found[1].endswith(("Error", "Exception")):
        return
    if found[0] == found[1] and not hasattr(builtins, found[1]):  # The line may be cut off inside a name.
        return
    message = Message(after_prefix.block, found, after_prefix.line)
    own_lines = [line for line in message.before().splitlines()[:-1] if message.prefix in line]
    is_below_a_frame = own_lines and f"{message.prefix}  " in own_lines[-1]
    if not (is_uncaught(message) and is_below_a_frame and _traceback(message).frames):
        return
    if found[1] == "KeyboardInterrupt":
        facts.report(message, _INTERRUPTED, "was interrupted")
    else:
        _note_exception(facts, message, found[1])


def _note_exception(facts: LogFacts, message: Message, name: str) -> None:
    text = "" if "\n" in message.found[0] else message.rest.strip()
    frames, heading = _traceback(message)
    is_a_metric = not (frames or "." in name or hasattr(builtins, name)) and re.fullmatch(r"[\d.e+-]*", text)
    if is_a_metric or _OF_ANOTHER_FAMILY.search(name):
        return
    exception = f"{name}: {text}"[:300] if text else name
    meaning = _meaning_of(name, exception, frames)
    process = message.process
    other_rank = _OF_ANOTHER_RANK.search(heading)
    event = Event(
        meaning,
        Process(rank=int(other_rank[1])) if other_rank else process,
        f"raised {exception}",
        message.place,
        frames=frames,
        may_be_caught=not (is_uncaught(message) or _OF_A_VICTIM.search(exception)),
        assumption=_CHECKPOINT_RANK if other_rank and int(other_rank[1]) != process.rank else "",
    )
    facts.add_exception(event, event.place.offset + len(message.found[0]) + len(message.rest))


def _meaning_of(name: str, exception: str, frames: tuple[Frame, ...]) -> Meaning:
    if _OF_A_VICTIM.search(exception) or _OF_A_STOP.search(exception):
        return _FOLLOWED
    if name == "MemoryError" or name.endswith("ArrayMemoryError") or "Cannot allocate memory" in exception:
        return OUT_OF_HOST_MEMORY
    if name.endswith("CheckpointException") or _may_be_a_failed_call(name, exception, frames):
        return _UNCLEAR
    if _OFTEN_SECONDARY.search(exception) and name != "TypeError":
        return _PERHAPS_SECONDARY
    if name in ("ModuleNotFoundError", "ImportError", "PermissionError"):
        return _BADLY_STARTED
    return _RAISED_FOR_ANY_REASON if name.endswith(("OSError", "IOError", "NotFoundError")) else _RAISED


def _may_be_a_failed_call(name: str, exception: str, frames: tuple[Frame, ...]) -> bool:
    """Torch raises plain exceptions for a failed call too. We may not know their text, or have all of it."""
    if frames and frames[-1].file.endswith("distributed_c10d.py"):
        return name not in _BAD_ARGUMENTS
    if name != "RuntimeError":
        return False
    text = exception.partition(": ")[2]
    if text.startswith("[") and not re.match(r"\[enforce fail at (?![^\]]*(?:gloo|pair))[^\]]*\]", text):
        return True  # Gloo and c10d begin with a source file or a rank in brackets.
    opening = re.sub(r"\d+", "0", text)
    return any(known.startswith(opening) for known in _VICTIM_OPENINGS)


def _traceback(message: Message) -> _Traceback:
    """The traceback above an exception. Other ranks' lines may be mixed in."""
    if "File " not in message.before():
        return _Traceback()
    rank = message.process.rank
    frames: list[Frame] = []
    heading = ""
    for line in reversed(message.before(CONTEXT_SIZE).splitlines()[:-1]):
        if (f"[rank{rank}]: " not in line) if rank is not None else ("]: " in line and "[rank" in line):
            continue
        if "Traceback (most" in line:
            heading = line
            break
        if len(frames) < calls.MAX_STACK_DEPTH and (found := _FRAME.search(line)):
            frames.append(calls.make_frame(found[1], int(found[2]), found[3]))
    return _Traceback(tuple(reversed(frames)), heading)


@FAMILY.reads(r"\]: Traceback \(most", "Traceback", floods=True)
@FAMILY.reads(r"\]:\[E[\d\s]", "]:[E", floods=True)
def _start_of_an_error(facts: LogFacts, message: Message) -> None:
    """Such a rank is not silent, even if the rest of its error is lost or unknown."""
    if found := _RANK_BEFORE.search(message.line_start):
        facts.report(message, _CONTEXT, "began to report an error", Process(int(found[1]), task=message.task))


@FAMILY.reads(r"During handling of the above exception", floods=True)
@FAMILY.reads(r"The above exception was the direct cause", "direct", floods=True)
def _chain(facts: LogFacts, message: Message) -> None:
    if message.process.rank is not None and message.prefix.endswith("]: "):
        facts.add(
            Event(_CONTEXT, message.process, "raised one exception after another", message.place, Chain())
        )


@FAMILY.reads(r"\.py: error: (?=\S)", ".py:", floods=True)
def _bad_arguments(facts: LogFacts, message: Message) -> None:
    what = f"was started with bad arguments: {message.rest.strip()[:200]}"
    facts.add(Event(_BADLY_STARTED, message.process, what, message.place, may_be_caught=True))
