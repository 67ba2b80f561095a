"""Writing a file so that its name only ever holds the old contents or all of the new."""

import glob
import io
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from qtool.arrays import DataFile
from qtool.errors import QtoolError, from_os_error

#: Syncing as it goes keeps each wait short, and a process cannot be interrupted during one.
_SYNC_BYTES = 64 << 20


def refuse_sources(path: Path, sources: Iterable[DataFile]) -> None:
    """Refuse a destination that is one of the sources, by any name or link."""
    with suppress(OSError):
        target = path.stat()
        for source in sources:
            if os.path.samestat(target, source.stat):
                message = f"the destination is the same file as the source {source.label}"
                raise QtoolError("same_file", f"{message}; choose another name", str(path))


def require_room(path: Path, nbytes: int) -> None:
    """Refuse a destination whose folder is missing, cannot be written, or is too full."""
    folder = path.parent
    if not folder.is_dir():
        raise QtoolError("not_found", f"the folder {folder} does not exist; create it", str(path))
    if not os.access(folder, os.W_OK | os.X_OK):
        raise QtoolError("io", f"the folder {folder} is read-only (permission denied)", str(path))
    usage = shutil.disk_usage(folder)
    if nbytes > usage.free and usage.total:  # some network file systems report no size at all
        raise QtoolError(
            "no_space",
            f"not enough free space: the output needs {nbytes:,} bytes and {usage.free:,} are free",
            str(path),
        )


def try_lock(descriptor: int) -> bool:
    """Take a lock that lasts until the file is closed or the process dies. False if it is held."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:  # a file system with no locks
        pass
    return True


def hidden_name(path: Path) -> str:
    """A name for work on `path` that stays within the usual limit of 255 bytes."""
    return f".{path.name[:50]}"


class _Output(io.FileIO):
    """A new file, which with `durable` is synced as it grows."""

    def __init__(self, path: Path, durable: bool) -> None:
        super().__init__(path, "x")
        self.durable = durable
        self._unsynced = 0

    def write(self, data: Any) -> int:
        count = super().write(data)
        self._unsynced += count
        if self.durable and self._unsynced >= _SYNC_BYTES:
            os.fsync(self.fileno())
            self._unsynced = 0
        return count


@contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[IO[bytes]]:
    """A stream whose contents get the name `path` if the block succeeds, and else vanish.

    The data is synced first if it replaces a file, or if `durable`. A link is written through.
    """
    target = Path(os.path.realpath(path))
    _remove_abandoned(target)
    partial = target.with_name(f"{hidden_name(target)}.{os.urandom(4).hex()}.partial")
    try:
        with _Output(partial, durable or target.exists()) as raw:
            try_lock(raw.fileno())
            stream = io.BufferedWriter(raw, 256 << 10)
            yield stream
            stream.flush()
            if raw.durable or target.exists():
                os.fsync(raw.fileno())
            if sys.platform == "win32":  # where an open file cannot be renamed
                raw.close()
            os.replace(partial, target)
    except OSError as error:
        raise from_os_error(error, str(path)) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def _remove_abandoned(target: Path) -> None:
    """Delete what killed runs left. A live run locks its file before it writes anything."""
    for path in target.parent.glob(f"{glob.escape(hidden_name(target))}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError), path.open("r+b") as file:
            if path.stat().st_size and try_lock(file.fileno()):
                path.unlink()
