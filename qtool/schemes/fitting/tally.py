"""The loss in encoding."""

import math


class Tally:
    """The loss in encoding one tensor. The order in which pieces arrive does not show in it."""

    __slots__ = ("parts",)

    def __init__(self) -> None:
        self.parts: list[tuple[float, float, int]] = []  # signal, noise and NaNs of each piece

    def totals(self) -> tuple[float, float, int]:
        if len(self.parts) == 1:
            return self.parts[0]
        signals, noises, nans = zip((0.0, 0.0, 0), *self.parts, strict=True)
        return math.fsum(signals), math.fsum(noises), sum(nans)
