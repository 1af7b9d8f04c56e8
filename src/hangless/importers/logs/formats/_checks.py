"""Torch's own checks, in which the rank that raises reports on other ranks.

Sources, in torch/csrc/distributed/c10d/: ProcessGroupGloo.cpp for `monitored_barrier`,
ProcessGroupWrapper.cpp for the fingerprints of TORCH_DISTRIBUTED_DEBUG=DETAIL, and reducer.cpp for DDP. All
ranks in these messages are numbered within the group.
"""

from __future__ import annotations

import re

from hangless.importers import _calls as calls
from hangless.importers.logs._events import Absence, Comparison, Event, Meaning, Role
from hangless.importers.logs._facts import LogFacts
from hangless.importers.logs._message import Message
from hangless.importers.logs.formats._family import RANK, Family
from hangless.record._verdict import Area, Cause

FAMILY = Family()

_TIMED_OUT = Meaning(Role.TIMED_OUT)
_GARBAGE = Meaning(Role.FOLLOWED)
_CALLS_DIFFER = Meaning(
    Role.COMPARED,
    Cause.MISMATCH,
    Area.CODE,
    "Look for a branch that only some ranks took, or for uneven data.",
)
_BUILD_ONE_MODEL = "Build the same model on every rank before you wrap it in DDP."
_MODELS_DIFFER = Meaning(
    Role.COMPARED,
    Cause.MISMATCH,
    Area.CODE,
    f"{_BUILD_ONE_MODEL} A count that makes no sense comes from a collective that failed.",
)
# Every rank that differs from rank 0 raises this, so the one that raises need not be the odd one.
_SHAPES_DIFFER = Meaning(Role.JOB_FAULT, Cause.MISMATCH, Area.CODE, _BUILD_ONE_MODEL)
_BARRIER = "monitored_barrier"
# The pattern of a fingerprint ends before its device types, which hold brackets of their own.
_FINGERPRINT = r"CollectiveFingerPrint\((?P<{}>[^()]{{0,400}}?)(?:\)|, TensorDeviceTypes)"


def _report_barrier(facts: LogFacts, message: Message, reporter: int, absent: tuple[int, ...]) -> None:
    detail = Absence(reporter, absent, _BARRIER)
    facts.add(Event(_TIMED_OUT, message.process, f"timed out in {_BARRIER}", message.place, detail))


@FAMILY.reads(
    rf"Ranks? (?P<ranks>{RANK}(?:, {RANK}){{0,999}}) failed to pass monitoredBarrier", "monitoredBarrier"
)
def _barrier_missed(facts: LogFacts, message: Message) -> None:
    _report_barrier(facts, message, 0, tuple(int(rank) for rank in message.found["ranks"].split(",")))


@FAMILY.reads(
    rf"Rank (?P<rank>{RANK}) (?:successfully reached|timed out in) monitoredBarrier", "monitoredBarrier"
)
def _barrier_reached(facts: LogFacts, message: Message) -> None:
    _report_barrier(facts, message, int(message.found["rank"]), ())


def _described(fingerprint: str) -> str:
    """As in "all_reduce float32[768], operation 260"."""
    fields = dict(
        re.findall(r"(SequenceNumber|OpType|TensorShape|TensorDtypes)=(\d+|\[.*?\]|\w+)", fingerprint)
    )
    op = fields.get("OpType", "")
    kind = calls.kind_of(op)
    dtype = fields.get("TensorDtypes", "").strip("[]")
    tensor = (calls.dtype_of(dtype)[0] if dtype else "") + fields.get("TensorShape", "")
    call = f"{op.lower() if kind is calls.UNNAMED else kind} {tensor}".strip()
    number = int(fields["SequenceNumber"][:18]) if fields.get("SequenceNumber", "").isdigit() else None
    return call if number is None else f"{call}, after {number} earlier calls"


@FAMILY.reads(
    rf"between collectives on ranks\.(?: Rank (?P<own>{RANK}) is running (?:inconsistent )?collective: "
    rf"(?:{_FINGERPRINT.format('ours')}"
    rf"(?:[^\n]{{0,2000}}?but Rank (?P<other>{RANK}) is running collective: "
    rf"{_FINGERPRINT.format('theirs')})?)?)?",
    "mismatch",
)
def _fingerprints(facts: LogFacts, message: Message) -> None:
    """Every rank compares all fingerprints, and reports the first that differs from its own."""
    found = message.found
    pairs = [(found["own"], found["ours"]), (found["other"], found["theirs"])]
    sides = tuple((int(rank), _described(" ".join(call.split()))) for rank, call in pairs if call)
    detail = Comparison(sides, "made a different call")
    facts.add(Event(_CALLS_DIFFER, message.process, "found that the calls differ", message.place, detail))


@FAMILY.reads(
    rf"expects same model across all ranks(?:, but Rank (?P<own>{RANK}) has (?P<ours>\d{{1,20}}) params, "
    rf"while rank (?P<other>{RANK}) has inconsistent (?P<theirs>-?\d{{1,20}}) params)?"
)
def _parameter_counts(facts: LogFacts, message: Message) -> None:
    found = message.found
    if found["own"] and (int(found["theirs"]) <= 0 or found["own"] == found["other"]):
        # The counts are gathered by a collective. One that was aborted leaves zeros or garbage.
        facts.report(message, _GARBAGE, "got no valid parameter counts from DDP's first collective")
        return
    pairs = [(found["own"], found["ours"]), (found["other"], found["theirs"])]
    sides = tuple((int(rank), f"{count} parameters") for rank, count in pairs if count)
    detail = Comparison(sides, "gave DDP a different model")
    facts.add(Event(_MODELS_DIFFER, message.process, "found that the models differ", message.place, detail))


FAMILY.add(
    r"appears not to match (?:sizes|strides) of the same param",
    _SHAPES_DIFFER,
    "ranks gave DDP different models: a parameter's sizes or strides do not match",
)
