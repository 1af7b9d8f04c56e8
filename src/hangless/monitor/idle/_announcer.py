"""Makes the warning or the verdict on an idle job known on this host."""

from __future__ import annotations

from hangless.monitor.local._observer import Observer
from hangless.monitor.net._idle_messages import IdleVerdict, IdleWarning
from hangless.monitor.net._messages import GroupFailure
from hangless.monitor.verdicts._notifier import Notifier
from hangless.monitor.verdicts._stderr import StderrPrinter
from hangless.record._run_folder import request_end
from hangless.record._verdict import Verdict


class IdleAnnouncer:
    """Passes on what the judge has decided. It may be given the verdict many times, and prints it once."""

    def __init__(self, observer: Observer, notifier: Notifier, printer: StderrPrinter) -> None:
        self.verdict: IdleVerdict | None = None
        """The verdict that has been announced here, whichever host's judge gave it."""
        self._observer = observer
        self._notifier = notifier
        self._printer = printer

    def announce(self, notice: IdleWarning | IdleVerdict) -> None:
        if isinstance(notice, IdleWarning):
            self._warn(notice)
        elif self.verdict is None:
            self.verdict = notice
            self._fail(notice.verdict)

    def _warn(self, warning: IdleWarning) -> None:
        process = self._observer.ranks.get(warning.rank)
        if process and process.active and not process.gil_held:
            self._notifier.log(warning.rank, warning.text)
        elif process:  # It has no watchdog that could log.
            self._print(warning.text)

    def _fail(self, verdict: Verdict) -> None:
        """Fails every open group, so that a rank which does come back raises at its next call."""
        job = self._observer.snapshot()
        groups = (group for rank in job.ranks if not rank.death for group in rank.groups)
        completed = {group.key: -1 for group in groups if not group.left and not group.verdict}
        # As blameless, the notifier does not print it. Its lines on waiting ranks would not fit here.
        self._notifier.deliver(job, [GroupFailure(verdict, completed, waiting=(), blameless=True)])
        if not request_end(verdict):  # `hangless run` prints it, once it has ended the ranks.
            self._print(verdict.message)

    def _print(self, text: str) -> None:
        if not self._observer.job.quiet:
            self._printer.print(text)
