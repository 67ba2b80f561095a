"""Telling which kind of calibration a file holds."""

from typing import NamedTuple

from qtool import formats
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
    #: Its names are then GGUF's, and it has only diagonals, with a stack's experts end to end.
    is_imatrix: bool


def is_plausible(head: bytes) -> bool:
    return formats.is_known(head) or imatrix.is_legacy(head)


def read_entries(file: DataFile) -> Entries:
    with blame(file.label):
        head = file.read(0, 512)
        if imatrix.is_legacy(head) and not formats.is_known(head):
            means = imatrix.read_legacy(file)
        else:
            contents = formats.read_file(file) if formats.is_known(head) else None
            if contents and STATISTICS_KEY in contents.metadata:
                return Entries(file.label, *statistics.read(contents), is_imatrix=False)
            means = imatrix.read_gguf(contents) if contents else {}
        if not means:
            message = "this holds neither statistics from `qtool calibrate` nor a llama.cpp imatrix"
            raise QtoolError("bad_statistics", message)
    return Entries(file.label, {name: Moments(own) for name, own in means.items()}, {}, True)
