"""The CRC-32 of data that is read in runs, in any order and by any thread, with no second pass."""

import threading
import zlib
from bisect import bisect
from functools import cache

from qtool.kernels.operands import Data

#: CRC-32's polynomial. Here the highest bit of a number is the coefficient of x^0.
_POLYNOMIAL = 0xEDB88320
_X_TO_THE_8 = 1 << 23
#: Of more separate stretches than this, no track is kept.
_MOST_STRETCHES = 256


class RunningCrc:
    """The CRC of the whole is the XOR of each run's own, times x^8 for every byte after it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._total = 0
        self._edges: list[int] = []  # the start and the stop of each stretch that is counted
        self._lock = threading.Lock()

    @property
    def value(self) -> int | None:
        """None until every byte has been added."""
        with self._lock:
            return self._total if self._edges == [0, self._size] else None

    def add(self, start: int, run: Data) -> None:
        """Count a contiguous run of bytes, unless some of them are counted already."""
        stop = start + run.size
        with self._lock:
            if self._place_for(start, stop) is None:
                return
        share = _followed_by(zlib.crc32(run.data), self._size - stop)
        with self._lock:
            if (place := self._place_for(start, stop)) is not None:
                self._total ^= share
                self._edges[place:place] = start, stop
                for joint in (place + 1, place - 1):  # stretches that touch become one
                    pair = self._edges[joint : joint + 2] if joint > 0 else []
                    if len(pair) == 2 and pair[0] == pair[1]:
                        del self._edges[joint : joint + 2]

    def _place_for(self, start: int, stop: int) -> int | None:
        """Where a run goes among the edges, if it lies wholly in a gap."""
        place = bisect(self._edges, start)
        overlaps = place % 2 or (place < len(self._edges) and self._edges[place] < stop)
        return None if overlaps or len(self._edges) > 2 * _MOST_STRETCHES else place


def _followed_by(crc: int, nbytes: int) -> int:
    for bit in range(nbytes.bit_length()):
        if nbytes >> bit & 1:
            crc = _multiply(crc, _shift_of(bit))
    return crc


@cache
def _shift_of(bit: int) -> int:
    """x^(8 * 2^bit), modulo the polynomial."""
    return _multiply(_shift_of(bit - 1), _shift_of(bit - 1)) if bit else _X_TO_THE_8


def _multiply(a: int, b: int) -> int:
    product = 0
    for bit in range(31, -1, -1):
        if a >> bit & 1:
            product ^= b
        b = (b >> 1) ^ (_POLYNOMIAL if b & 1 else 0)
    return product
