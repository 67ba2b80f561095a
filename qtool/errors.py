"""The one exception that qtool raises, and the findings that it reports without raising."""

import errno
import os
import re
import sys
from collections.abc import Iterable
from typing import Literal, NamedTuple, Self

Severity = Literal["error", "warning", "note"]


class QtoolError(Exception):
    """An expected failure: bad input, bad options, or a file that cannot be read or written.

    `code` is a short, stable word for programs; `message` is for people.
    """

    def __init__(self, code: str, message: str, place: str = "") -> None:
        super().__init__(code, message, place)
        self.code = code
        self._reason = message
        self._place = place

    @property
    def message(self) -> str:
        return f"{self._place}: {self._reason}" if self._place else self._reason

    def __str__(self) -> str:
        return self.message

    def _at(self, place: str) -> Self:
        return self if self._place else type(self)(self.code, self._reason, place)


class NoSuchTensor(QtoolError, KeyError):
    """A KeyError as any mapping raises, and a QtoolError as any expected failure is."""


class Finding(NamedTuple):
    """Something worth telling the user that did not stop the work."""

    code: str
    severity: Severity
    message: str


def place_of(file: str, name: str) -> str:
    """How messages name a tensor."""
    return f"{file}: tensor '{name}'" if file else f"tensor '{name}'" if name else ""


def located(error: QtoolError, place: str) -> QtoolError:
    """The same error, naming the file or tensor `place` unless it names one already."""
    return error._at(place)


def reason_of(error: QtoolError) -> str:
    """The message without its place, for a table that names the tensor anyway."""
    return error._reason


class blame:
    """Name `place` in any QtoolError that escapes. A class, since it is entered per tensor."""

    def __init__(self, place: str) -> None:
        self.place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, QtoolError):
            raise located(error, self.place) from error.__cause__


def from_os_error(error: OSError, place: str = "") -> QtoolError:
    """What the system refused, as an expected failure."""
    code = {FileNotFoundError: "not_found", BrokenPipeError: "closed_pipe"}.get(type(error), "io")
    words = error.strerror or str(error)
    if code == "not_found" and getattr(error, "winerror", None):  # which has several ways to say it
        words = os.strerror(errno.ENOENT)
    return QtoolError(code, words, place or str(error.filename or ""))


def reader_has_gone(error: OSError) -> bool:
    """Whether a write failed because a pipe is closed, which Windows calls an invalid argument."""
    return error.errno == errno.EPIPE or (sys.platform == "win32" and error.errno == errno.EINVAL)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A ' (did you mean ...?)' to append to a message, or '' if nothing is close."""
    import difflib

    close = difflib.get_close_matches(word, list(choices)[:5000], n=1)
    return f" (did you mean '{close[0]}'?)" if close else ""


def listing(names: Iterable[str], most: int = 3) -> str:
    """The first few names, quoted, and how many more there are."""
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(f"'{name}'" for name in names[:most]) + more


def natural_key(name: str) -> list[str | int]:
    """Orders `layer2` before `layer10`."""
    parts = re.split(r"([0-9]{1,30})", name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]


def counted(count: int, noun: str) -> str:
    """'1 tensor', '2,000 tensors'."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
