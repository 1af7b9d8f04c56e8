"""What the readers of all formats do about versions: older ones are migrated, and newer ones are refused."""

from __future__ import annotations

from hangless.record._layout import UnreadableError


class NewerFormatError(UnreadableError):
    """A later release wrote the file."""


def check_version(kind: str, version: int, newest: int) -> None:
    """Raises UnreadableError unless the version is from 1 to `newest`. `kind` is a word such as "report"."""
    if version > newest:
        raise NewerFormatError(
            f"a {kind} of format version {version}, which needs a newer hangless: this one reads up to "
            f"version {newest}. Upgrade hangless to open it"
        )
    if version < 1:
        raise UnreadableError(f"a damaged {kind}: no release writes format version {version}")
