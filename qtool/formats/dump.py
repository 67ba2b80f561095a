"""Headerless dumps: the bytes of one tensor, and nothing to say what they are."""

import os
from pathlib import PurePath

from qtool.arrays import Packed, Stored, Unreadable
from qtool.errors import QtoolError
from qtool.formats.base import Contents, Sink, as_text, stored_arrays
from qtool.kernels.dtypes import FLOAT4
from qtool.schemes.tensor import Tensor
from qtool.storage.datafile import DataFile

SUFFIXES = (".raw", ".bin", ".dat")


def is_dump(label: str) -> bool:
    return PurePath(label).suffix.lower() in SUFFIXES


def stem(label: str) -> str:
    """The name of the tensor in a file that holds one and does not name it."""
    return as_text(os.fsencode(PurePath(label).stem))


def read(file: DataFile) -> Contents:
    name = stem(file.label)
    error = QtoolError(
        "needs_params",
        f"a headerless dump ({file.size:,} bytes) needs its type and shape, as in "
        f"""--params '{{"{name}": {{"type": "uint8", "shape": [{file.size}]}}}}'""",
    )
    raw = Stored(file, 0, (file.size,), "uint8")
    return Contents("raw", file, {name: Unreadable(raw.shape, "bytes", error, raw)})


def sink(tensors: list[Tensor], metadata: object) -> Sink:
    arrays = stored_arrays(tensors)
    return Sink(b"", {n: Packed(a, 4) if a.dtype == FLOAT4 else a for n, a in arrays.items()})
