"""Where a command's work is done: on threads here, or on a cluster, under one progress bar."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from qtool.arrays.pipeline import Advance, Execute, Job, Task, backend, run_tasks, thread_count
from qtool.arrays.prefetch import prefetch

if TYPE_CHECKING:
    from qtool.cluster.client import Workers

#: A Dask scheduler's address or file, a Dask `Client`, or a `concurrent.futures.Executor`.
Cluster = Any
Item = TypeVar("Item")
Outcome = TypeVar("Outcome")
#: What one job on a cluster is given at most: enough to outweigh sending it.
_BATCH_BYTES, _BATCH_ITEMS = 256 << 20, 500


def no_progress(total: int, in_bytes: bool = True) -> AbstractContextManager[Advance]:
    return nullcontext()


#: Given the bytes that a job will move, shows its progress. Only the command line sets this.
progress: ContextVar[Callable[..., AbstractContextManager[Advance]]] = ContextVar(
    "progress", default=no_progress
)
#: What is being done, and to which file. A progress bar starts with it.
activity: ContextVar[str] = ContextVar("activity", default="")


@contextmanager
def doing(description: str) -> Iterator[None]:
    """Label the progress bars of the work in this block, as in "Writing model.gguf"."""
    token = activity.set(description)
    try:
        yield
    finally:
        activity.reset(token)


class Inputs(Protocol):
    """What the scheduler needs to know of the files that its work reads."""

    def landmarks(self) -> dict[Path, str]:
        """Local paths that every worker must see, each with the words that a message calls it."""

    def verify(self) -> None:
        """Raise if a file has changed since it was opened."""


class Scheduler:
    """Runs tasks and jobs. `execute` and `spread` then make sure that no input has changed."""

    def __init__(self, inputs: Inputs, threads: int | None = None, cluster: Cluster = None) -> None:
        backend()  # so that a bad choice of kernels is refused before any work
        self.threads = thread_count(threads)
        self.cluster = cluster
        self._inputs = inputs
        self._threads_each = threads or 1  # a worker runs as many jobs as it has threads
        self._workers: Workers | None = None
        self._held = ExitStack()

    def close(self) -> None:
        self._held.close()

    @contextmanager
    def executing(self, total: int) -> Iterator[Execute]:
        """A function that runs tasks, under one progress bar of `total` bytes."""
        with progress.get()(total) as advance:
            yield lambda tasks: run_tasks(tasks, self.threads, advance)

    def execute(self, tasks: Iterable[Task], total: int = 0) -> None:
        """Run tasks whose `nbytes` add up to `total`."""
        with self.executing(total) as execute:
            execute(tasks)
        self._inputs.verify()

    def perform(
        self, jobs: list[Job], place: object = None
    ) -> Generator[tuple[int, Any], None, None]:
        """Each job's position and result, here or from the cluster, under one progress bar.

        `place` is where they write.
        """
        total = sum(job.nbytes for job in jobs)
        if self.cluster is None or not jobs:
            with self.executing(total) as execute:
                yield from enumerate(job.function(execute) for job in jobs)
            return
        from qtool.cluster.connecting import connect

        self._workers = self._workers or self._held.enter_context(connect(self.cluster))
        landmarks = self._inputs.landmarks()
        if isinstance(place, Path):
            landmarks[place.absolute()] = "the destination"
        with progress.get()(total) as advance:
            yield from self._workers.run(
                jobs, landmarks, self._threads_each, advance or (lambda nbytes: None)
            )

    def spread(
        self,
        function: Callable[[Sequence[Item], Execute], Iterable[Outcome]],
        items: Sequence[Item],
        nbytes: Callable[[Item], int],
    ) -> list[Outcome]:
        """`function(items, execute)`, which gives one small outcome for each item.

        A cluster gets the items in batches, so they and the function must pickle.
        """
        batches = [items] if self.cluster is None else _batches(items, nbytes)
        jobs = [
            Job(partial(_listed, function, batch), sum(map(nbytes, batch))) for batch in batches
        ]
        with closing(self.perform(jobs)) as results:
            outcomes = dict(results)
        self._inputs.verify()
        return [outcome for position in sorted(outcomes) for outcome in outcomes[position]]


def _batches(items: Sequence[Item], nbytes: Callable[[Item], int]) -> list[Sequence[Item]]:
    batches, start, size = [], 0, 0
    limit = min(_BATCH_BYTES, sum(map(nbytes, items)) // 16)
    for stop, item in enumerate(items, 1):
        size += nbytes(item)
        if size > limit or stop - start == _BATCH_ITEMS or stop == len(items):
            batches.append(items[start:stop])
            start, size = stop, 0
    return batches


def _listed(function: Callable[..., Iterable[Any]], items: Any, execute: Execute) -> list[Any]:
    prefetch(items)
    return list(function(items, execute))
