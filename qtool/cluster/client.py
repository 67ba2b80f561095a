"""Sending jobs to the workers, and gathering what they return."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

from qtool.arrays.pipeline import Job
from qtool.cluster.worker import WorkOrder, perform
from qtool.errors import QtoolError
from qtool.version import VERSION


class _Submitted(NamedTuple):
    position: int  # in the list of jobs
    nbytes: int


class Workers:
    """Runs jobs on an executor, which stays the caller's to shut down."""

    def __init__(self, executor: futures.Executor) -> None:
        self.executor = executor

    def watch(self) -> None:
        """Called every second of a wait, to give up on what can never finish."""

    def close(self) -> None:
        pass

    def run(
        self,
        jobs: Iterable[Job],
        landmarks: dict[Path, str],
        threads: int,
        advance: Callable[[int], None],
    ) -> Iterator[tuple[int, Any]]:
        """Each job's position and result, as they finish.

        `landmarks` are paths that every worker must see, each with what a message calls it.
        The failure that is raised is the first in the jobs' order, as in a local run.
        """
        waiting: dict[futures.Future[Any], _Submitted] = {}
        failure: BaseException | None = None
        try:
            for position, job in enumerate(jobs):
                order = WorkOrder(landmarks, threads, pickle.dumps(job.function))
                call = pickle.dumps(_Call(perform, VERSION, pickle.dumps(order)))
                waiting[self.executor.submit(pickle.loads, call)] = _Submitted(position, job.nbytes)
            while waiting:
                done = futures.wait(waiting, timeout=1, return_when=futures.FIRST_COMPLETED).done
                if not done:
                    self.watch()
                    advance(0)
                for future in done:
                    if future not in waiting:  # it was dropped after an earlier job's failure
                        continue
                    position, nbytes = waiting.pop(future)
                    if error := _error_of(future):
                        failure = error
                        _drop_after(position, waiting)
                    else:
                        advance(nbytes)
                        yield position, future.result()
        except futures.BrokenExecutor as error:
            failure = error
        finally:
            for future in waiting:
                future.cancel()
        if failure:
            raise _explained(failure) from failure


def _drop_after(position: int, waiting: "dict[futures.Future[Any], _Submitted]") -> None:
    """Earlier jobs go on, since one of them may fail too, and its error would come first."""
    for future, job in list(waiting.items()):
        if job.position > position:
            future.cancel()
            del waiting[future]


class _Call:
    """A call that is made by unpickling it.

    The scheduler then sees only `pickle.loads` and bytes, so it needs no qtool installed.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.call


def _error_of(future: "futures.Future[Any]") -> BaseException | None:
    return futures.CancelledError() if future.cancelled() else future.exception()


def _explained(error: BaseException) -> BaseException:
    if isinstance(error, ImportError) and "qtool" in str(error.name or error):
        message = f"a worker has no qtool, or an older version than {VERSION}; install the same"
    elif isinstance(error, futures.CancelledError):
        message = "the cluster dropped the work; has its scheduler stopped?"
    elif isinstance(error, futures.BrokenExecutor) or type(error).__name__ == "KilledWorker":
        message = "workers died at this job; see their logs, and give each 500 MB for a thread"
    else:
        return error
    return QtoolError("cluster", message)
