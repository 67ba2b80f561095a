"""The matrix that best gives the float model's output from the quantized model's input.

With `x` and `q` a token's input in the float and the quantized stream, the refitted matrix `V`
makes the sum of `|W x - V q|^2` least, plus a price on moving from a multiple of `W`: a ridge
regression. Where the output is added to the residual stream, `V` also makes up for how far that
has drifted. `validation` chooses the price and the multiple.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch

from qtool.arrays import InMemory, whole
from qtool.runtimes.tuning.streams import PendingProduct
from qtool.runtimes.tuning.validation import ProbedTokens, best_prior, solved
from qtool.schemes.moments import Moments

#: So many random mixtures of a matrix's outputs stand in for them all while the prior is chosen.
_PROBES = 128
#: The last of so many parts of each batch judges the priors, and then joins the others.
_PARTS = 5
#: A token whose squared drift is over so many times the median counts as if it were only that.
_MOST_MEDIANS = 2
#: So much of the heavy tokens' squares keeps the equations within the precision of float32.
_STEADYING = 1e-3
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
    """Sums over the tokens of one input, which serve all the matrices that read it.

    The first of those matrices, `weight`, chooses the prior for all. Its columns are in the order
    of the product's inputs. With `mends_residual`, its rows are in that of the outputs too.
    """

    def __init__(
        self,
        pairs: Sequence[PairedProduct],
        weight: torch.Tensor,
        sensitivity: torch.Tensor,
        mends_residual: bool,
    ) -> None:
        random = torch.Generator().manual_seed(0)
        mixing = torch.randn((_PROBES, len(weight)), generator=random).to(weight.device)
        mixing *= (sensitivity / sensitivity.max()).nan_to_num(1).sqrt()
        probes = mixing @ weight
        drifts = [pair.input_drift() @ probes.T for pair in pairs]
        for pair, drift in zip(pairs, drifts, strict=True) if mends_residual else ():
            drift.addmm_(pair.residual_drift(), mixing.T)
        self.tokens = sum(map(len, drifts))
        #: For each batch, a column with the root of each token's weight.
        self._roots = _robust_roots(drifts)
        #: The sum of `q q^T`.
        self.hessian = weight.new_zeros((weight.shape[1],) * 2)
        self._input_cross: torch.Tensor | None = None

        cross, held_out = torch.zeros_like(probes), []
        for pair, drift, roots in zip(pairs, drifts, self._roots, strict=True):
            inputs, drift, cut = pair.inputs() * roots, drift * roots, _fitted_part(len(drift))
            cross.addmm_(drift[:cut].T, inputs[:cut])
            _add_products(self.hessian, inputs[:cut])
            held_out.append((inputs[cut:].clone(), drift[cut:]))
        judges = ProbedTokens(*map(torch.cat, zip(*held_out, strict=True)))
        del held_out
        self.prior = best_prior(self.hessian, cross, probes, judges, self.tokens)
        _add_products(self.hessian, judges.inputs)

    def cross(
        self, pairs: Sequence[PairedProduct], weight: torch.Tensor, mends_residual: bool
    ) -> torch.Tensor:
        """The sum of `d q^T`, where `d` is what the matrix's output lacks."""
        weighted = (
            (pair, pair.inputs() * roots.square())
            for pair, roots in zip(pairs, self._roots, strict=True)
        )
        outputs, inputs = weight.shape
        if mends_residual or (2 * outputs < inputs and self._input_cross is None):
            total = torch.zeros_like(weight)
            for pair, rows in weighted:
                lacking = pair.input_drift() @ weight.T
                lacking += pair.residual_drift() if mends_residual else 0
                total.addmm_(lacking.T, rows)
            return total
        if self._input_cross is None:
            self._input_cross = torch.zeros_like(self.hessian)
            for pair, rows in weighted:
                self._input_cross.addmm_(pair.input_drift().T, rows)
        return weight @ self._input_cross

    @cached_property
    def correlation(self) -> InMemory:
        roots = self.hessian.diagonal().sqrt().clamp(min=1e-18)
        return InMemory(
            (self.hessian / roots).div_(roots[:, None]).clamp_(-1, 1).cpu().numpy()[None]
        )


def _fitted_part(tokens: int) -> int:
    return tokens - tokens // _PARTS


def _robust_roots(drifts: list[torch.Tensor]) -> list[torch.Tensor]:
    """A few tokens drift so far that they would decide the whole regression."""
    squares = [drift.square().sum(1, keepdim=True) for drift in drifts]
    most = _MOST_MEDIANS * torch.cat(squares).median()
    return [torch.where((own > most) & (most > 0), most / own, 1).sqrt() for own in squares]


def _add_products(total: torch.Tensor, rows: torch.Tensor) -> None:
    """Add `rows^T rows`. It is symmetric, so half of the products will do."""
    for start in range(0, len(total), _BAND):
        band, rest = slice(start, start + _BAND), slice(start + _BAND, None)
        total[band, start:].addmm_(rows[:, band].T, rows[:, start:])
        total[rest, band] = total[band, rest].T


class Refit:
    """The regression for one matrix. `measured` are its statistics from calibration.

    `order` has, for each of the matrix's columns, its place among the inputs of the product.
    """

    def __init__(self, sums: InputSums, measured: Moments, order: torch.Tensor | None) -> None:
        self._sums, self._measured, self._order = sums, measured, order
        # The statistics weigh their heavy tokens against a diagonal of this size.
        total = float(measured.diagonal.values(whole(measured.diagonal.shape)).sum())
        self._scale = total / float(sums.hessian.trace()) if total else 1 / sums.tokens

    def weight(
        self, pairs: Sequence[PairedProduct], weight: torch.Tensor, mends_residual: bool
    ) -> torch.Tensor:
        """The refitted matrix. The arguments are as for `InputSums`."""
        sums, prior = self._sums, self._sums.prior
        if prior is not None:
            priced, ridge = sums.hessian.clone(), prior.ridge
            # Moving the output at the heavy tokens has a price too, as they may not be among these.
            if stored := self._measured.heavy:
                heavy = ridge.new_tensor(stored.values(whole(stored.shape))) / self._scale**0.5
                heavy = as_inputs(heavy, self._order)
                priced.addmm_(heavy.T, heavy)
                ridge = ridge + _STEADYING * heavy.square().sum(0)
            wanted = sums.cross(pairs, weight, mends_residual) + prior.growth * prior.ridge * weight
            weight = weight + solved(wanted, priced, ridge)
        return self._as_columns(weight)

    def moments(self) -> Moments:
        """What rounding errors cost, with all the correlations of the quantized stream's inputs."""
        sums, correlation = self._sums, self._sums.correlation
        if self._order is not None:
            order = self._order.cpu().numpy()
            correlation = InMemory(correlation.data.take(order, 1).take(order, 2))
        diagonal = self._as_columns(sums.hessian.diagonal() * self._scale)
        return replace(
            self._measured,
            diagonal=InMemory(diagonal.cpu().numpy()),
            correlation=correlation,
            directions=None,
            tokens=sums.tokens,
        )

    def _as_columns(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix if self._order is None else matrix[..., self._order]


def as_inputs(matrix: torch.Tensor, order: torch.Tensor | None) -> torch.Tensor:
    """With its columns in the order of the product's inputs."""
    return matrix if order is None else matrix[..., order.argsort()]
