"""What is shown while a command works: a progress bar, and a note if the kernels are slow."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from qtool.cli.output import Printer, elided, printable

_PATIENCE_SECONDS = 0.5
#: With NumPy's kernels, so many bytes of GGUF's blocks take several seconds to encode.
_LONG_JOB_BYTES = 16 << 20
#: Widths in characters. The figures are the share that is done, the speed and the time left.
_FIGURES, _SIZES, _LEAST_BAR, _WIDEST_BAR, _LEAST_LABEL = 26, 16, 10, 40, 24

Advance = Callable[[int], None]


@dataclass(kw_only=True)
class ProgressDisplay:
    """It is called at the start of each stage of a command's work."""

    shows_bars: bool
    #: Whether it is still to be said that the NumPy backend is in use, if it is.
    notes_backend: bool

    def __call__(self, total: int, in_bytes: bool = True) -> AbstractContextManager[Advance | None]:
        # Work that is counted in tokens runs a model, and is always long.
        if self.notes_backend and (total >= _LONG_JOB_BYTES or not in_bytes):
            self.notes_backend = False
            _note_slow_backend()
        return _bar(total, in_bytes) if self.shows_bars else nullcontext()


def _note_slow_backend() -> None:
    from qtool import kernels

    if kernels.backend() == "numpy":
        is_chosen = os.environ.get("QTOOL_BACKEND") and "native" in kernels.available()
        advice = "unset QTOOL_BACKEND" if is_chosen else "install qtool again with a C compiler"
        message = "the NumPy backend is in use, so this may take many times as long as it needs to"
        Printer(sys.stderr).message("note", f"{message}; for the C kernels, {advice}")


@contextmanager
def _bar(total: int, in_bytes: bool) -> Iterator[Advance]:
    """It appears only once the work has proved to be long."""
    from qtool.scheduler import activity

    label, due, done, shown = activity.get(), time.monotonic() + _PATIENCE_SECONDS, 0, None
    with ExitStack() as stack:

        def advance(nbytes: int) -> None:
            nonlocal done, shown
            done += nbytes
            if shown is None and time.monotonic() > due:
                shown = stack.enter_context(_progress(label, total, done, in_bytes))
            if shown:
                shown.update(shown.task_ids[0], completed=done)

        yield advance


def _progress(label: str, total: int, done: int, in_bytes: bool) -> Any:
    from rich import progress
    from rich.console import Console

    console = Console(file=sys.stderr)
    room = console.width - _FIGURES
    label = elided(printable(label), max(room - _LEAST_BAR, _LEAST_LABEL))
    shows_sizes = in_bytes and room - len(label) >= _SIZES + _LEAST_BAR
    room -= len(label) + _SIZES * shows_sizes
    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(min(max(room, 1), _WIDEST_BAR)),
        progress.TaskProgressColumn(),
        *[progress.DownloadColumn()] * shows_sizes,
        *[progress.TransferSpeedColumn()] * in_bytes,
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=5,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    display.add_task(label, total=total, completed=done)
    return display
