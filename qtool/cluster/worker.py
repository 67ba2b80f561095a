"""What runs on a worker."""

import pickle
import socket
import sys
from pathlib import Path
from typing import Any, NamedTuple

from qtool.arrays.pipeline import Advance, run_tasks
from qtool.errors import QtoolError, from_os_error
from qtool.heap import undo_eager_trimming
from qtool.version import VERSION


class WorkOrder(NamedTuple):
    landmarks: dict[Path, str]  # paths that the worker must see, and what messages call them
    threads: int
    #: The job's function, which is unpickled only once the landmarks are known to be there.
    pickled_function: bytes


def perform(version: str, description: bytes) -> Any:
    """Do one job. Every release keeps this name and `version`, so that a mismatch is explained."""
    host = socket.gethostname()
    if version != VERSION:
        message = f"a worker on {host} has qtool {VERSION}, and this is {version}"
        raise QtoolError("cluster", f"{message}; install the same version everywhere")
    order: WorkOrder = pickle.loads(description)
    for path, what in order.landmarks.items():
        if not path.exists():
            message = f"a worker on {host} cannot see {what}; give paths or URLs that all share"
            raise QtoolError("cluster", message)
    if advance := _stop_when_cancelled():
        undo_eager_trimming()
    try:
        function = pickle.loads(order.pickled_function)
        return function(lambda tasks: run_tasks(tasks, order.threads, advance))
    except OSError as error:
        raise from_os_error(error) from None
    except MemoryError:
        raise QtoolError("memory", f"a worker on {host} is out of memory") from None


def _stop_when_cancelled() -> Advance:
    """On a Dask worker, a progress callback that ends a cancelled job. Elsewhere None.

    Dask cannot stop a task that has begun, so the task looks at its own state as it goes.
    """
    if not (distributed := sys.modules.get("distributed")):
        return None
    try:
        worker = distributed.get_worker()
    except ValueError:  # another kind of executor
        return None
    task = worker.state.tasks[worker.get_current_task()]

    def advance(nbytes: int) -> None:
        if task.state == "cancelled":
            raise QtoolError("cluster", "the job was cancelled")

    return advance
