"""Turning a job's many reads of remote files into few requests, made ahead of need.

A job says what it will read with `foresee`. That is merged and cut into spans, one to a request.
Reading a span sends the requests for those that follow. Their bodies wait in the network's buffers
until their turn is near, so that hiding the delay takes little memory.
"""

import asyncio
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter, itemgetter

import numpy as np
from fsspec.asyn import get_loop

from qtool.errors import QtoolError
from qtool.kernels.operands import Data
from qtool.storage.location import Entry, Url
from qtool.storage.remote.store import HEAD_BYTES, SIDE_BY_SIDE, Parts, start
from qtool.storage.spool import Spool

SPAN_BYTES = 8 << 20
#: In spans of the largest size: what is received ahead of its turn, and what is held in all.
_RECEIVED, _HELD = 2, 6
_MOST_SPANS = 256
#: A gap this small between two things that are wanted is read with them.
_GAP = 4 << 10


@dataclass(eq=False)
class _Span:
    file: "Ranges"
    start: int
    stop: int
    extent: int = -1  # which of the foreseen extents it begins in
    depth: int = 0  # how far into that
    #: Whether a reader that keeps to the plan may be here: at an extent's start, or just behind.
    is_due: bool = True
    following: "_Span | None" = field(default=None, repr=False)
    was_read: bool = False
    streak: int = 0  # if not foreseen: the bytes read in sequence just before it

    @property
    def size(self) -> int:
        return self.stop - self.start

    def is_sampled_by(self, nbytes: int) -> bool:
        """Whether a read is small, and comes so early that the span could not be held till due."""
        is_far = not self.is_due and self.depth > _RECEIVED * SPAN_BYTES
        is_coming = self in _transfers and _transfers[self].has_room
        return is_far and not is_coming and nbytes <= SPAN_BYTES // 8


class _Transfer:
    def __init__(self, span: _Span) -> None:
        self.has_room = self.is_used = False
        self._room = asyncio.Event()
        url, seen = span.file.url, span.file.seen
        self.data = start(url.store.fetch(url.key, seen, span.start, span.stop, self._room.wait))

    def admit(self) -> None:
        if not self.has_room:
            self.has_room = True
            get_loop().call_soon_threadsafe(self._room.set)


@dataclass
class _Copy:
    """Part of a file in scratch space, at its own offsets."""

    file: "Ranges"
    spool: Spool
    start: int
    stop: int


_lock = threading.RLock()
_transfers: dict[_Span, _Transfer] = {}  # least recently used first
_copying = threading.Lock()
_copies: deque[_Copy] = deque(maxlen=3)


class Ranges:
    """The bytes of one version of a remote file."""

    def __init__(self, url: Url, seen: Entry) -> None:
        self.url, self.seen = url, seen
        #: A fault that outlasted its retries. It ends all later reads, at once.
        self.failure: QtoolError | None = None
        self.foreseen: list[_Span] = []  # by offset
        self._kept: list[_Copy] = []  # until the file is closed

    def read_runs(self, offsets: Iterable[int], out: Data) -> None:
        """Columns of a large matrix are read from a copy, or each would fetch all of it again."""
        starts = list(offsets)
        low, limit = min(starts, default=0), max(starts, default=0) + out.shape[1]
        spool = self.kept(low, limit)
        if not spool and len(starts) > 1 and limit - low > _RECEIVED * SPAN_BYTES:
            spool = self._copied(low, limit)
        if spool:
            spool.read_runs(starts, out)
            return
        at, data = 0, np.empty(0, np.uint8)
        parts: Parts = []
        for offset, row in zip(starts, out, strict=True):
            while row.size:
                if not at <= offset < at + data.size:
                    if not (parts and parts[0][0] <= offset < _end(parts)):
                        parts = self._around(offset, limit)
                    at, found = parts[bisect_right(parts, offset, key=itemgetter(0)) - 1]
                    data = np.frombuffer(found, np.uint8)
                part = data[offset - at : offset - at + row.size]
                row[: part.size] = part
                offset, row = offset + part.size, row[part.size :]

    def _around(self, offset: int, limit: int) -> Parts:
        """Bytes that include `offset`. All up to `limit` are wanted."""
        if self.failure:
            raise self.failure
        if offset < len(head := self.url.store.heads.get(self.url.key, b"")):
            return [(0, head)]
        with _lock:
            span = self._span_at(offset, limit)
            transfer = _use(span)
        try:
            return transfer.data.result()
        except QtoolError as error:
            self.failure = error
            raise

    def _span_at(self, offset: int, limit: int) -> _Span:
        place = bisect_right(self.foreseen, offset, key=attrgetter("start"))
        foreseen = self.foreseen[place - 1] if place else None
        foreseen = foreseen if foreseen and offset < foreseen.stop else None
        if foreseen and not foreseen.is_sampled_by(limit - offset):
            return foreseen
        streak = 0
        for span in _transfers:
            if span.file is not self or (foreseen and span.extent >= 0):
                continue
            if span.start <= offset < span.stop:
                return span
            if 0 <= offset - span.stop < _GAP:
                streak = span.streak + span.size
        if foreseen and streak:
            return foreseen
        # A reader that keeps going is given more each time, and overshoots by half at most.
        size = min(max(limit - offset, streak // 2, HEAD_BYTES), SPAN_BYTES)
        return _Span(self, offset, min(offset + size, self.seen.st_size), streak=streak)

    def _copied(self, low: int, high: int) -> Spool:
        with _copying:
            near = (c for c in _copies if c.file is self and low < c.stop and c.start < high)
            if not (copy := next(near, None)):
                _copies.append(copy := _Copy(self, Spool(self.seen.st_size, True), low, low))
            self._fill(copy.spool, low, copy.start)
            copy.start = min(low, copy.start)
            copy.stop = self._fill(copy.spool, copy.stop, high)
            return copy.spool

    def _fill(self, spool: Spool, at: int, stop: int) -> int:
        """Copy up to `stop` and on to the end of its span, and tell where that is."""
        while at < stop:
            parts = self._around(at, stop)
            for offset, data in parts:
                spool.write(offset, np.frombuffer(data, np.uint8))
            with _lock:  # it would only push out what is still needed
                for span in [s for s in _transfers if s.file is self and s.start == at]:
                    if span.stop <= stop and _transfers[span].is_used:
                        del _transfers[span]
            at = _end(parts)
        return at

    def kept(self, low: int, high: int) -> Spool | None:
        return next((c.spool for c in self._kept if c.start <= low and high <= c.stop), None)

    def keep(self, low: int, high: int) -> Spool:
        """Copy these bytes to scratch space now, and from then on read them from there."""
        if not (spool := self.kept(low, high)):
            spool = Spool(self.seen.st_size, True)
            self._kept.append(_Copy(self, spool, low, self._fill(spool, low, high)))
        return spool

    def copy(self) -> Spool:
        """`keep` all of the file."""
        foresee([[(self, 0, self.seen.st_size)]])
        return self.keep(0, self.seen.st_size)

    def verify(self) -> Future[None]:
        if self.failure:
            raise self.failure
        return start(self.url.store.verify(self.url.key, self.seen))

    def close(self) -> None:
        with _lock:
            self.foreseen, self._kept = [], []
            for span in [span for span in _transfers if span.file is self]:
                _transfers.pop(span).data.cancel()
            for copy in [copy for copy in _copies if copy.file is self]:
                _copies.remove(copy)


def _end(parts: Parts) -> int:
    return parts[-1][0] + len(parts[-1][1])


Extent = tuple[Ranges, int, int]


def foresee(groups: Iterable[list[Extent]], keep: bool = False) -> None:
    """What will be read, in order; the extents of one group are read alongside each other."""
    if keep:
        extents = [extent for group in groups for extent in group if extent[1] < extent[2]]
        foresee([extent] for extent in extents)
        for file, begin, end in extents:
            file.keep(begin, end)
        return
    spans: list[_Span] = []
    for part in _cut(groups):
        passed, file, begin, end = 0, part.file, part.start, part.stop
        for span in reversed(spans[-32:]):
            low, high = min(span.start, begin), max(span.stop, end)
            if span.file is file and high - low <= min(span.size + end - begin + _GAP, SPAN_BYTES):
                span.start, span.stop = low, high
                break
            if (passed := passed + span.size) > _RECEIVED * SPAN_BYTES:
                spans.append(part)
                break
        else:
            spans.append(part)
    with _lock:
        for span, following in pairwise(spans):
            span.following = following
        for file in {span.file for span in spans}:
            file.foreseen = []
        for span in sorted(spans, key=attrgetter("start")):
            span.file.foreseen.append(span)


def _cut(groups: Iterable[Iterable[Extent]]) -> Iterator[_Span]:
    """Each extent once, in equal parts, ordered within its group by how far into it they lie."""
    known: set[Extent] = set()
    for group in groups:
        parts = []
        for extent in group:
            file, begin, end = extent
            if extent not in known and begin < end and not file.kept(begin, end):
                known.add(extent)
                step = -((begin - end) // -((begin - end) // SPAN_BYTES))
                for at in range(begin, end, step):
                    span = _Span(file, at, min(at + step, end), len(known), at - begin)
                    span.is_due = at == begin
                    parts.append(((at - begin) / (end - begin), at, span))
        yield from (span for *_, span in sorted(parts, key=itemgetter(0, 1)))


def _use(span: _Span) -> _Transfer:
    """The transfer of a span that is needed now."""
    is_again = span.was_read and span not in _transfers
    transfer = _transfers[span] = _transfers.pop(span) if span in _transfers else _Transfer(span)
    if not transfer.is_used:
        transfer.admit()
        transfer.is_used = span.was_read = True
        later = span.following
        while is_again and later and later.extent == span.extent:  # another pass over its tensor
            later.was_read, later = False, later.following
        if span.following:
            span.following.is_due = True
        if span.is_due:
            _look_ahead(span)
        _evict()
    return transfer


def _look_ahead(span: _Span) -> None:
    distance = waiting = 0
    for _ in range(_MOST_SPANS // 4):
        if not span.following or waiting == SIDE_BY_SIDE or distance >= SIDE_BY_SIDE * SPAN_BYTES:
            return
        span = span.following
        distance += span.size
        if span.was_read:
            continue
        if span not in _transfers:
            _transfers[span] = _Transfer(span)
        if distance <= _RECEIVED * SPAN_BYTES:
            _transfers[span].admit()
        waiting += not _transfers[span].data.done()


def _evict() -> None:
    """What has been used goes first. Requests that nothing came to need are given up."""
    idle = [span for span, transfer in _transfers.items() if not transfer.has_room]
    for span in idle[: -2 * SIDE_BY_SIDE]:
        _transfers.pop(span).data.cancel()
    held = [span for span, transfer in _transfers.items() if transfer.has_room]
    used = [span for span in held if _transfers[span].is_used]
    total = sum(span.size for span in held)
    for span in (*used[:-3], *(span for span in held if not _transfers[span].is_used), *used[-3:]):
        if total <= _HELD * SPAN_BYTES and len(_transfers) <= _MOST_SPANS:
            return
        total -= span.size
        if not (transfer := _transfers.pop(span)).is_used:
            transfer.data.cancel()
