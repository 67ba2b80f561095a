"""Building a folder out of sight, in a way that a repeat of the command can take up again."""

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from qtool.checkpoints.atomic import hidden_name, replacing, try_lock
from qtool.errors import QtoolError
from qtool.jsontext import Json, read_object

#: Syncing makes a job as slow as the disk, which a short one need not be. Shards written in the
#: first seconds are left to the page cache, and so are trusted only until the machine restarts.
_UNSYNCED_SECONDS = 30


class Staging:
    """A hidden folder with `files/`, which becomes the destination, and a receipt per shard."""

    def __init__(self, destination: Path, fingerprint: str) -> None:
        self.target = Path(os.path.realpath(destination))
        self.fingerprint = fingerprint
        # A mount point or the working directory cannot be replaced, so it is filled from within.
        self.inside = self.target.is_dir() and (
            os.path.ismount(self.target)
            or self.target == Path.cwd()
            or not os.access(self.target.parent, os.W_OK)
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

    @contextmanager
    def building(self, shards: list[str]) -> Iterator[None]:
        """Hold the folder; on success give it its name.

        After an interrupt or a fault of the system, finished shards stay for the next run.
        """
        self.root.mkdir(exist_ok=True)
        with (self.root / "lock").open("ab") as lock:
            if not try_lock(lock.fileno()):
                raise QtoolError("busy", "another qtool is writing this folder", self._label)
            keep = False
            try:
                self.require_vacant()
                self._clear(spare=[shard for shard in shards if self.finished(shard) is not None])
                yield
                self._commit()
            except BaseException as error:
                bad_input = isinstance(error, QtoolError) and error.code != "io"
                keep = not bad_input and any(self.finished(s) is not None for s in shards)
                raise
            finally:
                if not keep:
                    shutil.rmtree(self.root, ignore_errors=True)
        shutil.rmtree(self.root, ignore_errors=True)  # Windows keeps the lock file until now

    @contextmanager
    def shard(self, name: str, notes: Json, is_last: bool) -> Iterator[IO[bytes]]:
        """A stream for a shard. Once it is whole, `notes` as they then are go in its receipt."""
        long_job = time.monotonic() - self._start > _UNSYNCED_SECONDS
        durable = not is_last and (long_job or not _boot())
        with replacing(self.path_for(name), durable) as stream:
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

    def _clear(self, spare: list[str]) -> None:
        if not spare:
            shutil.rmtree(self.files, ignore_errors=True)
        self.files.mkdir(exist_ok=True)
        spared = {self.files / shard for shard in spare}
        for path in list(self.files.rglob("*")):
            if not path.is_dir() and path not in spared:
                path.unlink()

    def _commit(self) -> None:
        self.require_vacant()
        if self.inside:
            # Loaders start from the JSON files, so those appear last.
            for path in sorted(self.files.iterdir(), key=lambda path: path.suffix == ".json"):
                path.rename(self.target / path.name)
            return
        if self.target.is_dir():
            shutil.copymode(self.target, self.files)
            self.target.rmdir()
        self.files.rename(self.target)


def _boot() -> str:
    """A name for this run of the operating system; '' where there is none to be had."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return ""
