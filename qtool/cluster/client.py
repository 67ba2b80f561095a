"""Sending jobs to the workers, and gathering what they return."""

import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import closing
from pathlib import Path
from typing import Any

from qtool.arrays.pipeline import Job
from qtool.cluster.worker import perform
from qtool.errors import QtoolError
from qtool.version import VERSION


class Workers:
    """An executor that the caller owns."""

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
        """Each job's position and result, as they finish. A worker must see the `landmarks`.

        The failure that is raised is the first in the jobs' order, as in a local run.
        """
        waiting: dict[futures.Future[Any], tuple[int, int]] = {}
        failure: BaseException | None = None
        try:
            for position, job in enumerate(jobs):
                description = pickle.dumps((landmarks, threads, pickle.dumps(job.function)))
                call = pickle.dumps(_Call(perform, VERSION, description))
                waiting[self.executor.submit(pickle.loads, call)] = position, job.nbytes
            while waiting:
                done = futures.wait(waiting, 1, futures.FIRST_COMPLETED).done
                if not done:
                    self.watch()
                    advance(0)
                for future in filter(waiting.__contains__, done):
                    position, nbytes = waiting.pop(future)
                    if error := _error_of(future):
                        failure = error
                        for later in [each for each, at in waiting.items() if at[0] > position]:
                            later.cancel()
                            del waiting[later]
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


class _Call:
    """Unpickling makes the call. So the scheduler sees only bytes, and needs no qtool."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.call


def _error_of(future: "futures.Future[Any]") -> BaseException | None:
    return futures.CancelledError() if future.cancelled() else future.exception()


def _explained(error: BaseException) -> BaseException:
    if isinstance(error, ImportError) and str(error.name or error).count("qtool"):
        message = f"a worker has no qtool, or an older version than {VERSION}; install the same"
    elif isinstance(error, futures.CancelledError):
        message = "the cluster dropped the work; has its scheduler stopped?"
    elif isinstance(error, futures.BrokenExecutor) or type(error).__name__ == "KilledWorker":
        message = "workers died at this job; see their logs, and give each 500 MB for a thread"
    else:
        return error
    return QtoolError("cluster", message)


def connect(cluster: Any) -> "closing[Workers]":
    """From an executor, a Dask client, or a scheduler's address or file."""
    if isinstance(cluster, futures.Executor):
        return closing(Workers(cluster))
    distributed = sys.modules.get("distributed")
    is_client = distributed and isinstance(cluster, distributed.Client)
    if not is_client and not (isinstance(cluster, str | Path) and str(cluster).strip()):
        wanted = "a Dask scheduler's address or file, a Dask Client, or an Executor"
        raise QtoolError("usage", f"--cluster takes {wanted}, not {cluster!r:.60}")
    from qtool.cluster.dask import DaskWorkers

    return closing(DaskWorkers(cluster))
