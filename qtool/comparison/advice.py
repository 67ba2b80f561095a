"""Advice from the readers, in terms of the options that `compare` has."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from qtool.errors import QtoolError, located, reason_of
from qtool.notes import Notes

_PARAMS = re.compile(r"--params(?![\w-])")
#: Options of other commands, which here are keys of the parameters.
_KEY = re.compile(r"--(axis|group-size|block-shape|scale)\b")
_REPEATED = re.compile(r"(`\w+`), or \1|, or the same")


def reworded(message: str, side: str) -> str:
    """`side` is 'a' or 'b'."""
    what, mark, advice = message.rpartition("; ")
    keyed = _KEY.sub(lambda flag: f"`{flag[1].replace('-', '_')}`", advice)
    if mark and keyed != advice:
        where = "" if "--params" in keyed else " in --params"
        message = f"{what}; " + _REPEATED.sub(r"\1", keyed) + where
    return _PARAMS.sub(f"--params-{side}", message)


def advised(error: QtoolError, side: str) -> QtoolError:
    reason = reason_of(error)
    place = error.message.removesuffix(reason).removesuffix(": ")
    return located(QtoolError(error.code, reworded(reason, side)), place)


@contextmanager
def advising(notes: Notes, side: str) -> Iterator[None]:
    """Reword the errors and the notes that come of reading one side."""
    known = len(notes.findings)
    try:
        yield
    except QtoolError as error:
        raise advised(error, side) from error.__cause__
    notes.findings[known:] = [
        n._replace(message=reworded(n.message, side)) for n in notes.findings[known:]
    ]
