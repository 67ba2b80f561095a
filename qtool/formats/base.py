"""What container modules have in common: what reading returns, and how writing goes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, Protocol

import numpy as np

from qtool.arrays import Array, Unreadable
from qtool.errors import Finding, QtoolError, located
from qtool.kernels.operands import Data
from qtool.schemes.tensor import Tensor
from qtool.storage.datafile import DataFile

MAX_TENSORS = 1_000_000

#: The header entry, or GGUF key, of a model whose matrices `--tune` has refitted.
TUNED_ENTRY = "quantize.tuned"

#: The header entries to write. A long one may come in pieces, which can be read once.
Metadata = Mapping[str, str | Iterator[str]]


class Checksummed(Protocol):
    def verify(self) -> None:
        """Raise a `QtoolError` if its bytes do not match its checksum."""


@dataclass
class Contents:
    """One file, opened: its stored arrays in the file's order, with no meaning attached yet."""

    container: str
    file: DataFile
    arrays: dict[str, Array]
    metadata: dict[str, str] = field(default_factory=dict)
    #: Whatever else the container's own layout needs, such as a graph.
    facts: Any = None
    #: Further files that the arrays lie in: the other parts of a split file, or external data.
    others: list[DataFile] = field(default_factory=list)
    #: Header entries of any JSON type, which `inspect` lists and no other container inherits.
    keys: dict[str, Any] = field(default_factory=dict)
    #: Faults of the file that leave every array whole.
    findings: list[Finding] = field(default_factory=list)
    #: Whether it is one tensor with no name, in a container that could have held several.
    is_bare: bool = False
    #: Whether `facts` has scales, so that a copy of the arrays would not mean the same.
    has_scales: bool = False
    #: Parts of the file that have a checksum, which reading the arrays may not get to check.
    members: Sequence[Checksummed] = ()


class Sink:
    """One file to write: a header, then the bytes of `arrays`, in that order and nothing else."""

    has_members = False  # whether it needs `begin` to be called
    findings: tuple[Finding, ...] = ()

    def __init__(self, header: bytes | bytearray, arrays: dict[str, Array]) -> None:
        self.header = header
        self.arrays = arrays
        self.size = len(header) + sum(array.nbytes for array in arrays.values())

    def open(self, stream: IO[bytes]) -> None:
        self._stream = stream
        stream.write(self.header)

    def begin(self, name: str, array: Array) -> None:
        """The next array's data is about to be written."""

    def write(self, data: Data) -> None:
        self._stream.write(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data)

    def finish(self) -> None:
        """All the data has been written."""

    def close(self) -> None:
        """Let go of the stream, whether finished or not."""


def stored_arrays(tensors: list[Tensor]) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for tensor in tensors:
        for name, array in tensor.stored.items():
            if isinstance(array, Unreadable):
                raise located(array.error, tensor.place)
            if arrays.setdefault(name, array) is not array:
                message = f"two tensors would both be stored as '{name}'"
                raise QtoolError("ambiguous", message, tensor.place)
    return arrays


def require_count(count: int) -> None:
    if count > MAX_TENSORS:
        raise QtoolError("limit", f"{count:,} tensors are over the limit of {MAX_TENSORS:,}")


def require_size(file: DataFile, size: int, claim: str) -> None:
    if file.may_lack_data:
        file.size = max(file.size, size)
    if file.size < size:
        raise QtoolError(
            "truncated",
            f"the file is truncated: {claim} {size} bytes, but it has {file.size}; "
            "download it again",
        )


def refuse_trailing(file: DataFile, size: int) -> None:
    if (extra := file.size - size) > 0:
        message = f"{extra:,} trailing bytes follow the {size:,} that its header describes"
        raise QtoolError("damaged", message)


def as_text(data: bytes) -> str:
    """A name from a binary header. Bytes that are not UTF-8 are spelled out."""
    return data.decode(errors="backslashreplace")
