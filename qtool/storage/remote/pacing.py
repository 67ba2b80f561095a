"""How far ahead remote files are fetched, by whether the link or the processors limit a job."""

import time
from typing import NamedTuple

from qtool.processors import usable_processors


class Window(NamedTuple):
    """The numbers count spans of the largest size."""

    requested_ahead: int
    #: So many are requested together, since waking the threads costs more than sending a request.
    burst: int
    received_ahead: int
    held: int
    #: Whether spans that follow each other in a file come in one request.
    shares_requests: bool


#: Several connections at once carry more than one does.
FOR_THE_LINK = Window(requested_ahead=18, burst=3, received_ahead=4, held=8, shares_requests=False)
#: Each request costs about 2 ms, and what is received long before its turn has left the cache.
FOR_THE_PROCESSORS = Window(
    requested_ahead=32, burst=12, received_ahead=3, held=7, shares_requests=True
)

_FAST_BYTES_PER_SECOND = 800e6
_BUSY_SHARE = 0.6
#: Less than this may have been waiting in buffers, and tells nothing.
_TELLING_BYTES = 64 << 20


class Pacing:
    """How a job has fared since it read the first span of its plan.

    It goes by averages over all that time, since the network's buffers let a slow link seem fast
    for a while.
    """

    def __init__(self) -> None:
        self._bytes = 0
        self._began = self._cpu_began = 0.0

    def note_read(self, nbytes: int) -> None:
        if not self._bytes:
            self._began, self._cpu_began = time.monotonic(), time.process_time()
        self._bytes += nbytes

    def window(self) -> Window:
        seconds = time.monotonic() - self._began
        cpu_seconds = time.process_time() - self._cpu_began
        is_fast = self._bytes > max(_TELLING_BYTES, seconds * _FAST_BYTES_PER_SECOND)
        is_busy = cpu_seconds > seconds * usable_processors() * _BUSY_SHARE
        return FOR_THE_PROCESSORS if is_fast and is_busy else FOR_THE_LINK
