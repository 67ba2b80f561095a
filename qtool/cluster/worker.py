"""What runs on a worker."""

import pickle
import socket
import sys
from pathlib import Path
from typing import Any

from qtool.arrays.pipeline import run_tasks
from qtool.errors import QtoolError, from_os_error
from qtool.heap import undo_eager_trimming
from qtool.version import VERSION


def perform(version: str, description: bytes) -> Any:
    """Do one job. Every release keeps this name and `version`, so that a mismatch is explained."""
    host = socket.gethostname()
    if version != VERSION:
        message = f"a worker on {host} has qtool {VERSION}, and this is {version}"
        raise QtoolError("cluster", f"{message}; install the same version everywhere")
    landmarks: dict[Path, str]
    landmarks, threads, job = pickle.loads(description)
    for path, what in landmarks.items():
        if not path.exists():
            message = f"a worker on {host} cannot see {what}; give paths or URLs that all share"
            raise QtoolError("cluster", message)
    advance = None
    if "distributed" in sys.modules:
        from qtool.cluster.dask import stop_when_cancelled

        if advance := stop_when_cancelled():
            undo_eager_trimming()
    try:
        return pickle.loads(job)(lambda tasks: run_tasks(tasks, threads, advance))
    except OSError as error:
        raise from_os_error(error) from None
    except MemoryError:
        raise QtoolError("memory", f"a worker on {host} is out of memory") from None
