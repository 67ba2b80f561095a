"""Pipes and devices, which cannot be read twice or written whole."""

import errno
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

from qtool.errors import QtoolError, from_os_error, reader_has_gone
from qtool.storage.datafile import DataFile, LocalFile


def spooled(name: str, label: str, is_wanted: Callable[[bytes], bool]) -> DataFile:
    """Copy a pipe to a file in `TMPDIR`, which vanishes with the process however that ends.

    `is_wanted` is given the first megabyte. If it says no, the copy stops there, since a stream
    of something unknown may never end.
    """
    import tempfile

    if name == "-" and sys.stdin is None:
        raise QtoolError("usage", "standard input is closed")
    with nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as stream:
        if is_terminal(stream):
            raise QtoolError("usage", "this is a terminal; pipe a file in, or name one", label)
        spool = tempfile.TemporaryFile()  # noqa: SIM115 - owned by the LocalFile
        try:
            goes_on = is_wanted(chunk := stream.read(1 << 20))
            while chunk:
                try:
                    spool.write(chunk)
                    spool.flush()
                except OSError as error:
                    where = f"a copy of {label} in {tempfile.gettempdir()} (set by TMPDIR)"
                    raise from_os_error(error, where) from None
                chunk = stream.read(1 << 20) if goes_on else b""
        except BaseException:
            getattr(spool, "raw", spool).close()
            raise
        path = spool.name if isinstance(spool.name, str) else f"/dev/fd/{spool.fileno()}"
        file = LocalFile(Path(path), label, spool=spool, seen=os.fstat(spool.fileno()))
        with suppress(OSError):
            file.origin = os.fstat(stream.fileno())
        return file


@contextmanager
def streaming(name: str) -> Iterator[IO[bytes]]:
    """Open a pipe, a device or (for `-`) standard output for writing.

    After a failure the buffer is not flushed, since the pipe may be full and would block.
    """
    is_stdout = name == "-"
    try:
        if is_stdout:
            sys.stdout.flush()
        with io.FileIO(sys.stdout.fileno() if is_stdout else name, "w", not is_stdout) as raw:
            if is_terminal(raw):
                raise terminal_error(name)
            stream = io.BufferedWriter(raw)
            yield stream
            stream.flush()
    except OSError as error:
        cause = OSError(errno.EPIPE, os.strerror(errno.EPIPE)) if reader_has_gone(error) else error
        raise from_os_error(cause, "stdout" if is_stdout else name) from error


def is_terminal(stream: IO[Any]) -> bool:
    """On Windows `isatty` holds for any device, NUL included, but only a console has a mode."""
    if sys.platform == "win32" and stream.isatty():
        import ctypes
        import msvcrt

        handle, mode = ctypes.c_void_p(msvcrt.get_osfhandle(stream.fileno())), ctypes.c_ulong()
        return bool(ctypes.WinDLL("kernel32").GetConsoleMode(handle, ctypes.byref(mode)))
    return stream.isatty()


def terminal_error(label: str) -> QtoolError:
    message = "binary data is not written to a terminal; redirect it, or name a file"
    return QtoolError("usage", message, label)
