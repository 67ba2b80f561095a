"""Building a folder out of sight, in a way that a repeat of the command can take up again."""

import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

from qtool.errors import QtoolError, counted, from_os_error
from qtool.jsontext import Json, read_object
from qtool.storage.atomic import creating, hidden_name, try_lock

#: Syncing makes a job as slow as the disk, which a short one need not be. Shards written in the
#: first seconds are left to the page cache, and so are trusted only until the machine restarts.
_UNSYNCED_SECONDS = 30
_ADVICE = "repeat the command to resume, or delete that folder"


class Staging:
    """A hidden folder with `files/`, which becomes the destination, and a receipt per shard."""

    def __init__(self, destination: Path, fingerprint: str) -> None:
        self.target = Path(os.path.realpath(destination))
        self.fingerprint = fingerprint
        # These folders cannot be replaced, so they are filled from within.
        self.inside = self.target.is_dir() and (
            os.path.ismount(self.target)
            or self.target.samefile(os.curdir)
            or not all(os.access(path, os.W_OK) for path in (self.target, self.target.parent))
        )
        home = self.target if self.inside else self.target.parent
        self.root = home / f"{hidden_name(self.target)}.partial"
        self.files = self.root / "files"
        self._label = str(destination)
        self._start = time.monotonic()
        self.require_vacant()

    def require_vacant(self) -> None:
        if self.target.exists() and (
            not self.target.is_dir() or any(path != self.root for path in self.target.iterdir())
        ):
            what = "is not empty" if self.target.is_dir() else "is a file"
            message = f"the destination exists and {what}; name a new or empty folder"
            raise QtoolError("not_empty", message, self._label)

    def finished(self, shard: str) -> Json | None:
        """What was noted when an earlier run of this very job finished the shard, if one did."""
        with suppress(OSError, QtoolError, KeyError):
            receipt = read_object(self._receipt(shard))
            if receipt["identity"] == self._identity(shard) and receipt["boot"] in ("", _boot()):
                notes: Json = receipt["notes"]
                return notes
        return None

    def stale_bytes(self, kept: list[str]) -> int:
        """The space that `building` will give back."""
        with suppress(OSError):
            return sum(path.stat().st_size for path in self._stale(kept))
        return 0

    @contextmanager
    def building(self, shards: list[str]) -> Iterator[None]:
        """Hold the folder; on success give it its name.

        After an interrupt or a fault of the system, finished shards stay for the next run.
        """
        try:
            with self._locked():
                self.require_vacant()
                self._clear([shard for shard in shards if self.finished(shard) is not None])
                yield
                self._commit()
            self._abandon([])
        except BaseException as error:
            failure = from_os_error(error, self._label) if isinstance(error, OSError) else error
            bad_input = isinstance(failure, QtoolError) and failure.code != "io"
            if isinstance(failure, QtoolError) and failure.code == "busy":
                raise
            if kept := self._abandon([] if bad_input else shards):
                note = f"{self.root} keeps {counted(kept, 'finished shard')}; {_ADVICE}"
                if isinstance(failure, QtoolError):
                    raise QtoolError(failure.code, f"{failure}; {note}") from error
                error.add_note(note)
            raise

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.root.mkdir(exist_ok=True)
        with (self.root / "lock").open("ab") as lock:
            # The run before may have removed the file between our opening and locking it.
            if not try_lock(lock.fileno()) or not os.fstat(lock.fileno()).st_nlink:
                raise QtoolError("busy", "another qtool is writing this folder", self._label)
            yield

    def _abandon(self, shards: list[str]) -> int:
        """Remove all but those of the shards that are finished, and count these."""
        with suppress(OSError, QtoolError), self._locked():
            if kept := [shard for shard in shards if self.finished(shard) is not None]:
                self._clear(kept)
                return len(kept)
            for folder in (self.files, self.root):  # the lock goes last
                shutil.rmtree(folder, ignore_errors=True)
        if sys.platform == "win32":  # where the lock file cannot go while it is open
            with suppress(OSError):
                (self.root / "lock").unlink()
                self.root.rmdir()
        return 0

    @contextmanager
    def shard(self, name: str, notes: Json, is_last: bool) -> Iterator[IO[bytes]]:
        """A stream for a shard. Once it is whole, `notes` as they then are go in its receipt."""
        long_job = time.monotonic() - self._start > _UNSYNCED_SECONDS
        durable = not is_last and (long_job or not _boot())
        with creating(self.path_for(name), durable, os.path.join(self._label, name)) as stream:
            yield stream
        if durable or _boot():
            boot = "" if durable else _boot()
            receipt = {"identity": self._identity(name), "boot": boot, "notes": notes}
            self._receipt(name).write_text(json.dumps(receipt))

    def path_for(self, name: str) -> Path:
        (self.files / name).parent.mkdir(parents=True, exist_ok=True)
        return self.files / name

    def _receipt(self, shard: str) -> Path:
        return self.root / f"{shard.replace('/', '%')}.json"

    def _identity(self, shard: str) -> list[Any]:
        status = (self.files / shard).stat()
        return [self.fingerprint, status.st_size, status.st_mtime_ns]

    def _stale(self, kept: list[str]) -> list[Path]:
        spared = {self.files / shard for shard in kept}
        return [path for path in self.files.rglob("*") if path not in spared and not path.is_dir()]

    def _clear(self, kept: list[str]) -> None:
        if not kept:
            shutil.rmtree(self.files, ignore_errors=True)
        self.files.mkdir(exist_ok=True)
        for path in self._stale(kept):
            path.unlink()

    def _commit(self) -> None:
        self.require_vacant()
        if self.inside:
            self._move_up()
            return
        if self.target.is_dir():
            shutil.copymode(self.target, self.files)
            if sys.platform == "win32":  # elsewhere, renaming replaces an empty folder
                self.target.rmdir()
        self.files.rename(self.target)

    def _move_up(self) -> None:
        # Loaders start from the JSON files, so those appear last.
        paths = sorted(self.files.iterdir(), key=lambda path: path.suffix == ".json")
        try:
            for path in paths:
                path.rename(self.target / path.name)
        except BaseException:
            for path in paths:
                if not path.exists():
                    (self.target / path.name).rename(path)
            raise


@cache
def _boot() -> str:
    """A name for this run of the operating system; '' where there is none to be had."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return ""
