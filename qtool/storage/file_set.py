"""Several files that belong together, and replace their predecessors all at once or not at all."""

import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from qtool.errors import QtoolError
from qtool.storage.atomic import (
    copy_permissions,
    partial_name,
    remove_abandoned,
    rename,
    sync,
    written_path,
)
from qtool.storage.staging import Staging


class FileSet(Staging):
    """The parts of a split file, or a model and its projector.

    They are staged like a folder, and end up beside the destination's name. The files named
    `stale`, which were left there by an earlier set, go at the same time.
    """

    def __init__(self, destination: Path, fingerprint: str, stale: Sequence[str] = ()) -> None:
        super().__init__(destination, fingerprint)
        self._stale = stale

    def _resolved(self, destination: Path) -> Path:
        return destination.absolute()

    def require_vacant(self) -> None:
        """Files that have the set's names are replaced, as a single file is."""

    def _abandon(self, shards: Iterable[str]) -> int:
        """Nothing is left of a run that fails."""
        return super()._abandon([])

    def _commit(self, names: Sequence[str]) -> None:
        """Loaders start from the first file. It leaves first and arrives last, so not even
        SIGKILL can leave a mixture of old and new that loads.
        """
        home = self.target.parent
        places = [written_path(home / name) for name in names]
        stale = [home / name for name in self._stale]
        old = [path for path in (*places, *stale) if os.path.lexists(path)]
        for path in old:
            if path.is_dir():
                raise QtoolError("not_empty", "a folder has this file's name", str(path))
        with ExitStack() as cleanup:
            arrivals = []
            for name, place in zip(names, places, strict=True):
                staged = self.files / name
                if not self._is_on_same_disk(place):
                    remove_abandoned(place)
                    staged = Path(shutil.move(staged, self._scratch_for(place, cleanup)))
                if old:
                    with staged.open("r+b") as file:
                        sync(file.fileno())
                # A part with a new name is as private as the model that it replaces.
                copy_permissions(place if place in old or not old else old[0], staged)
                arrivals.append((staged, place))
            if len(places) == 1 and old == places:  # one rename replaces it, so it is never absent
                rename(*arrivals[0])
                return
            departures = [(path, self._scratch_for(path, cleanup)) for path in old]
            _rename_all([*departures, *reversed(arrivals)])

    def _is_on_same_disk(self, path: Path) -> bool:
        return path.parent.stat().st_dev == self.root.stat().st_dev

    def _scratch_for(self, path: Path, cleanup: ExitStack) -> Path:
        """A name that `path` can be renamed to or from, and that is deleted at the end."""
        if self._is_on_same_disk(path):
            return self.root / partial_name(path)
        scratch = path.with_name(partial_name(path))
        cleanup.callback(scratch.unlink, missing_ok=True)
        return scratch


def _rename_all(moves: list[tuple[Path, Path]]) -> None:
    """Make the moves in order. If one fails or is interrupted, take back those that were made."""
    begun = 0
    try:
        for origin, place in moves:
            begun += 1
            rename(origin, place)
    except BaseException:
        for origin, place in reversed(moves[:begun]):
            if not os.path.lexists(origin):
                place.replace(origin)
        raise
