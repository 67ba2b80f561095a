"""Ending on Ctrl-C and its kin: at once, unless there may be unfinished output to remove."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_STOPPING = [n for n in signal.Signals if n.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")]
_STATUS_CONTROL_C_EXIT = 0xC000013A - (1 << 32)


class Stopped(BaseException):
    """A signal, on its way up the stack. Its argument is the signal's number."""


@contextmanager
def unwinding() -> Iterator[None]:
    """Turn the first signal that would kill the process into `Stopped`, and ignore the rest."""
    is_main = threading.current_thread() is threading.main_thread()
    fatal = [n for n in _STOPPING if is_main and signal.getsignal(n) == signal.SIG_DFL]
    received: list[int] = []
    usual_hook = sys.unraisablehook

    def stop(number: int, frame: FrameType | None) -> None:
        if not received:
            received.append(number)
            raise Stopped(number)

    def unraisable(event: Any) -> None:
        """Python drops an exception that lands in a finalizer, so the signal is sent again."""
        if isinstance(event.exc_value, Stopped):
            threading.Timer(0.01, resend).start()
        else:
            usual_hook(event)

    def resend() -> None:
        signal.raise_signal(received.pop())

    sys.unraisablehook = unraisable
    try:
        for number in fatal:
            signal.signal(number, stop)
        yield
    except Exception:
        if not received:  # otherwise it is only a consequence of being stopped halfway
            raise
    finally:
        sys.unraisablehook = usual_hook
        for number in () if received else fatal:
            signal.signal(number, signal.SIG_DFL)
    if received:
        raise Stopped(received[0])


def die_of(number: int) -> None:
    """Dying of the signal, and not exiting, is what makes a shell loop stop at Ctrl-C."""
    if sys.platform == "win32":  # where a raised signal gives status 3, which means nothing
        os._exit(_STATUS_CONTROL_C_EXIT)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
