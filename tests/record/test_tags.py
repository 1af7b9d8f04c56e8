"""Tags are written to ledgers and sockets, so renaming a class must not change them."""

import importlib
import pkgutil
import typing

import hangless.monitor
from hangless.monitor._protocol import Message
from hangless.record._notes import Note

NOTE_TAGS = """
    Identity NewSite Joined Described Broken SpansHosts Aborted Failed LeftGroup Shrunk
    LeftJob Graced Signalled Linked UsesGpus GpuFailed CapturedUnseen
""".split()  # noqa: SIM905
MESSAGE_TAGS = """
    JobInfo Peer Hello Networked Look Inspected Heard Gone Fail Inspect Log Join Admitted LeftOut NoArbiter
    Beat Echo News Ask Sample Orders Legacy Farewell Undecided Peek Peeked Petition Decision Visit Sight
    Trace Welcome Port PassedOn Logged StopJudged Delivered
    Idleness IdleSnapshotRequest IdleSnapshotReply IdleWarning IdleVerdict Receipt Probed Probe
""".split()  # noqa: SIM905


def tags_of(classes):
    return sorted(str(each.__struct_config__.tag) for each in classes)


def test_notes_keep_their_tags():
    assert tags_of(typing.get_args(Note)) == sorted(NOTE_TAGS)


def test_the_monitors_messages_keep_their_tags():
    for module in pkgutil.walk_packages(hangless.monitor.__path__, "hangless.monitor."):
        importlib.import_module(module.name)
    messages = [each for each in Message.__subclasses__() if each.__module__.startswith("hangless.monitor.")]
    assert tags_of(messages) == sorted(MESSAGE_TAGS)
