"""A Dask cluster as an executor, with a bound on every wait."""

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qtool.cluster.client import Workers
from qtool.errors import QtoolError
from qtool.extras import optional_package
from qtool.jsontext import read_object

#: Seconds to wait for the scheduler to answer, and for it to have any worker.
CONNECTING, NO_WORKERS = 10.0, 20.0


class DaskWorkers(Workers):
    def __init__(self, cluster: Any) -> None:
        distributed = optional_package("distributed", "cluster", "--cluster")
        self._is_ours = not isinstance(cluster, distributed.Client)
        self._client = _connected(distributed, str(cluster).strip()) if self._is_ours else cluster
        self._address = str(self._client.scheduler.address) if self._client.scheduler else ""
        self._last_seen = time.monotonic()
        if self._client.status != "running":
            raise QtoolError("cluster", "this Dask client is closed")
        super().__init__(self._client.get_executor(pure=False))

    def watch(self) -> None:
        try:
            running = self._client.status == "running"
            workers = running and self._client.nthreads(callback_timeout=CONNECTING)
        except OSError:
            running = workers = False
        if not running:
            raise QtoolError("cluster", "the scheduler has stopped answering", self._address)
        if workers:
            self._last_seen = time.monotonic()
        elif time.monotonic() - self._last_seen > NO_WORKERS:
            message = f"the cluster has had no workers for {NO_WORKERS:.0f} s; start some with: "
            raise QtoolError("cluster", f"{message}dask worker {self._address}")

    def close(self) -> None:
        if self._is_ours:
            self._client.close(timeout=2)


def _connected(distributed: Any, address: str) -> Any:
    # Dask itself would wait for ever for a file to appear.
    if os.path.exists(address) or address.lower().endswith(".json"):
        address = str(read_object(Path(address), "usage").get("address"))
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # failures are raised
    try:
        return distributed.Client(address, timeout=CONNECTING, set_as_default=False)
    except OSError:
        message = (
            f"no Dask scheduler answered in {CONNECTING:.0f} s; start one with: dask scheduler"
        )
    except (ValueError, TypeError) as error:
        message = f"this is no scheduler's address, such as tcp://host:8786, or file ({error})"
    raise QtoolError("cluster", message, address)


def stop_when_cancelled() -> Callable[[int], None] | None:
    """Dask cannot stop a task that has begun, so the task asks as it goes."""
    distributed = optional_package("distributed")
    try:
        worker = distributed.get_worker()
    except ValueError:  # another kind of executor
        return None
    task = worker.state.tasks[worker.get_current_task()]

    def advance(nbytes: int) -> None:
        if task.state == "cancelled":
            raise QtoolError("cluster", "the job was cancelled")

    return advance
