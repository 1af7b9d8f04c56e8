"""Turns a fork of the server into what `python -u [-m] target ...` would be, and runs the program in it."""

from __future__ import annotations

import builtins
import contextlib
import importlib
import os
import runpy
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import BuiltinImporter, SourceFileLoader
from types import TracebackType
from typing import Any

from hangless.recovery.warm import _torch_import
from hangless.recovery.warm._messages import Start
from hangless.recovery.warm._plan import Program, parse_command
from hangless.recovery.warm._variables import set_environment
from hangless.system.forks._prctl import show_as


def front_of_path(program: Program) -> list[str]:
    """What Python puts first in `sys.path` for this program."""
    if getattr(sys.flags, "safe_path", False):
        return []
    return [os.getcwd() if program.is_module else os.path.dirname(os.path.realpath(program.target))]


def set_arguments(command: Sequence[str]) -> None:
    program, arguments = parse_command(command)
    sys.orig_argv[:] = command
    sys.argv[:] = ["-m" if program.is_module else program.target, *arguments]


def become_rank(start: Start, stdout: int, stderr: int, written: Mapping[str, str | None]) -> None:
    """Gives this process all that is a rank's own. `written` is what preloaded modules did to variables."""
    for descriptor, standard in ((stdout, 1), (stderr, 2)):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    environment = {**start.environment, **written}
    set_environment({name: value for name, value in environment.items() if value is not None})
    set_arguments(start.command)
    with contextlib.suppress(OSError):  # Only tools that look from outside, such as `ps`, can tell.
        show_as(start.command, start.environment)
    importlib.invalidate_caches()  # Folders may have appeared since the server looked.
    # Python itself seeds `random` anew at a fork.
    sys.modules["torch"].default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    _torch_import.is_in_warm_rank = True
    for function in _torch_import.left_for_ranks:
        function()


def _empty_main() -> dict[str, Any]:
    """The globals of `__main__`, as in a new interpreter. The module stays, since packages may hold it."""
    names = vars(sys.modules["__main__"])
    names.clear()
    names.update(__name__="__main__", __doc__=None, __package__=None, __loader__=BuiltinImporter)
    names.update(__spec__=None, __builtins__=builtins)
    if sys.version_info < (3, 14):
        names["__annotations__"] = {}
    return names


def _hide_our_frames(programs_frames: TracebackType | None) -> None:
    """Has the exception that is about to end this process reported with only the program's frames."""
    hook = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        sys.excepthook = hook
        sys.last_traceback = programs_frames
        hook(kind, error.with_traceback(programs_frames), programs_frames)

    sys.excepthook = report


def run_program(program: Program) -> None:
    """Runs it as `__main__`. What it raises goes on to the interpreter, which ends the process as usual."""
    names = _empty_main()
    try:
        if program.is_module:
            runpy._run_module_as_main(program.target)  # type: ignore[attr-defined]
        else:
            path = os.path.join(os.getcwd(), program.target)
            names.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
            with open(path, "rb") as file:
                code = compile(file.read(), path, "exec", dont_inherit=True)
            exec(code, names)
    except SystemExit:
        raise
    except BaseException as error:
        _hide_our_frames(error.__traceback__ and error.__traceback__.tb_next)
        raise
