"""From the value of `--cluster` to workers."""

import sys
from concurrent import futures
from contextlib import closing
from pathlib import Path
from typing import Any

from qtool.cluster.client import Workers
from qtool.cluster.dask import DaskWorkers
from qtool.errors import QtoolError


def connect(cluster: Any) -> "closing[Workers]":
    """Take an executor, a Dask client, or a scheduler's address or file."""
    if isinstance(cluster, futures.Executor):
        return closing(Workers(cluster))
    distributed = sys.modules.get("distributed")
    is_client = distributed and isinstance(cluster, distributed.Client)
    if not is_client and not (isinstance(cluster, str | Path) and str(cluster).strip()):
        wanted = "a Dask scheduler's address or file, a Dask Client, or an Executor"
        raise QtoolError("usage", f"--cluster takes {wanted}, not {cluster!r:.60}")
    return closing(DaskWorkers(cluster))
