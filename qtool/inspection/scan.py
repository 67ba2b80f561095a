"""Reading every value of a tensor once, to learn something that takes little memory."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Generic, TypeVar

from qtool.arrays import Array, Box, extent, reinterpret, reshape
from qtool.arrays.pipeline import Execute, Task
from qtool.errors import QtoolError, located
from qtool.kernels.dtypes import INTEGERS
from qtool.kernels.operands import Data
from qtool.scheduler import Scheduler
from qtool.schemes.tensor import Tensor

Summary = TypeVar("Summary")
Outcome = TypeVar("Outcome")

_AT_ONCE = 2000  # tensors whose scans are in memory
_PARTS = {"complex64": "float32", "complex128": "float64"}


def real_array(data: Array) -> Array:
    """A complex array gains a last axis for its two parts. Any other is as it was."""
    if data.dtype in _PARTS:
        return reinterpret(reshape(data, (*data.shape, 1)), _PARTS[data.dtype])
    return data


def numbers(array: Array, box: Box) -> Data:
    """The values of a box: as float32, unless that would round them. Booleans are 0 and 1."""
    if array.dtype == "bool":
        return array.read(box).view("uint8").clip(0, 1)
    return array.read(box) if array.dtype in (*INTEGERS, "float64") else array.values(box)


class Scan(Generic[Summary]):
    """Summarises each piece of a tensor on any thread, and merges the summaries in order.

    A tensor that cannot be read leaves its `problem` here and does not stop the others.
    """

    def __init__(
        self,
        tensor: Tensor,
        summarise: Callable[[Array, Box], Summary],
        merge: Callable[[Summary, Summary], Summary],
        empty: Summary,
    ) -> None:
        self.tensor = tensor
        self.summary = empty
        self.problem = tensor.problem
        self._summarise = summarise
        self._merge = merge

    def tasks(self) -> Iterator[Task]:
        if self.problem:
            return
        array, nbytes = real_array(self.tensor.data), self.tensor.nbytes
        for box in array.pieces():
            size = prod(extent(box))
            work = partial(self._attempt, array, box)
            yield Task(work, self._absorb, size, nbytes=nbytes * size // array.size)

    def _attempt(self, array: Array, box: Box) -> Summary | QtoolError:
        try:
            return self.problem or self._summarise(array, box)
        except QtoolError as error:
            if error.code in ("changed", "io"):  # which says nothing about the tensor
                raise
            # A traceback would keep the piece's data in memory for as long as the error.
            return located(error, self.tensor.place).with_traceback(None)

    def _absorb(self, outcome: Summary | QtoolError) -> None:
        if isinstance(outcome, QtoolError):
            self.problem = self.problem or outcome
        else:
            self.summary = self._merge(self.summary, outcome)


def scanned(
    scheduler: Scheduler,
    tensors: Sequence[Tensor],
    scan_of: Callable[[Tensor], Scan[Summary]],
    conclude: Callable[[Scan[Summary]], Outcome],
) -> list[Outcome]:
    """Read all the tensors under one progress bar, keeping only what is concluded of each."""
    function = partial(_concluded, scan_of, conclude)
    return scheduler.spread(
        function, tensors, lambda tensor: 0 if tensor.problem else tensor.nbytes
    )


def _concluded(
    scan_of: Callable[[Tensor], Scan[Summary]],
    conclude: Callable[[Scan[Summary]], Outcome],
    tensors: Sequence[Tensor],
    execute: Execute,
) -> Iterator[Outcome]:
    for start in range(0, len(tensors), _AT_ONCE):
        scans = [scan_of(tensor) for tensor in tensors[start : start + _AT_ONCE]]
        execute(task for scan in scans for task in scan.tasks())
        yield from map(conclude, scans)
