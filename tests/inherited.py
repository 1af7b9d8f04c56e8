"""Drops what a test run inherits from whoever started it: signal settings, standard input and variables.

`conftest.py` calls `drop_all` before the first test is collected. The tests, and all processes that they
start, then behave alike in a terminal, in CI, in the background of a script and inside a Slurm job.
"""

import os
import re
import signal
import sys

from hangless.testing._this_process import current_worker

_DROPPED_VARIABLES = re.compile(
    r"""
    # Settings of hangless, and of the libraries that it runs on.
    (HANGLESS|TORCH|TORCHDYNAMO|TORCHINDUCTOR|PYTORCH|NCCL|GLOO|TP|OMP|MKL|OPENBLAS)_.* | USE_LIBUV
    # What a launcher tells its ranks.
    | (TORCHELASTIC|PET|MASTER|SLURM|OMPI|PMI|PMIX)_.* | (LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)
    | BACKEND | INIT_METHOD
    # How Python runs a program.
    | PYTHON.*
    # Size, colours and language of the output. Typer forces colours under GITHUB_ACTIONS.
    | COLUMNS | LINES | TERM | COLORTERM | TERMINAL_WIDTH | (NO|FORCE)_COLOR | CLICOLOR.* | PY_COLORS
    | (TTY|TYPER|_TYPER|TQDM|LC)_.* | GITHUB_ACTIONS | LANGUAGE
    """,
    re.VERBOSE,
)
# These say where Python finds its modules, and which allocator it uses. `make sanitize` and `make test-gpu`
# depend on them.
_KEPT_VARIABLES = {
    "PYTHONHOME",
    "PYTHONMALLOC",
    "PYTHONNOUSERSITE",
    "PYTHONPATH",
    "PYTHONPYCACHEPREFIX",
    "PYTHONUSERBASE",
}
_IGNORED_BY_PYTHON = {signal.SIGPIPE, signal.SIGXFSZ}


def drop_all():
    _reset_signals()
    _detach_standard_input()
    if not current_worker():  # A rank has the variables that are left here, and the harness's own.
        _drop_variables()


def _reset_signals():
    """A signal that is blocked or ignored stays so in child processes. A script's `&` ignores SIGINT."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals() - _IGNORED_BY_PYTHON:
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


def _detach_standard_input():
    """Give child processes no input, and so no terminal whose size they could read.

    Pytest does that too, but not under `--capture no`. A debugger can still read from `sys.stdin`.
    """
    if sys.stdin is sys.__stdin__ and os.isatty(0):
        sys.stdin = os.fdopen(os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)


def _drop_variables():
    for name in os.environ.keys() - _KEPT_VARIABLES:
        if _DROPPED_VARIABLES.fullmatch(name):
            del os.environ[name]
    for name in ("COLUMNS", "LINES"):  # Importing readline exports them without telling `os.environ`.
        os.unsetenv(name)
    os.environ["LANG"] = "C.UTF-8"
