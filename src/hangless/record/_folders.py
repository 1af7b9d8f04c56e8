"""Where a job's ledgers and report live, and when they are removed.

Each job has a folder, inside a root that many jobs share. By default the root is private to the user and lies
in the temporary directory.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import stat
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path

from hangless.record import _layout as layout
from hangless.record._header import read_header
from hangless.record._report import FILE_NAME

# How many ended jobs keep their folders for `hangless explain`, and for how long.
MAX_KEPT_JOBS = 20
MAX_KEPT_SECONDS = 14 * 24 * 3600
JOB_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]{8}")
_OUR_FILES = re.compile(r"rank-\d+\.ledger|report\.json(\..*)?|store|warned-\d+")
_NETWORK_FILE_SYSTEMS = re.compile(
    r"nfs.*|cifs|smb.*|lustre|gpfs|beegfs|ceph|afs|9p|virtiofs|wekafs|panfs|glusterfs|fuse(?!blk|\.fuse-overlayfs).*"
)


def new_job_name() -> str:
    """A name that matches `JOB_NAME`: the local time, and random digits to make it unique."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"


def default_root() -> Path:
    """The root that is used if the user names none."""
    try:
        parent = tempfile.gettempdir()
    except OSError:  # Nothing is writable, which whoever tries will report.
        parent = "/tmp"
    return _private_root(parent)


def chosen_root(chosen: str | None) -> Path:
    """The root for this value of the option `dir`."""
    return Path(chosen).expanduser().absolute() if chosen else default_root()


def local_root() -> Path:
    """The default root, or one in /tmp if that lies on a network file system."""
    root = default_root()
    return _private_root("/tmp") if is_on_network(root) else root


def _private_root(parent: str) -> Path:
    return Path(parent, f"hangless-{os.getuid()}")


def is_on_network(path: Path, mounts: Path = Path("/proc/self/mounts")) -> bool:
    """Whether the path lies on a network file system, where a write through a mapping could block."""
    resolved = path.resolve()
    file_system = ""
    depth = -1
    for line in os.fsdecode(mounts.read_bytes()).splitlines():
        _, escaped, kind, *_ = line.split(" ")
        # The kernel writes a space in a mount point as an octal escape.
        mount_point = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped))
        # The deepest mount counts, and of two at the same place the later one.
        if len(mount_point.parts) >= depth and resolved.is_relative_to(mount_point):
            file_system = kind
            depth = len(mount_point.parts)
    return bool(_NETWORK_FILE_SYSTEMS.fullmatch(file_system))


def _is_private_root(root: Path) -> bool:
    """Whether this is a root that we make and remove ourselves, unlike one that the user named."""
    return root == _private_root(str(root.parent))


def ledger_path(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.ledger"


def ledgers_in(folder: Path) -> list[Path]:
    """The ledgers in a job's folder; none if it cannot be read."""
    try:
        return sorted(path for path in folder.glob("rank-*.ledger") if path.is_file())
    except OSError:
        return []


def make_root(root: Path, create: Callable[[], int]) -> int:
    """Makes the root if it is missing, and returns the descriptor of the file that `create` opens in it.

    It tries several times, since another job may be removing an empty root at the same moment.
    """
    for attempts_left in reversed(range(5)):
        try:
            root.mkdir(0o700 if _is_private_root(root) else 0o777, parents=True, exist_ok=True)
            status = root.lstat()
            # Anyone can put a folder or a link of that name into the temporary directory.
            is_ours = status.st_uid == os.getuid() and stat.S_ISDIR(status.st_mode)
            if _is_private_root(root) and not is_ours:
                raise PermissionError(f"{root} belongs to someone else")
            return create()
        except (FileNotFoundError, FileExistsError):
            if not attempts_left:
                raise
    raise AssertionError("unreachable")


def create_ledger_file(folder: Path, rank: int) -> int:
    """Creates a rank's empty ledger, and the folders above it. Returns the descriptor."""

    def create() -> int:
        folder.mkdir(0o700, exist_ok=True)
        return os.open(ledger_path(folder, rank), os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)

    return make_root(folder.parent, create)


def claim_message(folder: Path, text: str) -> bool:
    """Whether the caller is the first of the job on this host to say this. True if the folder cannot tell."""
    try:
        _claim_path(folder, text).touch(0o600, exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def is_message_claimed(folder: Path, text: str) -> bool:
    return os.path.exists(_claim_path(folder, text))


def _claim_path(folder: Path, text: str) -> Path:
    return folder / f"warned-{zlib.crc32(ascii(text).encode())}"


def remove(folder: Path) -> None:
    """Removes our files only, and the folder if that empties it."""
    with contextlib.suppress(OSError):
        for path in list(folder.iterdir()):
            if _OUR_FILES.fullmatch(path.name):
                path.unlink(missing_ok=True)
        folder.rmdir()
        if _is_private_root(folder.parent):
            folder.parent.rmdir()


def remove_if_all_closed_cleanly(folder: Path) -> None:
    """Removes the folder of a job that left nothing to explain: no report, and only clean closes."""
    try:
        for path in ledgers_in(folder):
            with path.open("rb") as file:
                if read_header(file.fileno()).phase != layout.CLOSED_CLEANLY:
                    return
        if not (folder / FILE_NAME).exists():
            remove(folder)
    except (OSError, layout.UnreadableError):
        return


def is_locked(fd: int) -> bool:
    """Whether the rank of this ledger still runs, as shown by the shared lock that it holds.

    If not, the caller holds an exclusive lock until it closes `fd`.
    """
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def is_in_use(folder: Path) -> bool:
    """Whether any rank of this job still has its ledger open."""
    for path in ledgers_in(folder):
        with path.open("rb") as file:
            if is_locked(file.fileno()):
                return True
    return False


def job_folders(root: Path) -> list[Path]:
    """The folders of the jobs in this root, newest first."""
    dated = []
    for folder in root.iterdir():
        with contextlib.suppress(OSError):
            status = folder.lstat()
            if JOB_NAME.fullmatch(folder.name) and stat.S_ISDIR(status.st_mode):
                dated.append((status.st_mtime, folder))
    return [folder for _, folder in sorted(dated, reverse=True)]


def prune(root: Path) -> None:
    """Removes the folders of this user's ended jobs, beyond `MAX_KEPT_JOBS` and `MAX_KEPT_SECONDS`."""
    with contextlib.suppress(OSError):
        kept = 0
        for folder in job_folders(root):
            with contextlib.suppress(OSError):
                status = folder.stat()
                if status.st_uid != os.getuid() or is_in_use(folder):
                    continue
                if kept < MAX_KEPT_JOBS and time.time() - status.st_mtime < MAX_KEPT_SECONDS:
                    kept += 1
                else:
                    remove(folder)
