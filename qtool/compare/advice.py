"""Advice from the readers, in terms of the options that `compare` has."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from qtool.commands.run import Run
from qtool.errors import QtoolError, located, reason_of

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
def advising(run: Run, side: str) -> Iterator[None]:
    """Reword the errors and the notes that come of reading one side."""
    known = len(run.notes)
    try:
        yield
    except QtoolError as error:
        raise advised(error, side) from error.__cause__
    run.notes[known:] = [n._replace(message=reworded(n.message, side)) for n in run.notes[known:]]
