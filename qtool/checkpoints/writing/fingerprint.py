"""Telling whether the shards of an interrupted run are those that this run would write."""

import hashlib
import os
import pickle
from types import BuiltinFunctionType, FunctionType
from typing import Any

from qtool.checkpoints.sources import Sources
from qtool.checkpoints.writing.plan import Plan
from qtool.schemes.types import QType
from qtool.storage.datafile import DataFile, identity
from qtool.version import VERSION


def fingerprint_of(plan: Plan, sources: Sources) -> str:
    """Equal for two runs only if they write the same bytes.

    A lazy array holds all that decides its bytes: the files that it reads, its recipe, its
    statistics. So the arrays themselves are hashed, as a cluster would be sent them, and no option
    can be forgotten. A plan that reads the caller's memory, or does not pickle, matches no other.
    """
    if sources.reads_memory:
        return os.urandom(32).hex()
    digest = _Digest()
    states = [identity(file.path, file.stat) for file in sources.files]
    digest.write(repr([VERSION, states, plan.source.config]).encode())
    try:
        for name, shard in plan.shards.items():
            _Describer(digest).dump((name, shard.sink.header, shard.sink.arrays))
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, RecursionError):
        return os.urandom(32).hex()
    return digest.sha256.hexdigest()


class _Digest:
    """A file that keeps only the hash of what is written to it."""

    def __init__(self) -> None:
        self.sha256 = hashlib.sha256()

    def write(self, data: bytes) -> None:
        self.sha256.update(data)


class _Describer(pickle.Pickler):
    """Pickles equal plans alike. What it writes is only hashed, and never loaded."""

    def __init__(self, digest: _Digest) -> None:
        super().__init__(digest)
        # Pickle's own memo would show which equal strings and tuples are one object, and that
        # depends on what caches happen to hold. So only instances of classes are remembered.
        self.fast = True
        self._seen: dict[int, int] = {}
        self._kept: list[object] = []  # so that no id is used twice

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, type | FunctionType | BuiltinFunctionType):
            return NotImplemented
        if id(part) in self._seen:
            return int, (self._seen[id(part)],)
        self._seen[id(part)] = len(self._kept)
        self._kept.append(part)
        if isinstance(part, DataFile):  # whose own pickle has its time of access
            return str, (repr(identity(part.path, part.stat)),)
        if isinstance(part, QType):  # which outlives a run, and caches what is asked of it
            return str, (part.name,)
        return NotImplemented
