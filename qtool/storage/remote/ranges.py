"""Turning a job's many reads of remote files into few requests, made ahead of need.

A job says what it will read with `plan_reads`. That is merged and cut into spans. Reading a span
sends the requests for those that follow. They are received only when their turn is near, so that
hiding the delay takes little memory.
"""

import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from qtool.errors import QtoolError
from qtool.storage.location import RemoteStat
from qtool.storage.remote.pacing import Pacing, Window
from qtool.storage.remote.store import HEAD_BYTES, Chunk, Store
from qtool.storage.remote.transfers import Transfer, request

SPAN_BYTES = 8 << 20
#: The spans that were read last are evicted last, since other threads may still be in them.
_RECENT_SPANS = 3
#: How many spans may be requested at a time, and how many of them may wait to be received.
_MAX_TRANSFERS, _MAX_WAITING = 256, 40
#: A gap this small between two things that are wanted is read with them.
_GAP_BYTES = 4 << 10
#: How many of the spans before it are searched for one that a span can be merged into.
_MERGE_CANDIDATES = 32


def nearby_bytes() -> int:
    """How far apart two reads may be for what the first fetched to be still held at the second."""
    return 2 * SPAN_BYTES


class Extent(NamedTuple):
    """Bytes that a job will read from first to last, such as one array's."""

    reader: "RangeReader"
    start: int
    stop: int


@dataclass(eq=False)
class _Span:
    """Bytes that are received, held and freed together."""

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
    #: Shared by the spans of a plan.
    pacing: Pacing = field(default_factory=Pacing)
    #: For a read that was not planned, the bytes that were read in sequence just before it.
    sequential_bytes: int = 0

    @property
    def size(self) -> int:
        return self.stop - self.start

    def is_only_sampled(self, nbytes: int) -> bool:
        """Whether a read is small, and comes so early that the span could not be held until due."""
        return not self.is_due and self.depth > nearby_bytes() and nbytes <= SPAN_BYTES // 8


_lock = threading.RLock()
_transfers: dict[_Span, Transfer] = {}  # of all files, the least recently used first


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
            span, is_sample = self._span_at(offset, wanted_stop)
            is_first_read = not (is_sample or span.was_read)
            transfer = _transfers[span] if is_sample else _use(span)
            transfer.is_awaited |= is_sample
        try:
            chunks = transfer.chunks.result()
        except QtoolError as error:
            self.failure = error
            raise
        if is_first_read:
            span.pacing.note_read(span.size)
        return chunks

    def _span_at(self, offset: int, wanted_stop: int) -> tuple[_Span, bool]:
        """The span to read from, and whether it is only looked into while it is held for later."""
        planned = self._planned_at(offset)
        if planned and not planned.is_only_sampled(wanted_stop - offset):
            return planned, False
        if planned and planned in _transfers and _transfers[planned].is_receiving:
            return planned, True
        return self._unplanned_span(offset, wanted_stop, planned), False

    def _unplanned_span(self, offset: int, wanted_stop: int, planned: _Span | None) -> _Span:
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
            span.next_planned, following.pacing = following, span.pacing
        for reader in {span.reader for span in spans}:
            reader.planned = []
        for span in sorted(spans, key=attrgetter("start")):
            span.reader.planned.append(span)


def _cut_into_spans(groups: Iterable[Iterable[Extent]]) -> Iterator[_Span]:
    """Cut each extent into spans. Those of a group go by how far into theirs they lie."""
    seen: set[Extent] = set()
    for group in groups:
        spans: list[tuple[float, _Span]] = []
        for extent in group:
            size = extent.stop - extent.start
            if extent in seen or size <= 0:
                continue
            seen.add(extent)
            for depth in range(0, size, SPAN_BYTES):
                start = extent.start + depth
                stop = min(start + SPAN_BYTES, extent.stop)
                span = _Span(extent.reader, start, stop, extent, depth, is_due=depth == 0)
                spans.append((depth / size, span))
        spans.sort(key=lambda pair: (pair[0], pair[1].start))
        yield from (span for _, span in spans)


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
        if bytes_between > nearby_bytes():
            break
    return False


def _request(spans: list[_Span]) -> None:
    """Send one request for spans that follow each other in a file."""
    reader, parts = spans[0].reader, [range(span.start, span.stop) for span in spans]
    transfers = request(reader.store, reader.key, reader.seen, parts)
    _transfers.update(zip(spans, transfers, strict=True))


def _use(span: _Span) -> Transfer:
    """The transfer of a span that is needed now."""
    is_second_pass = span.was_read and span not in _transfers
    if span not in _transfers:
        _request([span])
    transfer = _transfers[span] = _transfers.pop(span)
    if transfer.is_used:
        return transfer
    transfer.receive()
    transfer.is_used = transfer.is_awaited = span.was_read = True
    later = span.next_planned
    while is_second_pass and later and later.extent is span.extent:
        later.was_read = False  # so that the rest of the extent is fetched ahead again
        later = later.next_planned
    if span.next_planned:
        span.next_planned.is_due = True
    window = span.pacing.window()
    if span.is_due:
        _request_following(span, window)
    _evict(window.held * SPAN_BYTES)
    return transfer


def _request_following(span: _Span, window: Window) -> None:
    distance = unfinished = 0
    postponed = []
    for _ in range(_MAX_TRANSFERS // 4):
        is_enough = max(unfinished, distance / SPAN_BYTES) >= window.requested_ahead
        if is_enough or not span.next_planned:
            break
        span = span.next_planned
        distance += span.size
        if span.was_read:
            continue
        if distance <= window.received_ahead * SPAN_BYTES:
            if span not in _transfers:
                _request([span])
            _transfers[span].receive()
        elif span not in _transfers:
            postponed.append(span)
        unfinished += span not in _transfers or not _transfers[span].chunks.done()
    if len(postponed) >= window.burst or not span.next_planned:
        for spans in _runs(postponed) if window.shares_requests else ([one] for one in postponed):
            _request(spans)


def _runs(spans: list[_Span]) -> list[list[_Span]]:
    """The spans, grouped where one begins at the end of the one before."""
    runs: list[list[_Span]] = []
    for span in spans:
        if runs and (runs[-1][-1].reader, runs[-1][-1].stop) == (span.reader, span.start):
            runs[-1].append(span)
        else:
            runs.append([span])
    return runs


def _evict(budget: int) -> None:
    """Keep within the memory budget, and cancel the requests that nothing came to need."""
    waiting = [span for span, transfer in _transfers.items() if not transfer.is_receiving]
    for span in waiting[:-_MAX_WAITING]:
        _drop(span)
    held = [span for span, transfer in _transfers.items() if transfer.is_receiving]
    used = [span for span in held if _transfers[span].is_used]
    unused = [span for span in held if not _transfers[span].is_used]
    held_bytes = sum(span.size for span in held)
    for span in (*used[:-_RECENT_SPANS], *unused, *used[-_RECENT_SPANS:]):
        if held_bytes <= budget and len(_transfers) <= _MAX_TRANSFERS:
            return
        held_bytes -= span.size
        _drop(span)


def _drop(span: _Span) -> None:
    if not (transfer := _transfers.pop(span)).is_awaited:
        transfer.chunks.cancel()
