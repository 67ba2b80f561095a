"""Turning a job's many reads of remote files into few requests, made ahead of need.

A job says what it will read with `plan_reads`. That is merged and cut into spans, one to a request.
Reading a span sends the requests for those that follow. Their bodies wait in the network's buffers
until their turn is near, so that hiding the delay takes little memory.
"""

import asyncio
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from fsspec.asyn import get_loop

from qtool.errors import QtoolError
from qtool.storage.location import RemoteStat
from qtool.storage.remote.loop import start
from qtool.storage.remote.store import HEAD_BYTES, Chunk, Store

SPAN_BYTES = 8 << 20
#: How many requests are sent ahead of need. These hide a delay of 50 ms at up to 2.5 GB/s.
_REQUESTS_AHEAD = 16
#: How much is received ahead of its turn, and how much is held in all, in spans of that size.
_SPANS_RECEIVED_AHEAD = 2
_SPANS_HELD = 6
#: The spans that were read last are evicted last, since other threads may still be in them.
_RECENT_SPANS = 3
_MAX_TRANSFERS = 256
#: A gap this small between two things that are wanted is read with them.
_GAP_BYTES = 4 << 10
#: How many of the spans before it are searched for one that a span can be merged into.
_MERGE_CANDIDATES = 32


def read_ahead_bytes() -> int:
    return _SPANS_RECEIVED_AHEAD * SPAN_BYTES


class Extent(NamedTuple):
    """Bytes that a job will read from first to last, such as one array's."""

    reader: "RangeReader"
    start: int
    stop: int


@dataclass(eq=False)
class _Span:
    """The bytes of one request."""

    reader: "RangeReader"
    start: int
    stop: int
    #: The planned extent in which it begins; None if the read was not planned.
    extent: Extent | None = None
    #: How far into that extent it begins.
    depth: int = 0
    #: Whether a job that keeps to its plan may have come this far.
    is_due: bool = True
    next_planned: "_Span | None" = field(default=None, repr=False)
    was_read: bool = False
    #: For a read that was not planned, the bytes that were read in sequence just before it.
    sequential_bytes: int = 0

    @property
    def size(self) -> int:
        return self.stop - self.start

    def is_only_sampled(self, nbytes: int) -> bool:
        """Whether a read is small, and comes so early that the span could not be held until due."""
        is_far_ahead = not self.is_due and self.depth > read_ahead_bytes()
        is_arriving = self in _transfers and _transfers[self].is_receiving
        return is_far_ahead and not is_arriving and nbytes <= SPAN_BYTES // 8


class _Transfer:
    """The request for a span, which is sent at once. Its body takes memory only after `receive`."""

    def __init__(self, span: _Span) -> None:
        self.is_receiving = False
        self.is_used = False
        self._may_receive = asyncio.Event()
        reader, wanted = span.reader, range(span.start, span.stop)
        self.chunks = start(reader.store.fetch(reader.key, reader.seen, wanted, self._may_receive))

    def receive(self) -> None:
        if not self.is_receiving:
            self.is_receiving = True
            get_loop().call_soon_threadsafe(self._may_receive.set)


_lock = threading.RLock()
_transfers: dict[_Span, _Transfer] = {}  # of all files, the least recently used first


class RangeReader:
    """Fetches the bytes of one version of a remote file."""

    def __init__(self, store: Store, key: str, seen: RemoteStat) -> None:
        self.store, self.key, self.seen = store, key, seen
        #: A fault that outlasted its retries. It ends all later reads, at once.
        self.failure: QtoolError | None = None
        self.planned: list[_Span] = []  # by offset

    def chunks_around(self, offset: int, wanted_stop: int) -> list[Chunk]:
        """Consecutive bytes that include `offset`. The caller will read on to `wanted_stop`."""
        if self.failure:
            raise self.failure
        if offset < len(head := self.store.heads.get(self.key, b"")):
            return [Chunk(0, head)]
        with _lock:
            transfer = _use(self._span_at(offset, wanted_stop))
        try:
            return transfer.chunks.result()
        except QtoolError as error:
            self.failure = error
            raise

    def _span_at(self, offset: int, wanted_stop: int) -> _Span:
        planned = self._planned_at(offset)
        if planned and not planned.is_only_sampled(wanted_stop - offset):
            return planned
        sequential_bytes = 0
        for span in _transfers:
            if span.reader is not self or (planned and span.extent):
                continue
            if span.start <= offset < span.stop:
                return span
            if 0 <= offset - span.stop < _GAP_BYTES:
                sequential_bytes = span.sequential_bytes + span.size
        if planned and sequential_bytes:  # so it is no sample after all
            return planned
        # A reader that keeps going is given more each time, and overshoots by half at most.
        size = min(max(wanted_stop - offset, sequential_bytes // 2, HEAD_BYTES), SPAN_BYTES)
        stop = min(offset + size, self.seen.st_size)
        return _Span(self, offset, stop, sequential_bytes=sequential_bytes)

    def _planned_at(self, offset: int) -> _Span | None:
        count_before = bisect_right(self.planned, offset, key=attrgetter("start"))
        if count_before and offset < self.planned[count_before - 1].stop:
            return self.planned[count_before - 1]
        return None

    def release(self, start: int, stop: int) -> None:
        """Free a span that was read, if it begins at `start` and ends by `stop`."""
        with _lock:
            for span, transfer in list(_transfers.items()):
                is_within = span.reader is self and span.start == start and span.stop <= stop
                if is_within and transfer.is_used:
                    del _transfers[span]

    def close(self) -> None:
        with _lock:
            self.planned = []
            for span in [span for span in _transfers if span.reader is self]:
                _transfers.pop(span).chunks.cancel()


def plan_reads(groups: Iterable[list[Extent]]) -> None:
    """Say what will be read, in order. The extents of one group are read alongside each other."""
    spans: list[_Span] = []
    for span in _cut_into_spans(groups):
        if not _merge_into_recent(spans, span):
            spans.append(span)
    with _lock:
        for span, following in pairwise(spans):
            span.next_planned = following
        for reader in {span.reader for span in spans}:
            reader.planned = []
        for span in sorted(spans, key=attrgetter("start")):
            span.reader.planned.append(span)


def _cut_into_spans(groups: Iterable[Iterable[Extent]]) -> Iterator[_Span]:
    """Cut each extent into equal spans. Those of a group go by how far into theirs they lie."""
    seen: set[Extent] = set()
    for group in groups:
        spans: list[tuple[float, _Span]] = []
        for extent in group:
            size = extent.stop - extent.start
            if extent in seen or size <= 0:
                continue
            seen.add(extent)
            step = _divide_up(size, _divide_up(size, SPAN_BYTES))
            for depth in range(0, size, step):
                start = extent.start + depth
                stop = min(start + step, extent.stop)
                span = _Span(extent.reader, start, stop, extent, depth, is_due=depth == 0)
                spans.append((depth / size, span))
        spans.sort(key=lambda pair: (pair[0], pair[1].start))
        yield from (span for _, span in spans)


def _divide_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def _merge_into_recent(spans: list[_Span], new: _Span) -> bool:
    """Widen a neighbour in the file that will still be in memory when `new` is due, if any."""
    bytes_between = 0
    for span in reversed(spans[-_MERGE_CANDIDATES:]):
        start, stop = min(span.start, new.start), max(span.stop, new.stop)
        largest = min(span.size + new.size + _GAP_BYTES, SPAN_BYTES)
        if span.reader is new.reader and stop - start <= largest:
            span.start, span.stop = start, stop
            return True
        bytes_between += span.size
        if bytes_between > read_ahead_bytes():
            break
    return False


def _use(span: _Span) -> _Transfer:
    """The transfer of a span that is needed now."""
    is_second_pass = span.was_read and span not in _transfers
    transfer = _transfers.pop(span, None) or _Transfer(span)
    _transfers[span] = transfer
    if transfer.is_used:
        return transfer
    transfer.receive()
    transfer.is_used = span.was_read = True
    later = span.next_planned
    while is_second_pass and later and later.extent is span.extent:
        later.was_read = False  # so that the rest of the extent is fetched ahead again
        later = later.next_planned
    if span.next_planned:
        span.next_planned.is_due = True
    if span.is_due:
        _request_following(span)
    _evict()
    return transfer


def _request_following(span: _Span) -> None:
    distance = unfinished = 0
    for _ in range(_MAX_TRANSFERS // 4):
        is_enough = unfinished == _REQUESTS_AHEAD or distance >= _REQUESTS_AHEAD * SPAN_BYTES
        if is_enough or not span.next_planned:
            return
        span = span.next_planned
        distance += span.size
        if span.was_read:
            continue
        if span not in _transfers:
            _transfers[span] = _Transfer(span)
        if distance <= read_ahead_bytes():
            _transfers[span].receive()
        unfinished += not _transfers[span].chunks.done()


def _evict() -> None:
    """Keep within the memory budget, and cancel the requests that nothing came to need."""
    waiting = [span for span, transfer in _transfers.items() if not transfer.is_receiving]
    for span in waiting[: -2 * _REQUESTS_AHEAD]:
        _transfers.pop(span).chunks.cancel()
    held = [span for span, transfer in _transfers.items() if transfer.is_receiving]
    used = [span for span in held if _transfers[span].is_used]
    unused = [span for span in held if not _transfers[span].is_used]
    held_bytes = sum(span.size for span in held)
    for span in (*used[:-_RECENT_SPANS], *unused, *used[-_RECENT_SPANS:]):
        if held_bytes <= _SPANS_HELD * SPAN_BYTES and len(_transfers) <= _MAX_TRANSFERS:
            return
        held_bytes -= span.size
        if not (transfer := _transfers.pop(span)).is_used:
            transfer.chunks.cancel()
