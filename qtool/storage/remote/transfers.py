"""Requests whose bodies are received part by part, each when it is asked for.

Until then a part waits in the network's buffers, and takes none of the process's memory.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from fsspec.asyn import get_loop

from qtool.storage.location import RemoteStat
from qtool.storage.remote.loop import start
from qtool.storage.remote.store import Chunk, Store


class Transfer:
    """One part of a request's body."""

    def __init__(self, wanted: range, previous: "Transfer | None") -> None:
        self.wanted = wanted
        #: Consecutive chunks that cover the part. Cancel it if the part is not needed after all.
        self.chunks: Future[list[Chunk]] = Future()
        self.is_receiving = False
        #: Whether the job has come as far as this part, and whether any thread has asked for it.
        self.is_used = self.is_awaited = False
        self.may_receive = asyncio.Event()
        self._previous = previous

    def receive(self) -> None:
        """Let the part arrive, and so the parts before it too."""
        if not self.is_receiving:
            self.is_receiving = True
            previous, self._previous = self._previous, None
            if previous:
                previous.receive()
            get_loop().call_soon_threadsafe(self.may_receive.set)


def request(store: Store, key: str, seen: RemoteStat, parts: Sequence[range]) -> list[Transfer]:
    """Send one request now for consecutive parts of a file."""
    transfers: list[Transfer] = []
    for part in parts:
        transfers.append(Transfer(part, transfers[-1] if transfers else None))
    waiting = deque(transfers)
    fetching = start(_fetch(store, key, seen, waiting))

    def end_if_unwanted(chunks: Future[list[Chunk]]) -> None:
        if chunks.cancelled() and all(transfer.chunks.cancelled() for transfer in list(waiting)):
            fetching.cancel()

    for transfer in transfers:
        transfer.chunks.add_done_callback(end_if_unwanted)
    return transfers


async def _fetch(store: Store, key: str, seen: RemoteStat, waiting: deque[Transfer]) -> None:
    async def hand_over(chunks: list[Chunk]) -> None:
        """Give each finished part its chunks, and wait until the next part may be received."""
        while waiting and chunks and chunks[-1].stop >= waiting[0].wanted.stop:
            finished = waiting.popleft()
            own, chunks[:] = _split(chunks, finished.wanted.stop)
            with suppress(InvalidStateError):  # it was cancelled
                finished.chunks.set_result(own)
        if waiting:
            if all(transfer.chunks.cancelled() for transfer in waiting):
                raise asyncio.CancelledError
            await waiting[0].may_receive.wait()

    try:
        wanted = range(waiting[0].wanted.start, waiting[-1].wanted.stop)
        await hand_over(await store.fetch(key, seen, wanted, hand_over))
    except Exception as error:
        for transfer in waiting:
            with suppress(InvalidStateError):
                transfer.chunks.set_exception(error)
    finally:
        while waiting:
            waiting.pop().chunks.cancel()


def _split(chunks: list[Chunk], offset: int) -> tuple[list[Chunk], list[Chunk]]:
    """The bytes before an offset in the file, and those from it on."""
    before = [Chunk(at, data[: offset - at]) for at, data in chunks if at < offset]
    after = [
        Chunk(max(at, offset), data[max(0, offset - at) :])
        for at, data in chunks
        if at + len(data) > offset
    ]
    return before, after
