"""Calls that can be paused from deep inside, so that many batches go through a network in step.

A network's `forward` takes one batch through all its layers, and what it passes from layer to
layer differs with the architecture. To take every batch through one layer before the next, each
batch's call is given a thread. Only one thread runs at a time, so results do not depend on timing.
"""

import contextvars
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch

_current: contextvars.ContextVar["PausableCall | None"] = contextvars.ContextVar(
    "current", default=None
)


class _Cancelled(BaseException):
    """Unwinds a call that will not be resumed. It is no `Exception`, which would be a failure."""


class PausableCall:
    """A function that runs, without gradients, from each `resume` until it calls `pause`."""

    def __init__(self, function: Callable[[], object]) -> None:
        #: What it gave to `pause`. This is None before it starts and once it has finished.
        self.waiting_at: object = None
        self._function = function
        self._error: BaseException | None = None
        self._is_cancelled = False
        self._resumed, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        context = contextvars.copy_context()
        self._thread = threading.Thread(target=context.run, args=[self._run], daemon=True)

    def resume(self) -> None:
        """Return when the call has paused or finished, and raise what it raises."""
        self.waiting_at = None
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._resumed.release()
        self._paused.acquire()
        if self._error:
            raise self._error

    def cancel(self) -> None:
        self._is_cancelled = True
        self._resumed.release()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        _current.set(self)
        try:
            with torch.no_grad():
                self._function()
        except BaseException as error:
            self._error = error
        self._paused.release()


def pause(place: object) -> None:
    """Hand control back to whoever resumed this call."""
    call = _current.get()
    assert call, "only a PausableCall can pause"
    stop_if_cancelled()
    call.waiting_at = place
    call._paused.release()
    call._resumed.acquire()
    stop_if_cancelled()


def stop_if_cancelled() -> None:
    """Long work calls this now and then, so that an interrupt need not wait for its end."""
    if (call := _current.get()) and call._is_cancelled:
        raise _Cancelled


@contextmanager
def started(functions: Iterable[Callable[[], object]]) -> Iterator[list[PausableCall]]:
    """The calls, each at its first pause. Those that have not finished by the end are cancelled."""
    calls = [PausableCall(function) for function in functions]
    with ExitStack() as stack:
        for call in calls:
            stack.callback(call.cancel)
            call.resume()
        yield calls
