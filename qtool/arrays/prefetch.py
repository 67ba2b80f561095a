"""Telling remote files what a job is about to read, so that they can fetch it ahead of need."""

import io
import pickle
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from qtool.arrays.stored import Stored
from qtool.storage.spool import Spool


class _Finder(pickle.Pickler):
    """Pickling visits all that a lazy array depends on, whatever classes it is made of."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.found: list[Stored] = []

    def persistent_id(self, part: Any) -> int | None:
        if isinstance(part, Stored):
            self.found.append(part)
        return 0 if isinstance(part, Stored | Spool | np.ndarray) else None


def prefetch(groups: Iterable[object], keep: bool = False) -> None:
    """Each group, an array or anything that holds some, will be read through, in this order.

    With `keep`, more than once, so it is fetched now. It costs nothing unless some file is remote.
    """
    if "qtool.storage.remote.file" not in sys.modules:  # so no URL has been opened
        return
    from qtool.storage.remote.file import FileRange, RemoteFile, prefetch_ranges

    def remote_ranges(group: object) -> list[FileRange]:
        ranges = []
        for array in _stored_arrays(group):
            file, start, size = array.file, array.offset, array.nbytes
            if hasattr(file, "extent"):  # a member of an archive
                file, start, size = file.extent()
            if isinstance(file, RemoteFile):
                ranges.append(FileRange(file, start, min(start + size, file.size)))
        return ranges

    prefetch_ranges(map(remote_ranges, groups), keep)


def _stored_arrays(group: object) -> list[Stored]:
    finder = _Finder()
    with suppress(pickle.PicklingError, AttributeError, TypeError):  # it is then read on demand
        finder.dump(group)
    return finder.found
