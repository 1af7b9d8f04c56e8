"""Prints the result of `offenders`: for people, as JSON, or as the bare list for sbatch."""

from __future__ import annotations

import time

from hangless.cli._terminal import print_json, print_notice, print_text, print_whole_line
from hangless.cli.offenders._blame import AgainstNoHost
from hangless.cli.offenders._input import abridge
from hangless.cli.offenders._result import Gpu, Offender, Offenders
from hangless.diagnosis._text import clean, plural

_MAX_SHOWN_JOBS = 5
_MAX_SHOWN_GPUS = 8


def show(result: Offenders, *, only_list: bool, as_json: bool) -> None:
    for warning in abridge(result.warnings):
        print_notice(warning)
    if as_json:
        print_json(result)
    elif only_list:
        _print_list(result.exclude)
    else:
        _print_report(result)


def _print_list(names: list[str], prefix: str = "") -> None:
    print_whole_line(prefix + ",".join(names))  # The names have been checked.


def _print_report(result: Offenders) -> None:
    _print_hosts("Faults of the hardware:", result.hardware)
    _print_hosts("Unexplained faults, which the job itself may have caused:", result.unexplained)
    if line := _against_no_host(result.against_no_host):
        print_text(line)
    if result.exclude:
        _print_list(result.exclude, "For sbatch: --exclude=")
    elif result.events:
        print_text("No host to exclude.")
    else:
        print_text("No host to exclude: no events were found.")


def _print_hosts(title: str, offenders: list[Offender]) -> None:
    if offenders:
        print_text(title, "bold")
        # Each line is cleaned first, or a line end in a name or a summary would begin a line of its own.
        lines = [clean(line, 500) for offender in offenders for line in ("", *_describe(offender))]
        print_text("\n".join([*lines, ""]), indent=2)


def _describe(offender: Offender) -> list[str]:
    causes = ", ".join(f"{count} {cause}" for cause, count in offender.causes.items())
    last_time = time.gmtime(offender.last_time.timestamp())
    lines = [
        f"{clean(offender.host)}: {plural(offender.faults, 'fault')}" + (f" ({causes})" if causes else ""),
        f"  last   {time.strftime('%Y-%m-%d %H:%M:%S', last_time)} UTC",
        f"         {offender.last_summary}",
    ]
    lines += [f"  GPU    {_gpu(gpu)}" for gpu in offender.devices[:_MAX_SHOWN_GPUS]]
    if len(offender.devices) > _MAX_SHOWN_GPUS:
        lines.append(f"         and {len(offender.devices) - _MAX_SHOWN_GPUS} more")
    if ids := offender.scheduler_job_ids:
        more = f" and {len(ids) - _MAX_SHOWN_JOBS} more" if len(ids) > _MAX_SHOWN_JOBS else ""
        lines.append(f"  jobs   {', '.join(ids[:_MAX_SHOWN_JOBS])}{more}")
    return lines


def _gpu(gpu: Gpu) -> str:
    parts = [gpu.name, gpu.pci_address and f"PCI {gpu.pci_address}", gpu.uuid and f"UUID {gpu.uuid}"]
    return f"{', '.join(filter(None, parts))} ({plural(gpu.faults, 'fault')})"


def _against_no_host(counts: AgainstNoHost) -> str | None:
    kinds = {"on the code": counts.code, "on the set-up": counts.setup, "with no proof": counts.other}
    parts = [f"{plural(count, 'verdict')} {kind}" for kind, count in kinds.items() if count]
    return f"Counted against no host: {', '.join(parts)}." if parts else None
