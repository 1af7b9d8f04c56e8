"""`hangless run`: torchrun, with the stock groups served or watched by hangless, and one verdict.

The modules that need torch are imported late, since PID 1 must fork before torch has started a thread.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from hangless._options import TAKEOVER, WATCH, Options, backends_to_take_over, is_watch_on, resolve
from hangless.cli._terminal import CommandError, print_notice
from hangless.cli.run._container import leave_pid_1
from hangless.cli.run._termination_log import write_termination_log
from hangless.record import _run_folder
from hangless.record._run_folder import RunFolder

_DESCRIPTION = """\
Run a script on torchrun's launcher, with its Gloo groups served by hangless and its NCCL groups watched.
The script needs no change. If the job fails, the last thing printed is its verdict, and the exit status
is 1. All options but the last nine are torchrun's own."""


def _import_launcher() -> None:
    """Load torch. SIGTERM meanwhile ends the process at once, since an import may swallow an exception."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    try:
        import_module("hangless.compat._elastic")
        import_module("hangless.cli.run._recovery")
    finally:
        signal.signal(signal.SIGTERM, previous)


def _parse(words: Sequence[str]) -> argparse.Namespace:
    """Parse the command line with torchrun's own parser, extended by our own options."""
    from hangless.compat import _elastic

    def refuse(message: str) -> NoReturn:
        write_termination_log(message)
        argparse.ArgumentParser.error(parser, message)

    parser = _elastic.parser()
    parser.error = refuse  # type: ignore[method-assign]
    parser.prog = "hangless run"
    parser.description = _DESCRIPTION
    parser.usage = "%(prog)s [options] SCRIPT [the script's arguments]"
    ours = parser.add_argument_group("options of hangless")
    ours.add_argument(
        "--watch",
        action="store_true",
        help="Leave all groups to torch, apart from those that --takeover names, and only watch them. "
        "End the job as soon as it is proved to have failed.",
    )
    ours.add_argument(
        "--timeout", metavar="SECONDS", help="The timeout of every group, whatever the script says."
    )
    ours.add_argument(
        "--idle-timeout",
        metavar="SECONDS",
        help="End the job with a verdict if no rank makes a call or moves for this long. Off by default.",
    )
    ours.add_argument(
        "--shutdown-grace",
        metavar="SECONDS",
        default="30",
        help="How long ranks that have caught the error may run on after a rank has failed. By default 30.",
    )
    ours.add_argument(
        "--takeover",
        metavar="BACKENDS",
        help=f"The stock backends to serve, such as gloo,nccl. By default {TAKEOVER}, or else gloo. "
        "With --watch, by default none.",
    )
    ours.add_argument(
        "--keep-survivors",
        action="store_true",
        help="When a rank fails, let the others run on, so that they can call hangless.shrink().",
    )
    ours.add_argument(
        "--snapshot-dir",
        metavar="FOLDER",
        help="Where hangless.steps() saves snapshots, so that the next run goes on from the newest.",
    )
    ours.add_argument(
        "--cold-restarts",
        action="store_true",
        help="Restart a job that uses hangless.steps() in new interpreters, and not from warm processes.",
    )
    ours.add_argument(
        "--on-verdict",
        metavar="COMMAND",
        help="Run this command once for each verdict in the job, with the verdict as JSON on standard input. "
        "It is run without a shell.",
    )
    return parser.parse_args(words)


def _configure_ranks(arguments: argparse.Namespace) -> None:
    """Pass our options on in the variables that the ranks inherit.

    Bad settings are refused here, so that the user reads one message and not one from every rank.
    """
    from hangless.compat import _cuda

    if arguments.run_path and arguments.start_method == "forkserver":
        raise CommandError("--start-method forkserver hides how ranks end; use spawn or fork")
    takeover = arguments.takeover
    if takeover is None:
        takeover = "none" if arguments.watch else os.environ.get(TAKEOVER) or "gloo"
    if arguments.watch:
        os.environ[WATCH] = "1"
    try:
        is_watching = is_watch_on(os.environ.get(WATCH) or "1")
        backends = backends_to_take_over(takeover, "--takeover" if arguments.takeover else TAKEOVER)
        if arguments.timeout is not None:
            Options(timeout=arguments.timeout)  # Raises if the value is no valid timeout.
            os.environ["HANGLESS_TIMEOUT"] = arguments.timeout
        if arguments.idle_timeout is not None:
            Options(idle_timeout=arguments.idle_timeout)
            os.environ["HANGLESS_IDLE_TIMEOUT"] = arguments.idle_timeout
        if arguments.snapshot_dir is not None:
            Options(snapshot_dir=arguments.snapshot_dir)
            os.environ["HANGLESS_SNAPSHOT_DIR"] = os.path.abspath(arguments.snapshot_dir)
        if arguments.on_verdict is not None:
            Options(on_verdict=arguments.on_verdict)
            os.environ["HANGLESS_ON_VERDICT"] = arguments.on_verdict
        resolve(Options(), warn=False)
    except (TypeError, ValueError) as error:
        raise CommandError(str(error).removeprefix("hangless: ")) from None
    os.environ[TAKEOVER] = takeover
    if "nccl" not in backends and not is_watching and _cuda.has_gpus():
        print_notice(f'"nccl" is left to torch, and gets no verdicts; unset {WATCH}, or see --takeover')


def _shutdown_grace(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise CommandError(f"--shutdown-grace must be a number of seconds, 0 or more, not {text!r}")


def run_job(words: Sequence[str]) -> int:
    """Launch the job, and return the status to exit with. `words` are the arguments after `run`."""
    try:
        leave_pid_1()
        _import_launcher()
        return _launch(_parse(words))
    except CommandError as error:
        write_termination_log(str(error))
        raise
    except Exception as error:
        write_termination_log(_describe_failure(error))
        raise


def _describe_failure(error: Exception) -> str:
    return f"the launcher failed: {type(error).__name__}: {error}"


def _launch(arguments: argparse.Namespace) -> int:
    from hangless.cli.run._joining import JobStoppedError
    from hangless.cli.run._recovery import RecoveringSupervisor
    from hangless.compat import _elastic

    shutdown_grace = _shutdown_grace(arguments.shutdown_grace)
    _configure_ranks(arguments)
    prefix = RunFolder.prefix_for(os.getpid())
    with tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as folder:
        os.environ[_run_folder.VARIABLE] = folder
        supervisor = RecoveringSupervisor(
            RunFolder(Path(folder)),
            keep_survivors=arguments.keep_survivors,
            shutdown_grace=shutdown_grace,
            ends_on_proof=arguments.watch and not arguments.keep_survivors,
            may_start_warm=not arguments.cold_restarts,
        )
        last_words: tuple[str, ...] = ()
        try:
            status = _elastic.launch(arguments, supervisor)
        except JobStoppedError as stop:
            print_notice(str(stop))
            last_words = (supervisor.last_summary, str(stop))  # The verdict that called for a restart.
            status = 1
        except (AssertionError, OSError, RuntimeError, ValueError) as error:
            raise CommandError(_describe_failure(error)) from None
        finally:
            late_signal = supervisor.finish()
    if late_signal:
        status = 128 + late_signal
    if status:
        write_termination_log(*last_words or (supervisor.last_summary, supervisor.stop_reason))
    if supervisor.has_left_threads:
        # If such a thread comes back from torch while the interpreter shuts down, the process aborts.
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with contextlib.suppress(OSError):
                stream.flush()
        os._exit(status)
    return status
