"""What a process must know in order to publish a job's events. A rank tells its monitor and its launcher."""

from __future__ import annotations

import os

from msgspec import Struct

from hangless.system._json import from_json, to_json

VARIABLE = "_HANGLESS_EVENTS"
"""Takes the settings to a monitor. Its command line would show the hook's arguments to every user."""


class EventSettings(Struct, frozen=True):
    """Where a job's events go. With the defaults they go nowhere."""

    job: str = ""
    host: str = ""
    root: str | None = None
    """The folder of the event files."""
    ledger_folder: str | None = None
    """It is locked while an event is under way, for those that must wait for that."""
    hook: tuple[str, ...] | None = None
    working_folder: str | None = None
    python_path: str | None = None
    """The hook gets this and the folder from the rank. A monitor has neither."""

    def as_variables(self) -> dict[str, str]:
        return {VARIABLE: to_json(self)}

    @classmethod
    def inherited(cls) -> EventSettings:
        return from_json(os.environ.get(VARIABLE, "{}"), cls)
