"""A progress bar that appears only once a job has proved to be long."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_PATIENCE_SECONDS = 0.5


@contextmanager
def bar(total: int, in_bytes: bool = True) -> Iterator[Callable[[int], None]]:
    due, done, shown = time.monotonic() + _PATIENCE_SECONDS, 0, None
    with ExitStack() as stack:

        def advance(nbytes: int) -> None:
            nonlocal done, shown
            done += nbytes
            if shown is None and time.monotonic() > due:
                shown = stack.enter_context(_progress(in_bytes))
                shown.add_task("", total=total, completed=done)
            if shown:
                shown.update(shown.task_ids[0], completed=done)

        yield advance


def _progress(in_bytes: bool) -> Any:
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        *(progress.DownloadColumn(), progress.TransferSpeedColumn()) * in_bytes,
        progress.TimeRemainingColumn(),
        console=Console(file=sys.stderr),
        transient=True,
        refresh_per_second=5,
        redirect_stdout=False,
        redirect_stderr=False,
    )
