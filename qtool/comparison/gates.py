"""The limits that a caller sets, and what a tensor that breaks one is told."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real

from qtool.comparison.outcome import Outcome
from qtool.errors import Finding, QtoolError, counted
from qtool.schemes.settings import flag

#: With no gate, a tensor fails when its error has half the energy of its values.
LEAST_SQNR = 3.0
#: Error feedback can take a sound tensor of these types below that. Zeros score 0, and other
#: values of the same size less.
_COARSEST_TYPES, _LEAST_COARSE_SQNR = ("IQ1_", "IQ2_"), 0.5


@dataclass(frozen=True)
class Gates:
    min_sqnr: float | None = None
    atol: float | None = None
    rtol: float | None = None
    max_steps: int | None = None
    exact: bool = False

    def __post_init__(self) -> None:
        for key in ("min_sqnr", "atol", "rtol", "max_steps"):
            value = getattr(self, key)
            if value is None:
                continue
            if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
                raise QtoolError("usage", f"{flag(key)} must be a finite number, not {value!r}")
            if value < 0 and key != "min_sqnr":
                raise QtoolError("usage", f"{flag(key)} must be 0 or more, not {value}")
        if self.max_steps is not None and self.max_steps % 1:
            raise QtoolError("usage", f"--max-steps must be a whole number, not {self.max_steps}")

    @property
    def tolerance(self) -> tuple[float, float]:
        """`atol` and `rtol` as the kernel takes them."""
        if self.atol is None and self.rtol is None:
            return math.inf, 0.0
        return self.atol or 0.0, self.rtol or 0.0

    def decide(self, measured: Outcome) -> bool:
        """Whether any gate applies to this tensor. If none does, the default rule must."""
        given = self.min_sqnr, self.atol, self.rtol, measured.max_steps
        return self.exact or given != (None, None, None, None)

    def overrule(self, cause: Finding, measured: Outcome) -> bool:
        """Whether an error is only a warning. Zeros get any scale, so steps cannot judge them."""
        hides_from_steps = cause.code == "all_zero" and self.max_steps is not None
        return cause.severity == "error" and self.decide(measured) and not hides_from_steps

    def breaches(self, measured: Outcome, types: tuple[str, str]) -> Iterator[Finding]:
        """`types` are those of the tensor on each side."""
        sums, sqnr = measured.sums, measured.sqnr_db
        is_coarse = any(type.startswith(_COARSEST_TYPES) for type in types)
        usual = _LEAST_COARSE_SQNR if is_coarse else LEAST_SQNR
        least = self.min_sqnr if self.decide(measured) else usual
        if least is not None and sqnr < least:
            message = f"SQNR is {sqnr:.2f} dB, under {least:g} dB"
            if not sums.aa:
                message = "A is all zeros, and B is not"
            yield Finding("low_sqnr", "error", message)
        if self.exact and sums.max_d:
            yield _beyond(f"not exact: {_largest(measured)}")
        if sums.beyond:
            atol, rtol = self.tolerance
            yield _beyond(
                f"{sums.beyond:,} of {counted(sums.finite, 'value')} beyond "
                f"atol {atol:g} and rtol {rtol:g}; {_largest(measured)}"
            )
        if self.max_steps is not None and (measured.max_steps or 0) > self.max_steps:
            yield _beyond(
                f"B is {counted(measured.max_steps or 0, 'step')} from A at "
                f"{list(measured.farthest)}, over the limit of {self.max_steps:g}"
            )


def _beyond(message: str) -> Finding:
    return Finding("tolerance", "error", message)


def _largest(measured: Outcome) -> str:
    return f"the largest error is {measured.sums.max_d:.4g}, at {list(measured.worst or ())}"
