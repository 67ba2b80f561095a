"""Adding up the error that quantizing a tensor causes."""

import math
from typing import NamedTuple


class Loss(NamedTuple):
    """What encoding some values lost."""

    signal: float  # the sum of the squared values
    noise: float  # the sum of the squared errors
    nans: int = 0  # how many of the values were NaN


class Tally:
    """The loss of each piece of one tensor. The totals do not depend on the pieces' order."""

    __slots__ = ("parts",)

    def __init__(self) -> None:
        self.parts: list[Loss] = []

    def totals(self) -> Loss:
        if len(self.parts) == 1:
            return self.parts[0]
        signals, noises, nans = zip(Loss(0.0, 0.0), *self.parts, strict=True)
        return Loss(math.fsum(signals), math.fsum(noises), sum(nans))
