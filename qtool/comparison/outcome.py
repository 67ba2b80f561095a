"""What a comparison is asked to do with each pair of tensors, and what it learns of it."""

from dataclasses import dataclass
from struct import Struct
from typing import NamedTuple

from qtool.arrays import Array, Box, Cast
from qtool.comparison.steps import counted_codes
from qtool.comparison.sums import NOTHING, WHOLE
from qtool.errors import Finding
from qtool.kernels.operands import ErrorSums, Shape
from qtool.results.records import sqnr_db
from qtool.schemes.tensor import Tensor


class Method(NamedTuple):
    """The options that bear on a single pair."""

    atol: float = float("inf")
    rtol: float = 0.0
    round_to: str | None = None
    count_steps: bool = False
    folded_by: str = ""  # the producer that has folded scales into just one side, if any
    is_tuned: bool = False  # whether `--tune` has refitted the matrices of either side

    def values(self, tensor: Tensor) -> Array:
        """The values to compare. Integers are never rounded."""
        if self.round_to is None or not tensor.real:
            return tensor.data
        return Cast(tensor.data, self.round_to, "inf")

    def counts_steps(self, a: Tensor, b: Tensor) -> bool:
        return self.count_steps and (are_integers(a, b) or counted_codes(b) is not None)


def are_integers(a: Tensor, b: Tensor) -> bool:
    return a.data.dtype in WHOLE and b.data.dtype in WHOLE


#: As Python's numbers, the sums would take three times the memory.
_SUMS = Struct("q6d3q")


@dataclass(slots=True)
class Outcome:
    """Small, and free of the tensors themselves, so that it can be sent between processes."""

    measured: bool = True  # not if the shapes differ; then there is only a `cause`
    integers: bool = False
    _sums: bytes = _SUMS.pack(*NOTHING)
    worst: Shape | None = None  # where the largest error is, if there is an error
    first_mismatch: Shape | None = None  # where NaN or infinity first differs
    worst_steps: float | None = None  # that error, in B's steps there
    max_steps: int | None = None  # codes between A and B, at most, if they were counted
    farthest: Shape = ()  # where that is
    cause: Finding | None = None
    #: What to say instead, if the rest of the model shows that scales were folded into its norms.
    if_folded: Finding | None = None
    is_unlike: bool = False  # whether B may be another tensor altogether
    probe: Box | None = None  # a part of B, as a matrix, that may be from another tensor

    @property
    def sums(self) -> ErrorSums:
        return ErrorSums(*_SUMS.unpack(self._sums))

    @sums.setter
    def sums(self, sums: ErrorSums) -> None:
        self._sums = _SUMS.pack(*sums)

    @property
    def sqnr_db(self) -> float:
        sums = self.sums
        return sqnr_db(sums.aa, sums.dd)
