"""The sums over tokens that a refit needs, and the tokens that are kept back to judge it."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch

from qtool.arrays import InMemory
from qtool.runtimes.tuning.streams import PendingProduct

#: The last of so many parts of each batch takes part in no regression. If it did in one, that would
#: have learned its accidents, and it could not judge the next.
_PARTS = 8
#: A token whose squared drift is over so many times the median counts as if it were only that.
_MOST_MEDIANS = 2
_BAND = 512


class PairedProduct(NamedTuple):
    """One batch's product in both streams."""

    exact: PendingProduct | None  # None if the float stream's tokens may be other ones
    quantized: PendingProduct
    counted: torch.Tensor | None  # for each token, whether it takes part; None if all do

    def _taken(self, activations: torch.Tensor) -> torch.Tensor:
        rows = self.quantized.rows(activations)
        return rows if self.counted is None else rows[self.counted]

    def inputs(self) -> torch.Tensor:
        return self._taken(self.quantized.inputs)

    def input_drift(self) -> torch.Tensor:
        return self._taken((self.exact or self.quantized).inputs - self.quantized.inputs)

    @property
    def has_residuals(self) -> bool:
        both = self.exact, self.quantized
        return all(each and each.residual is not None for each in both)

    def residual_drift(self) -> torch.Tensor:
        assert self.exact and self.exact.residual is not None
        return self._taken(self.exact.residual - self.quantized.residual)


class InputSums:
    """With `q` a token's input in the quantized stream, and `d` its drift from the float stream.

    `d` is the drift of the input itself, so that the sums serve every matrix that reads it. If a
    `weight` is given, `d` is the drift of that matrix's output, and of the residual stream too if
    it `mends_residual`.
    """

    def __init__(
        self, pairs: Sequence[PairedProduct], weight: torch.Tensor | None, mends_residual: bool
    ) -> None:
        self.is_of_outputs, self.mends_residual = weight is not None, mends_residual
        drifts = []
        for pair in pairs:
            drift = pair.input_drift() if weight is None else pair.input_drift() @ weight.T
            drifts.append(drift + pair.residual_drift() if mends_residual else drift)
        first = pairs[0].quantized
        self.tokens, width = sum(map(len, drifts)), first.rows(first.inputs).shape[1]
        #: The sums of `q q^T` and of `d q^T`, without the judges.
        self.hessian = drifts[0].new_zeros((width, width))
        self.cross = drifts[0].new_zeros((drifts[0].shape[1], width))
        kept_back = []
        for pair, drift, roots in zip(pairs, drifts, _robust_roots(drifts), strict=True):
            inputs, drift = pair.inputs() * roots, drift * roots
            cut = len(inputs) - len(inputs) // _PARTS
            self.cross.addmm_(drift[:cut].T, inputs[:cut])
            _add_products(self.hessian, inputs[:cut])
            kept_back.append((inputs[cut:].clone(), drift[cut:].clone()))
        self.judges_inputs, self.judges_drift = map(torch.cat, zip(*kept_back, strict=True))
        #: The diagonal of the Hessian of all the tokens.
        self.squares = self.hessian.diagonal() + self.judges_inputs.square().sum(0)

    @cached_property
    def correlation(self) -> InMemory:
        """Of all the tokens."""
        products, roots = self.hessian.clone(), self.squares.sqrt().clamp(min=1e-18)
        _add_products(products, self.judges_inputs)
        return InMemory(products.div_(roots).div_(roots[:, None]).clamp_(-1, 1).cpu().numpy()[None])


def _robust_roots(drifts: list[torch.Tensor]) -> list[torch.Tensor]:
    """The root of each token's weight. A few drift so far that they would decide everything."""
    squares = [drift.square().sum(1, keepdim=True) for drift in drifts]
    most = _MOST_MEDIANS * torch.cat(squares).median()
    return [torch.where((own > most) & (most > 0), most / own, 1).sqrt() for own in squares]


def _add_products(total: torch.Tensor, rows: torch.Tensor) -> None:
    """Add `rows^T rows`. It is symmetric, so half of the products will do."""
    for start in range(0, len(total), _BAND):
        band, rest = slice(start, start + _BAND), slice(start + _BAND, None)
        total[band, start:].addmm_(rows[:, band].T, rows[:, start:])
        total[rest, band] = total[band, rest].T
