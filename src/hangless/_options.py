"""The options of a group: their checks, their variables and their defaults.

`Options` holds what the program has set, and `Settings` what is in force. `resolve` makes the second from the
first. Each check returns the value in the form in which it is kept, or raises an error whose text says only
what the value must be. `_checked` makes a sentence of that.
"""

from __future__ import annotations

import copy
import dataclasses
import difflib
import logging
import math
import numbers
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

_PREFIX = "HANGLESS_"
TAKEOVER = "HANGLESS_TAKEOVER"
WATCH = "HANGLESS_WATCH"
AUTOMATIC = "auto"
_MAX_BUFFER_SIZE = 1_000_000
# Job scripts give torch's variables a million or more. A ledger that large takes 128 MB of disk for each
# rank, and slows every diagnosis.
_MAX_BUFFER_SIZE_FROM_TORCH = 100_000
MAX_SECONDS = 1e12
"""The longest duration of an option that cannot be turned off. A `timedelta` can still hold it."""
TRUE_WORDS = ("1", "on", "y", "yes", "t", "true")
_FALSE_WORDS = ("0", "off", "n", "no", "f", "false")
_warned_of: set[str] = set()  # The unknown variables that have had their one warning.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Settings for a group, passed as `pg_options`. docs/reference/options.md describes each.

    What is left as None comes from `HANGLESS_<NAME>`, or else has its default. A duration is a
    number of seconds or a `timedelta`; it is kept as seconds, except for `timeout`.
    """

    timeout: timedelta | float | None = None
    warn_after: timedelta | float | str | None = None
    deadlock_grace: timedelta | float | str | None = None
    abort_timeout: timedelta | float | None = None
    heartbeat_timeout: timedelta | float | str | None = None
    idle_timeout: timedelta | float | str | None = None
    buffer_size: int | None = None
    call_sites: str | None = None
    strict: bool | str | None = None
    dir: str | os.PathLike[str] | None = None
    host_id: str | None = None
    unreachable_after: timedelta | float | str | None = None
    ports: range | int | str | None = None
    snapshot_every: int | str | None = None
    snapshot_dir: str | os.PathLike[str] | None = None
    on_verdict: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None
    backend_options: Any = None

    def __post_init__(self) -> None:
        for name, value in _given(self).items():
            object.__setattr__(self, name, _checked(name, value, name))

    @property
    def _timeout(self) -> timedelta | float | None:
        """`timeout`, under the name that `DeviceMesh` reads from the options in a `backend_override`."""
        return self.timeout


Options.__module__ = "hangless"  # So that pickles name it by its public path.


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options in force, with variables and defaults filled in. Infinity turns a duration off."""

    timeout: timedelta | None = None
    warn_after: float = 30.0
    deadlock_grace: float | None = None
    abort_timeout: float = 10.0
    heartbeat_timeout: float = 480.0
    idle_timeout: float = math.inf
    buffer_size: int = 2000
    call_sites: str = "off"
    strict: bool = False
    dir: str | None = None
    host_id: str | None = None
    unreachable_after: float = 15.0
    ports: range | None = None
    snapshot_every: int | str = AUTOMATIC
    snapshot_dir: str | None = None
    on_verdict: tuple[str, ...] | None = None
    backend_options: Any = None


RANK_OPTIONS = (
    "heartbeat_timeout",
    "idle_timeout",
    "buffer_size",
    "dir",
    "host_id",
    "unreachable_after",
    "ports",
    "snapshot_every",
    "snapshot_dir",
    "on_verdict",
)
"""The options that a process takes from its first group."""


def _seconds(value: Any, *, may_be_zero: bool = True, may_be_off: bool = False) -> float:
    """Checks a duration, given as a number, a string or a `timedelta`. "off" becomes infinity."""
    wanted = "a number of seconds, 0 or more" if may_be_zero else "a number of seconds above 0"
    if may_be_off:
        wanted += ', or "off"'
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif isinstance(value, str):
        try:
            value = math.inf if value.strip().lower() == "off" else float(value)
        except ValueError:
            raise ValueError(wanted) from None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(wanted)
    seconds = float(value)
    is_long_enough = seconds >= 0 if may_be_zero else seconds > 0  # NaN is neither.
    is_too_long = seconds > MAX_SECONDS and not may_be_off
    if not is_long_enough or is_too_long:
        raise ValueError(wanted)
    return seconds


def _buffer_size(value: Any) -> int:
    wanted = f"a whole number from 0 to {_MAX_BUFFER_SIZE}"
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise TypeError(wanted)
    if not str(value).strip().isdecimal() or int(value) > _MAX_BUFFER_SIZE:
        raise ValueError(wanted)
    return int(value)


def _snapshot_every(value: Any) -> int | str:
    wanted = f'a whole number of steps above 0, or "{AUTOMATIC}"'
    if isinstance(value, bool) or not isinstance(value, numbers.Integral | str):
        raise TypeError(wanted)
    text = str(value).strip().lower()
    if text == AUTOMATIC:
        return text
    if not text.isdecimal() or not 0 < int(text) <= sys.maxsize // 4:
        raise ValueError(wanted)
    return int(text)


def _call_sites(value: Any) -> str:
    if not isinstance(value, str) or value.strip().lower() not in ("off", "warn", "error"):
        raise ValueError('"off", "warn" or "error"')
    return value.strip().lower()


def _switch(value: Any) -> bool:
    word = str(value).strip().lower() if isinstance(value, bool | int | str) else ""
    if word not in (*TRUE_WORDS, *_FALSE_WORDS):
        raise ValueError("on or off (1 or 0)")
    return word in TRUE_WORDS


def _ports(value: Any) -> range:
    """Checks ports, given as a `range`, a number, a pair or a string. The last two include their end."""
    wanted = 'a port or a range of ports from 1 to 65535, such as "29600-29699"'
    if isinstance(value, tuple | list) and len(value) == 2:
        value = f"{value[0]}-{value[1]}"
    if isinstance(value, bool) or not isinstance(value, range | int | str):
        raise TypeError(wanted)
    if not isinstance(value, range):
        found = re.fullmatch(r"\s*(\d{1,5})\s*(?:[-:]\s*(\d{1,5})\s*)?", str(value))
        value = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
    if not value or value.step < 0 or value[0] < 1 or value[-1] > 65535:
        raise ValueError(wanted)
    return value  # type: ignore[no-any-return]


def _text(value: Any, wanted: str) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise TypeError(wanted)
    if not text or "\0" in text:
        raise ValueError(wanted)
    return text


def _path(value: Any, wanted: str) -> str:
    """Checks a path, or a word of a command. Neither need be UTF-8."""
    path = _text(value, wanted)
    try:
        os.fsencode(path)
    except UnicodeError:
        raise ValueError(wanted) from None
    return path


def _folder(value: Any) -> str:
    return _path(value, "the path of a folder")


def _command(value: Any) -> tuple[str, ...]:
    """Checks a command, given as a list of words, as a path, or as a string that a shell could split."""
    wanted = "a program and its arguments, with every quote closed"
    if isinstance(value, str):
        try:
            value = shlex.split(value)
        except ValueError:
            raise ValueError(wanted) from None
    program, *arguments = (value if isinstance(value, list | tuple) else [value]) or [""]
    return _path(program, wanted), *(word if word == "" else _path(word, wanted) for word in arguments)


def _host_id(value: Any) -> str:
    wanted = "a string that is not empty"
    text = _text(value, wanted)
    if text.encode(errors="replace").decode() != text:  # A lone surrogate cannot be written down.
        raise ValueError(wanted)
    return text


def _copyable(value: Any) -> Any:
    try:
        copy.deepcopy(value)
    except Exception:
        raise TypeError("an object that can be deep-copied") from None
    return value


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "timeout": lambda value: timedelta(seconds=_seconds(value, may_be_zero=False)),
    "warn_after": lambda value: _seconds(value, may_be_off=True),
    "deadlock_grace": lambda value: _seconds(value, may_be_off=True),
    "abort_timeout": _seconds,
    "heartbeat_timeout": lambda value: _seconds(value, may_be_zero=False, may_be_off=True),
    "idle_timeout": lambda value: _seconds(value, may_be_zero=False, may_be_off=True),
    "buffer_size": _buffer_size,
    "call_sites": _call_sites,
    "strict": _switch,
    "dir": _folder,
    "host_id": _host_id,
    "unreachable_after": lambda value: _seconds(value, may_be_zero=False, may_be_off=True),
    "ports": _ports,
    "snapshot_every": _snapshot_every,
    "snapshot_dir": _folder,
    "on_verdict": _command,
    "backend_options": _copyable,
}
_VARIABLES = {name: _PREFIX + name.upper() for name in _CHECKS if name != "backend_options"}


def _checked(name: str, value: Any, shown_as: str) -> Any:
    """Checks a value for the option `name`. An error calls it `shown_as`, as the user wrote it."""
    try:
        return _CHECKS[name](value)
    except (TypeError, ValueError) as wanted:
        raise type(wanted)(f"hangless: {shown_as} must be {wanted}, not {value!r}") from None


def check_seconds(name: str, value: Any) -> float:
    """Checks a duration of 0 or more that is no option. An error calls it `name`."""
    return float(_checked("abort_timeout", value, name))


def _given(options: Options) -> dict[str, Any]:
    """The options that have been set, by name."""
    return {name: value for name, value in vars(options).items() if value is not None}


def _from_environment(name: str, environment: Mapping[str, str]) -> Any:
    """The option's value from our variable, or else from torch's for the same setting, or else None."""
    if value := environment.get(_VARIABLES[name]):
        return _checked(name, value, _VARIABLES[name])
    # Torch's variables are never refused, since they were not written for us.
    if name == "buffer_size":
        size = torchs_buffer_size(environment)
        return None if size is None else min(size, _MAX_BUFFER_SIZE_FROM_TORCH)
    if name == "heartbeat_timeout":
        return _torchs_heartbeat_timeout(environment)
    return None


def _torchs_number(environment: Mapping[str, str], variable: str) -> float | None:
    """The number that the variable begins with, or None. Torch too ignores what follows the number."""
    found = re.match(r"\s*[-+]?\d*\.?\d+(e[-+]?\d+)?", environment.get(variable, ""), re.IGNORECASE)
    return float(found[0]) if found else None


def torchs_buffer_size(environment: Mapping[str, str]) -> int | None:
    """The size of the Flight Recorder, if a variable sets it."""
    for variable in ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"):
        size = _torchs_number(environment, variable)
        if size is not None and size >= 0:
            return int(min(size, sys.maxsize))
    return None


def _torchs_heartbeat_timeout(environment: Mapping[str, str]) -> float | None:
    switch, timeout = "TORCH_NCCL_ENABLE_MONITORING", "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"
    words = {environment.get(variable, "").strip().lower() for variable in (switch, timeout)}
    seconds = _torchs_number(environment, timeout)
    is_off = words & {*_FALSE_WORDS, "inf", "infinity"} or (seconds is not None and seconds <= 0)
    return math.inf if is_off else seconds


def _warn_of_misspellings(environment: Mapping[str, str]) -> None:
    known = [*_VARIABLES.values(), TAKEOVER, WATCH]
    for variable in environment:
        if variable.upper().startswith(_PREFIX) and variable not in known and variable not in _warned_of:
            _warned_of.add(variable)
            close = difflib.get_close_matches(variable.upper(), known, n=1, cutoff=0.8)
            hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(known)}"
            logging.getLogger("hangless").warning(
                f"hangless: {variable} is not a setting and is ignored; {hint}"
            )


def backends_to_take_over(text: str, shown_as: str = TAKEOVER) -> set[str]:
    """The stock backends that a value of `HANGLESS_TAKEOVER` names."""
    names = set(text.lower().replace(",", " ").split()) - {"none"}
    if not names <= {"gloo", "nccl"}:
        raise ValueError(f'hangless: {shown_as} must be "gloo", "nccl", "gloo,nccl" or "none", not {text!r}')
    return names


def is_watch_on(text: str) -> bool:
    """Whether this value of `HANGLESS_WATCH` turns watch mode on. An empty one does not."""
    try:
        return bool(text) and _switch(text)
    except ValueError as wanted:
        raise ValueError(f"hangless: {WATCH} must be {wanted}, not {text!r}") from None


def overlay(own: Options | None, inherited: Options | None) -> Options:
    """The inherited options, overridden by a group's own. The result shares no object with either."""
    if own is not None and not isinstance(own, Options):
        raise TypeError(f"hangless: the options must be a hangless.Options, not {type(own).__name__}")
    return Options(**copy.deepcopy(_given(inherited or Options()) | _given(own or Options())))


def inherit(own: Options | None, inherited: Settings) -> Settings:
    """A parent's settings, overridden by its child's own options. The result shares no object with either.

    What the parent had from the environment stays, even if the environment has changed since.
    """
    return Settings(**copy.deepcopy(vars(inherited) | _given(own or Options())))


def resolve(options: Options, environment: Mapping[str, str] = os.environ, *, warn: bool = True) -> Settings:
    """Fills in the options from variables, and then from defaults. With `warn`, it logs unknown variables."""
    if warn:
        _warn_of_misspellings(environment)
    given = _given(options)
    found = {name: _from_environment(name, environment) for name in _VARIABLES if name not in given}
    return inherit(options, Settings(**{name: value for name, value in found.items() if value is not None}))
