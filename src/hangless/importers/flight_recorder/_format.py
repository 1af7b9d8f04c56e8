"""Decodes a Flight Recorder dump, as far as we use it. Only a reader process calls this (see `_readers`)."""

from __future__ import annotations

import io
import json
import pickle
from typing import Annotated, Any, NoReturn

import msgspec
from msgspec import Meta, Struct

from hangless.record._layout import UnreadableError

_Number = Annotated[int, Meta(ge=-1, le=2**63 - 1)]
_Time = Annotated[float, Meta(ge=-1, le=2.0**64)]  # A JSON tool may have rounded it.
_Name = Annotated[str, Meta(max_length=1000)]
_Sizes = list[Annotated[list[_Number], Meta(max_length=64)]]


class RawFrame(Struct, frozen=True):
    name: str = ""
    filename: str = ""
    line: _Number = 0


class Tensors(Struct):
    input_sizes: _Sizes = []
    output_sizes: _Sizes = []
    input_dtypes: list[_Name] = []
    output_dtypes: list[_Name] = []


class Entry(Struct, gc=False):
    """The fields of type `Any` are the bulk of a dump, so they are checked only in entries that are kept."""

    profiling_name: _Name
    process_group: tuple[str, str] | str = ("0", "default_pg")
    """With a length limit in this union, msgspec 0.23 crashes."""
    record_id: _Number = 0
    collective_seq_id: _Number = 0
    seq_id: _Number = 0
    """Its name before torch 2.4."""
    p2p_seq_id: _Number = 0
    state: _Name = "scheduled"
    retired: bool = False
    time_created_ns: _Time = 0
    time_discovered_completed_ns: _Time | None = None
    timeout_ms: _Number = 0
    input_sizes: Any = ()
    output_sizes: Any = ()
    input_dtypes: Any = ()
    output_dtypes: Any = ()
    frames: Any = ()


class Config(Struct):
    desc: _Name = ""
    ranks: str | list[_Number] = "[]"


class RawDump(Struct):
    version: _Name = ""
    pg_config: dict[_Name, Config] | None = None
    pg_status: dict[Any, Any] | None = None
    entries: list[Entry] | None = None


class _DataOnlyUnpickler(pickle.Unpickler):
    """Without a name to look up, a pickle can get hold of nothing to call."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise UnreadableError(
            f"a pickle that refers to code ({module[:60]}.{name[:60]}), as no dump does; none of it was run"
        )


def decode_dump(data: bytes) -> RawDump:
    try:
        if is_pickle(data):
            dump = msgspec.convert(_unpickle(data), RawDump)
        else:
            dump = msgspec.json.decode(as_text(data), type=RawDump, strict=False)
    except msgspec.ValidationError as error:
        raise UnreadableError(f"not a Flight Recorder dump ({str(error)[:200]})") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise UnreadableError(f"a dump that is cut off or damaged ({str(error)[:200]})") from None
    except RecursionError:
        raise UnreadableError("nested far deeper than any dump") from None
    if dump.entries is None and dump.pg_config is None:
        raise UnreadableError("not a Flight Recorder dump (it has neither `entries` nor `pg_config`)")
    return dump


def is_pickle(head: bytes) -> bool:
    """The last two begin a dict in the protocols that have no header."""
    return head.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"(dp0\n", b"}q\x00"))


def as_text(data: bytes) -> str:
    """On its way to a ticket, a file may be saved again with a BOM, as UTF-16 or in a code page."""
    return data.decode(json.detect_encoding(data), errors="replace")


def _unpickle(data: bytes) -> object:
    try:
        # A stream that can be peeked at is read ahead, which is several times faster.
        return _DataOnlyUnpickler(io.BufferedReader(io.BytesIO(data), 2**20)).load()
    except (UnreadableError, MemoryError):
        raise
    except Exception as error:  # Bad opcodes raise nearly anything.
        raise UnreadableError(f"a dump that is cut off or damaged ({str(error)[:200]})") from None
