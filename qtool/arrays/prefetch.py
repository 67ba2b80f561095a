"""Telling remote files what a job is about to read, so that they can fetch it ahead of need."""

import io
import pickle
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from qtool.arrays.stored import Stored
from qtool.storage.datafile import DataFile
from qtool.storage.spool import Spool


class _Finder(pickle.Pickler):
    """Pickling visits all that a lazy array depends on, whatever classes it is made of."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.found: list[tuple[Any, int, int]] = []

    def persistent_id(self, part: Any) -> int | None:
        if isinstance(part, Stored):
            file, start, size = part.file, part.offset, part.nbytes
            if hasattr(file, "extent"):  # a member of an archive
                file, start, size = file.extent()
            if isinstance(file, DataFile) and file.remote:
                self.found.append((file.remote, start, min(start + size, file.size)))
        return 0 if isinstance(part, Stored | Spool | np.ndarray) else None


def prefetch(groups: Iterable[object], keep: bool = False) -> None:
    """Each group, an array or anything that holds some, will be read through, in this order.

    With `keep`, more than once, so it is fetched now. It costs nothing unless some file is remote.
    """
    if DataFile.any_remote:
        from qtool.storage.remote import ranges

        ranges.foresee(map(_extents, groups), keep)


def _extents(group: object) -> list[tuple[Any, int, int]]:
    finder = _Finder()
    with suppress(pickle.PicklingError, AttributeError, TypeError):  # it is then read on demand
        finder.dump(group)
    return finder.found
