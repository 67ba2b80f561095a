"""A Dask cluster as an executor, with a bound on every wait."""

import logging
import os
import time
from pathlib import Path
from typing import Any

from qtool.cluster.client import Workers
from qtool.errors import QtoolError
from qtool.extras import optional_package
from qtool.jsontext import read_object

#: How long to wait for the scheduler to answer, and for it to have any worker.
CONNECTING_SECONDS = 10.0
NO_WORKERS_SECONDS = 20.0


class DaskWorkers(Workers):
    def __init__(self, cluster: Any) -> None:
        distributed = optional_package("distributed", "cluster", "--cluster")
        self._is_ours = not isinstance(cluster, distributed.Client)
        self._client = _connected(distributed, str(cluster).strip()) if self._is_ours else cluster
        self._address = str(self._client.scheduler.address) if self._client.scheduler else ""
        self._last_had_workers = time.monotonic()
        if self._client.status != "running":
            raise QtoolError("cluster", "this Dask client is closed")
        super().__init__(self._client.get_executor(pure=False))

    def watch(self) -> None:
        try:
            running = self._client.status == "running"
            workers = running and self._client.nthreads(callback_timeout=CONNECTING_SECONDS)
        except OSError:
            running = workers = False
        if not running:
            raise QtoolError("cluster", "the scheduler has stopped answering", self._address)
        if workers:
            self._last_had_workers = time.monotonic()
        elif time.monotonic() - self._last_had_workers > NO_WORKERS_SECONDS:
            message = f"the cluster has had no workers for {NO_WORKERS_SECONDS:.0f} s"
            raise QtoolError("cluster", f"{message}; start some with: dask worker {self._address}")

    def close(self) -> None:
        if self._is_ours:
            self._client.close(timeout=2)


def _connected(distributed: Any, address: str) -> Any:
    # Dask itself would wait for ever for a file to appear.
    if os.path.exists(address) or address.lower().endswith(".json"):
        address = str(read_object(Path(address), "usage").get("address"))
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # failures are raised
    try:
        return distributed.Client(address, timeout=CONNECTING_SECONDS, set_as_default=False)
    except OSError:
        message = f"no Dask scheduler answered in {CONNECTING_SECONDS:.0f} s"
        message += "; start one with: dask scheduler"
    except (ValueError, TypeError) as error:
        message = f"this is no scheduler's address, such as tcp://host:8786, or file ({error})"
    raise QtoolError("cluster", message, address)
