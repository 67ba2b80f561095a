"""Writing a file so that its name only ever holds the old contents or all of the new."""

import errno
import io
import os
import re
import shutil
import stat
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from qtool.errors import QtoolError, from_os_error
from qtool.storage.checksum import Checksum
from qtool.storage.location import Location, Url

#: Syncing as it goes keeps each wait short, and a process cannot be interrupted during one.
_SYNC_BYTES = 64 << 20
_RESERVE_BYTES = 128 << 20
_KEEP_SIZE = 1  # FALLOC_FL_KEEP_SIZE
#: Seconds between tries at a rename, on Windows.
_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0) if sys.platform == "win32" else ()
_HUB_CACHE = re.compile(r"/((models|datasets|spaces)--[^/]+/(blobs|snapshots)|hub/blobs)/")
_MOST_LINKS = 40


class Slot(NamedTuple):
    """A file's name, and the folder where it lies until it is whole."""

    path: Path
    scratch: Path

    @property
    def name(self) -> str:
        return self.path.name


def written_path(path: Path) -> Path:
    """The file that writing `path` replaces: the one that its links lead to.

    A link within or into Hugging Face's cache is replaced itself, because the revisions of a
    model share the files there.
    """
    named = place = Path(os.path.realpath(path.parent), path.name)
    for _ in range(_MOST_LINKS):
        if _HUB_CACHE.search(place.as_posix()):
            return named
        if not place.is_symlink():
            return place
        target = place.parent / place.readlink()
        place = Path(os.path.realpath(target.parent), target.name)
    raise QtoolError("io", os.strerror(errno.ELOOP), str(path))


def require_room(path: Path, nbytes: int, label: str = "") -> None:
    """Refuse a destination whose folder is missing, cannot be written, or is too full."""
    folder, label = path.parent, label or str(path)
    if not folder.is_dir():
        raise QtoolError("not_found", f"the folder {folder} does not exist; create it", label)
    if not os.access(folder, os.W_OK | os.X_OK):
        raise QtoolError("io", f"the folder {folder} is read-only (permission denied)", label)
    usage = shutil.disk_usage(folder)
    if nbytes <= usage.free or not usage.total:  # some network file systems report no size at all
        return
    free = usage.free + sum(partial.stat().st_size for partial in _abandoned(path))
    if nbytes > free:
        message = f"not enough free space: the output needs {nbytes:,} bytes and {free:,} are free"
        raise QtoolError("no_space", message, label)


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


def sync(descriptor: int) -> None:
    """Wait until a file's data would survive a power cut."""
    if sys.platform == "darwin":  # where fsync leaves the data in the drive's own cache
        import fcntl

        with suppress(OSError):  # which network file systems answer
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def copy_permissions(old: Path, new: Path, adding: int = 0) -> None:
    """Give `new` the mode, group and owner of the file that it will replace, where that may be.

    `adding` has more bits for the mode.
    """
    if sys.platform == "win32":
        return
    with suppress(OSError):  # there is no old file, or the file system keeps no modes
        before = old.lstat()
        if not stat.S_ISREG(before.st_mode):
            return
        mode = before.st_mode & 0o777
        with suppress(OSError):
            os.chown(new, -1, before.st_gid)
            os.chown(new, before.st_uid, -1)
        new.chmod(mode | adding)


def rename(origin: Path, target: Path) -> None:
    """`os.replace`, which on Windows waits out a virus scanner's look at a new file."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            return os.replace(origin, target)
        time.sleep(pause)
    return os.replace(origin, target)


def require_replaceable(path: Location) -> None:
    """Windows replaces no file that is open or read-only, which is best learnt before the work."""
    if sys.platform == "win32" and isinstance(path, Path) and path.is_file():
        if not os.access(path, os.W_OK):
            raise QtoolError("io", "the file is read-only (permission denied)", str(path))
        try:
            rename(path, path)
        except PermissionError:
            message = "the file is in use; close the program that has it open, or name another"
            raise QtoolError("io", message, str(path)) from None


def hidden_name(path: Path) -> str:
    """A name for work on `path` that stays within the usual limit of 255 bytes."""
    name = path.name
    return f".{name}" if len(name) <= 50 else f".{name[:50]}~{zlib.crc32(os.fsencode(name)):08x}"


def partial_name(path: Path) -> str:
    """A new name under which `path` can be written. `remove_abandoned` knows such names."""
    return f"{hidden_name(path)}.{os.urandom(4).hex()}.partial"


class _PartialFile(io.FileIO):
    """A new file, which with `durable` is synced as it grows."""

    def __init__(self, path: Path, durable: bool, size: int, checksum: Checksum | None) -> None:
        super().__init__(path, "x")
        self.durable = durable
        self.planned = size if size > _RESERVE_BYTES // 16 else 0
        self.checksum = checksum
        self._unsynced = self._written = self._reserved = 0

    def write(self, data: Any) -> int:
        if self._reserved < min(self.planned, self._written + _RESERVE_BYTES // 2):
            length = min(_RESERVE_BYTES, self.planned - self._reserved)
            _reserve(self.fileno(), self._reserved, length)
            self._reserved += length
        count = super().write(data)
        if self.checksum:
            self.checksum.update(memoryview(data)[:count])
        self._written += count
        self._unsynced += count
        if self.durable and self._unsynced >= _SYNC_BYTES:
            os.fsync(self.fileno())
            self._unsynced = 0
        return count


def _reserve(descriptor: int, offset: int, length: int) -> None:
    """Allocate blocks ahead, if the system can: ext4 then takes a quarter less time to write.

    `os.posix_fallocate` would set the size too, so that a crash could leave zeros for data.
    """
    if sys.platform == "linux":
        import ctypes

        if fallocate := getattr(ctypes.CDLL(None), "fallocate64", None):
            fallocate(descriptor, _KEEP_SIZE, ctypes.c_int64(offset), ctypes.c_int64(length))


def replacing(path: Location, size: int = 0) -> AbstractContextManager[IO[bytes]]:
    """A stream whose contents get the name `path` if the block succeeds, and else vanish.

    A file that is replaced passes on its permissions, and the new data is synced first. A link is
    written through. Knowing the `size` makes writing quicker.
    """
    if isinstance(path, Url):
        return creating(path, str(path), size)
    target = written_path(path)
    require_replaceable(target)
    remove_abandoned(target)
    return creating(target, str(path), size)


def creating(
    target: Location | Slot, label: str, size: int, checksum: Checksum | None = None
) -> AbstractContextManager[IO[bytes]]:
    """Write under another name and rename, or upload. A file's errors name `label`."""
    if isinstance(target, Url):
        from qtool.storage.remote.bucket import uploading

        return uploading(target, size, checksum)
    slot = target if isinstance(target, Slot) else Slot(target, target.parent)
    return _renaming(slot.path, slot.scratch, label, size, checksum)


@contextmanager
def _renaming(
    target: Path, scratch: Path, label: str, size: int, checksum: Checksum | None
) -> Iterator[IO[bytes]]:
    partial = None
    try:
        while True:
            partial = scratch / partial_name(target)
            with _PartialFile(partial, target.exists(), size, checksum) as raw, ExitStack() as held:
                if not try_lock(raw.fileno()) or not partial.exists():
                    continue  # another run took it for abandoned before it could be locked
                # Private data is private from its first byte. A later run must be able to lock it.
                copy_permissions(target, partial, adding=0o600)
                stream = io.BufferedWriter(raw, 64 << 10)
                yield stream
                stream.flush()
                if raw.durable or target.exists():
                    sync(raw.fileno())
                if sys.platform != "win32":  # which renames no open file
                    held.callback(os.close, os.dup(raw.fileno()))  # the copy keeps the lock
                raw.close()  # before it gets its name, since NFS reports failed writes only now
                copy_permissions(target, partial)
                rename(partial, target)
                return
    except OSError as error:
        raise from_os_error(error, label) from error
    finally:
        if partial:
            with suppress(OSError):
                partial.unlink()


def remove_abandoned(target: Path) -> None:
    """Delete the partial files that killed runs left beside `target`."""
    for partial in _abandoned(target):
        with suppress(OSError):
            partial.unlink()


def _abandoned(target: Path) -> Iterator[Path]:
    """What killed runs left, each locked while it is yielded. A live run holds its own lock."""
    pattern = re.compile(re.escape(hidden_name(target)) + r"\.[0-9a-f]{8}\.partial")
    with suppress(OSError):
        for name in filter(pattern.fullmatch, os.listdir(target.parent)):
            with suppress(OSError), target.with_name(name).open("r+b") as file:
                if try_lock(file.fileno()):
                    if sys.platform == "win32":  # which deletes no open file
                        file.close()
                    yield target.with_name(name)
