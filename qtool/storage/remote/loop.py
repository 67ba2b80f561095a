"""Running requests on fsspec's event loop, which has a thread of its own."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, Generic, TypeVar

from fsspec.asyn import get_loop

Item = TypeVar("Item")
Value = TypeVar("Value")

#: How many requests of one kind are under way at a time.
SIDE_BY_SIDE = 8


def start(work: Coroutine[Any, Any, Value]) -> Future[Value]:
    """Start the work, and do not wait for it."""
    return asyncio.run_coroutine_threadsafe(work, get_loop())


def finish(work: Coroutine[Any, Any, Value]) -> Value:
    """Wait for the work. An interrupt cancels it."""
    future = start(work)
    try:
        return future.result()
    finally:
        future.cancel()


class Operation(Generic[Value]):
    """Work that writes. Unlike a future, it can tell when it has really stopped."""

    def __init__(self, work: Coroutine[Any, Any, Value]) -> None:
        self._must_stop = asyncio.Event()
        self._future = start(self._supervise(work))

    async def _supervise(self, work: Coroutine[Any, Any, Value]) -> Value:
        task, stopping = asyncio.create_task(work), asyncio.create_task(self._must_stop.wait())
        await asyncio.wait([task, stopping], return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        task.cancel()
        return await task

    def result(self) -> Value:
        return self._future.result()

    def stop(self, seconds: float) -> bool:
        """Cancel what is left of it. False if a request is still unanswered after that long."""
        get_loop().call_soon_threadsafe(self._must_stop.set)
        return not wait([self._future], seconds).not_done


async def uninterrupted(request: Awaitable[Value]) -> Value:
    """Put a cancellation off until the request is answered.

    A server may still carry out a write that its client gave up, at any later time.
    """
    task = asyncio.ensure_future(request)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        await _until_ended([task])
        raise
    return task.result()


async def _until_ended(tasks: list[asyncio.Task[Any]]) -> None:
    """Wait, even if cancelled again, and discard what the tasks raise."""
    while not all(task.done() for task in tasks):
        with suppress(asyncio.CancelledError):
            await asyncio.wait(tasks)
    await asyncio.gather(*tasks, return_exceptions=True)


async def each(
    work: Callable[[Item], Awaitable[Value]], items: Iterable[Item], at_once: int = SIDE_BY_SIDE
) -> list[Value]:
    """Work on the items side by side. A failure cancels the rest, and waits for them to end."""
    slots = asyncio.Semaphore(at_once)

    async def work_on(item: Item) -> Value:
        async with slots:
            return await work(item)

    tasks = [asyncio.create_task(work_on(item)) for item in items]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await _until_ended(tasks)
        raise
