"""Building a folder out of sight, in a way that a repeat of the command can take up again."""

import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

from qtool.errors import QtoolError, counted, from_os_error
from qtool.jsontext import Json, read_object
from qtool.storage.atomic import Slot, hidden_name, rename, require_room, try_lock
from qtool.storage.checksum import checksum_of

_ADVICE = "repeat the command to resume, or delete that folder"
#: The codes of failures that a repeat of the command may not meet again.
_PASSING_FAULTS = ("io", "cluster", "memory")


class Staging:
    """A hidden folder with `files/`, which becomes the destination, and a receipt per shard."""

    def __init__(self, destination: Path, fingerprint: str) -> None:
        self.target = self._resolved(destination)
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
        self.finished: dict[str, Json] = {}  # the receipt of each shard that is in place
        self.require_vacant()

    def _resolved(self, destination: Path) -> Path:
        return Path(os.path.realpath(destination))

    def require_vacant(self) -> None:
        if self.target.exists() and (
            not self.target.is_dir() or any(path != self.root for path in self.target.iterdir())
        ):
            what = "is not empty" if self.target.is_dir() else "is a file"
            message = f"the destination exists and {what}; name a new or empty folder"
            raise QtoolError("not_empty", message, self._label)

    def _receipt_of(self, shard: str) -> Json | None:
        """The receipt of a shard that this very job finished, if the file is still there."""
        with suppress(OSError, QtoolError):
            receipt = read_object(self._receipt(shard))
            if receipt.get("job") == self.fingerprint and (self.files / shard).exists():
                return receipt
        return None

    def record(self, shard: str, receipt: Json) -> None:
        """Note a shard that is now in place. The receipt has the `checksum` of what was written."""
        self._receipt(shard).write_text(json.dumps(receipt | {"job": self.fingerprint}))
        self.finished[shard] = receipt

    def require_room(self, nbytes: int) -> None:
        """What earlier runs left counts as free, since `building` keeps it or gives it back."""
        with suppress(OSError):
            nbytes -= sum(path.stat().st_size for path in self.root.rglob("*") if path.is_file())
        require_room(self.root, nbytes, self._label)

    @contextmanager
    def building(self, shards: Sequence[str]) -> Iterator[None]:
        """Hold the folder; on success give it its name.

        After an interrupt or a fault of the system, finished shards stay for the next run.
        """
        try:
            with self._locked():
                self.require_vacant()
                for shard in shards:  # nothing is synced, so only reading tells what is whole
                    receipt = self._receipt_of(shard)
                    if receipt and receipt["checksum"] == checksum_of(self.files / shard):
                        self.finished[shard] = receipt
                self.tidy()
                yield
                self._commit(shards)
            self._abandon([])
        except BaseException as error:
            failure = from_os_error(error, self._label) if isinstance(error, OSError) else error
            bad_input = isinstance(failure, QtoolError) and failure.code not in _PASSING_FAULTS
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

    def _abandon(self, shards: Iterable[str]) -> int:
        """Remove all but those of the shards that are finished, and count these."""
        with suppress(OSError, QtoolError), self._locked():
            self.finished = {s: r for s in shards if (r := self._receipt_of(s))}
            if self.finished:
                self.tidy()
                return len(self.finished)
            for folder in (self.files, self.root):  # the lock goes last
                shutil.rmtree(folder, ignore_errors=True)
        if sys.platform == "win32":  # where the lock file cannot go while it is open
            with suppress(OSError):
                (self.root / "lock").unlink()
                self.root.rmdir()
        return 0

    def path_for(self, name: str) -> Slot:
        """Where to write a file. Its partial form lies outside `files`, so that a worker which
        is still writing when the folder is committed adds nothing to the result.
        """
        if PurePath(name).anchor or ".." in PurePath(name).parts:  # a remote file's, on Windows
            raise QtoolError("outside_folder", f"'{name}' lies outside this folder", self._label)
        (self.files / name).parent.mkdir(parents=True, exist_ok=True)
        return Slot(self.files / name, self.root)

    def _receipt(self, shard: str) -> Path:
        return self.root / f"{shard.replace('/', '%')}.json"

    def tidy(self) -> None:
        """Remove all but the finished shards, such as what a killed writer left."""
        if not self.finished:
            shutil.rmtree(self.files, ignore_errors=True)
        self.files.mkdir(exist_ok=True)
        kept = {self.files / shard for shard in self.finished}
        for path in {*self.files.rglob("*"), *self.root.glob(".*.partial")} - kept:
            if not path.is_dir():
                path.unlink(missing_ok=True)

    def _commit(self, names: Sequence[str]) -> None:
        self.require_vacant()
        if self.inside:
            self._move_up()
            return
        if self.target.is_dir():
            shutil.copymode(self.target, self.files)
            if sys.platform == "win32":  # elsewhere, renaming replaces an empty folder
                self.target.rmdir()
        rename(self.files, self.target)

    def _move_up(self) -> None:
        # Loaders start from the JSON files, so those appear last.
        paths = sorted(self.files.iterdir(), key=lambda path: path.suffix == ".json")
        try:
            for path in paths:
                rename(path, self.target / path.name)
        except BaseException:
            for path in paths:
                if not path.exists():
                    (self.target / path.name).rename(path)
            raise
