"""The threads that compute: tasks run side by side under a memory budget, and finish in order."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from qtool import kernels
from qtool.arrays import boxes
from qtool.errors import QtoolError, located
from qtool.heap import keep_buffers_mapped
from qtool.processors import usable_processors

#: Bytes that all the tasks in flight may hold, and what a value in flight costs on each backend.
BUDGET = 144 << 20
_BYTES_PER_VALUE = {"native": 18, "numpy": 48}

#: Small tasks travel together, because handing one to a thread costs more than its work.
_BATCH_TASKS = 128


class Task(NamedTuple):
    """`work()` runs on any thread; then `done(result)` runs, one at a time and in task order."""

    work: Callable[[], Any]
    done: Callable[[Any], object] | None = None
    size: int = 0  # values that the work holds in memory
    place: str = ""  # the file and tensor to name in an error
    nbytes: int = 0  # what it adds to the progress bar
    late: bool = False  # `work` too runs in order, so it sees all that earlier tasks did


Advance = Callable[[int], None] | None
Execute = Callable[[Iterable[Task]], None]


class Job(NamedTuple):
    """Work that needs no other, so that any process can do it: `function` pickles small."""

    function: Callable[[Execute], Any]
    nbytes: int  # of all its tasks


#: Yield this to have every earlier task done before the next one is even drawn.
BARRIER = Task(lambda: None)


def thread_count(threads: int | None) -> int:
    """The threads asked for, or by default the CPUs that this process may use."""
    if threads is None:
        return usable_processors()
    if not isinstance(threads, int) or threads < 1:
        raise QtoolError("usage", f"threads must be a whole number from 1 up, not {threads!r}")
    return threads


def backend() -> str:
    """The kernels in use, or the reason why QTOOL_BACKEND cannot be honoured."""
    try:
        return kernels.backend()
    except ValueError as error:
        raise QtoolError("usage", str(error)) from None


def run_tasks(tasks: Iterable[Task], threads: int | None = None, advance: Advance = None) -> None:
    """Run the tasks. The first failure in task order is raised, whatever the thread count."""
    _Pool(tasks, thread_count(threads), advance).run()


def _batches(tasks: Iterable[Task]) -> Iterator[list[Task] | None]:
    """Tasks in groups worth a thread's while, with None for a barrier."""
    batch: list[Task] = []
    size = 0
    for task in tasks:
        if task is not BARRIER:
            batch.append(task)
            size += task.size
        if batch and (task is BARRIER or size * 4 >= boxes.PIECE or len(batch) == _BATCH_TASKS):
            yield batch
            batch, size = [], 0
        if task is BARRIER:
            yield None
    if batch:
        yield batch


class _Failure(NamedTuple):
    error: Exception


class _Pool:
    """Threads draw batches in turn. Whichever finishes the oldest batch delivers it.

    There is no thread just for delivering, so data is written from the cache that computed it.
    The calling thread works too, and others start only once a large task has been drawn.
    """

    def __init__(self, tasks: Iterable[Task], threads: int, advance: Advance) -> None:
        self._capacity = BUDGET // _BYTES_PER_VALUE[backend()]
        self._unstarted = min(threads, self._capacity // boxes.PIECE) - 1
        self._window = 2 * (self._unstarted + 1)
        self._batches = _batches(tasks)
        self._advance = advance
        self._helpers: list[threading.Thread] = []
        self._drawing = threading.Lock()
        self._state = threading.Condition()
        self._drawn = self._delivered = self._load = 0
        self._finished: dict[int, tuple[list[Task], list[Any]]] = {}
        self._error: BaseException | None = None

    def run(self) -> None:
        try:
            self._serve()
            self._wait(lambda: self._delivered == self._drawn)
        except BaseException as error:  # an interrupt, which must stop the helpers too
            self._fail(error)
        # After a failure a helper may be stuck writing to a pipe that nobody reads.
        deadline = time.monotonic() + 0.25
        for helper in self._helpers:
            helper.join(max(0, deadline - time.monotonic()) if self._error else None)
        if self._error:
            raise self._error

    def _serve(self) -> None:
        try:
            while drawn := self._draw():
                number, batch = drawn
                self._finish(number, batch, [None if t.late else _attempt(t) for t in batch])
        except Exception as error:
            self._fail(error)

    def _draw(self) -> tuple[int, list[Task]] | None:
        with self._drawing:
            while not self._error:
                batch = next(self._batches, [])
                if batch is None:
                    self._wait(lambda: self._delivered == self._drawn)
                elif batch:
                    return self._admit(batch)
                else:
                    break
        return None

    def _admit(self, batch: list[Task]) -> tuple[int, list[Task]] | None:
        size = sum(task.size for task in batch)

        def has_room() -> bool:
            waiting = self._drawn - self._delivered
            return not waiting or (waiting < self._window and self._load + size <= self._capacity)

        self._wait(has_room)
        with self._state:
            if self._error:
                return None
            self._load += size
            self._drawn += 1
        # Threads only fight over the interpreter lock when every task is tiny.
        is_large = size * 32 >= len(batch) * boxes.PIECE
        # A thread keeps the memory that it has used, so none starts that would only take turns.
        fits = (len(self._helpers) + 2) * size <= self._capacity
        if is_large:
            keep_buffers_mapped()
        if self._unstarted > 0 and is_large and fits:
            self._start_helper()
        return self._drawn - 1, batch

    def _start_helper(self) -> None:
        helper = threading.Thread(target=self._serve, daemon=True)
        self._unstarted -= 1
        try:
            helper.start()
        except RuntimeError:  # the system allows no more threads, and fewer will do
            self._unstarted = 0
        else:
            self._helpers.append(helper)

    def _finish(self, number: int, batch: list[Task], results: list[Any]) -> None:
        with self._state:
            if number != self._delivered:
                self._finished[number] = (batch, results)
                return
        ready: tuple[list[Task], list[Any]] | None = (batch, results)
        while ready and not self._error:
            self._deliver(*ready)
            with self._state:
                self._load -= sum(task.size for task in ready[0])
                self._delivered += 1
                ready = self._finished.pop(self._delivered, None)
                self._state.notify_all()

    def _deliver(self, batch: list[Task], results: list[Any]) -> None:
        for task, early in zip(batch, results, strict=True):
            try:
                if isinstance(early, _Failure):
                    raise early.error
                result = task.work() if task.late else early
                if task.done:
                    task.done(result)
            except QtoolError as error:
                raise located(error, task.place) from None
        if self._advance:
            self._advance(sum(task.nbytes for task in batch))

    def _wait(self, ready: Callable[[], bool]) -> None:
        with self._state:
            self._state.wait_for(lambda: self._error is not None or ready())

    def _fail(self, error: BaseException) -> None:
        with self._state:
            if self._error is None or not isinstance(error, Exception):
                self._error = error
            self._state.notify_all()


def _attempt(task: Task) -> Any:
    try:
        return task.work()
    except Exception as error:
        return _Failure(error)
