"""Telling which kind of calibration a file holds."""

from typing import NamedTuple

from qtool import formats
from qtool.arrays import Array
from qtool.calibration import imatrix, statistics
from qtool.checkpoints.purposes import STATISTICS_KEY
from qtool.errors import QtoolError, blame
from qtool.kernels.operands import Data
from qtool.schemes.moments import Moments
from qtool.storage.datafile import DataFile


class Entries(NamedTuple):
    """What a file says, under its own names for the tensors."""

    label: str
    moments: dict[str, Moments]
    samples: dict[str, Data]
    column_squares: dict[str, Array]
    row_squares: dict[str, Array]
    #: Its names are then GGUF's, and it has only diagonals, with a stack's experts end to end.
    is_imatrix: bool


def is_plausible(head: bytes) -> bool:
    return formats.is_known(head) or imatrix.is_legacy(head)


def entries_of(file: statistics.StatisticsFile) -> Entries:
    return Entries(file.label, *statistics.read(file), is_imatrix=False)


def read_entries(file: DataFile) -> Entries:
    with blame(file.label):
        head = file.read(0, 512)
        if imatrix.is_legacy(head) and not formats.is_known(head):
            means = imatrix.read_legacy(file)
        else:
            contents = formats.read_file(file) if formats.is_known(head) else None
            if contents and STATISTICS_KEY in contents.metadata:
                header = contents.metadata[STATISTICS_KEY]
                return entries_of(statistics.StatisticsFile(file.label, header, contents.arrays))
            means = imatrix.read_gguf(contents) if contents else {}
        if not means:
            message = "this holds neither statistics from `qtool calibrate` nor a llama.cpp imatrix"
            raise QtoolError("bad_statistics", message)
    moments = {name: Moments(own) for name, own in means.items()}
    return Entries(file.label, moments, {}, {}, {}, is_imatrix=True)
