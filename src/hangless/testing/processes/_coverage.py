"""Measures coverage in the ranks whenever their caller is being measured."""

from __future__ import annotations

import atexit
import json
import os
import sys
from typing import Any

# The options of coverage's `run` section that a rank takes from its caller.
_COPIED_OPTIONS = ("branch", "source", "source_pkgs", "include", "omit")
# The fork server imports modules before a rank starts measuring, so these warnings are expected.
_IMPORT_WARNINGS = ("module-not-imported", "module-not-measured", "already-imported")


def _current_measurement() -> Any:
    """The running `coverage.Coverage`, or None. This never imports coverage."""
    coverage = sys.modules.get("coverage")
    return coverage.Coverage.current() if hasattr(coverage, "Coverage") and coverage else None


def coverage_settings() -> str | None:
    """What `start_coverage` needs to measure like this process, or None if it is not measured."""
    current = _current_measurement()
    if current is None:
        return None
    settings = {name: current.get_option(f"run:{name}") or None for name in _COPIED_OPTIONS}
    if settings["source"]:  # Each is a folder or a module's name, and a rank may run in another folder.
        settings["source"] = [os.path.abspath(s) if os.path.isdir(s) else s for s in settings["source"]]
    settings["data_file"] = os.path.abspath(current.get_option("run:data_file"))
    settings["config_file"] = current.config.config_file or False
    return json.dumps(settings)


def start_coverage(settings: str | None) -> None:
    """Start measuring this rank with the caller's `coverage_settings`, unless they are None."""
    if settings is None:
        return
    import coverage

    inherited = _current_measurement()
    if inherited:  # Coverage's own subprocess support started it in the fork server.
        inherited.stop()
    measurement = coverage.Coverage(data_suffix=True, **json.loads(settings))
    measurement.set_option("run:disable_warnings", ["no-data-collected", *_IMPORT_WARNINGS])
    measurement.start()
    atexit.register(save_coverage)


def save_coverage() -> None:
    """Write down what has been measured so far. A rank that is killed runs no exit handler."""
    if current := _current_measurement():
        current.save()
