"""Several files that stand for one, and replace their predecessors all together or not at all."""

import os
from collections.abc import Iterable
from pathlib import Path

from qtool.errors import QtoolError
from qtool.storage.atomic import rename
from qtool.storage.staging import Staging


class Parts(Staging):
    """They are staged like a folder, and end up beside the destination's name."""

    def _resolved(self, destination: Path) -> Path:
        return destination.absolute()

    def require_vacant(self) -> None:
        """What is there is replaced, as a single file is."""

    def _abandon(self, shards: Iterable[str]) -> int:
        """Nor is anything left of a run that fails."""
        return super()._abandon([])

    def _commit(self) -> None:
        """Loaders start from the first part. It leaves first and arrives last, so not even
        SIGKILL can leave a mixture of old and new that loads.
        """
        home, names = self.target.parent, sorted(self.finished)
        (aside := self.root / "replaced").mkdir(exist_ok=True)
        old = [name for name in names if os.path.lexists(home / name)]
        for name in old:
            if (home / name).is_dir():
                raise QtoolError("not_empty", "a folder has this part's name", str(home / name))
        for name in names if old else ():
            with (self.files / name).open("r+b") as part:
                os.fsync(part.fileno())
        moves = [(home / name, aside / name) for name in old]
        moves += [(self.files / name, home / name) for name in reversed(names)]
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
