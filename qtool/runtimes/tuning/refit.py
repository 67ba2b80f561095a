"""The matrix that best gives the float model's output from the quantized model's input.

With `x` and `q` a token's input in the float and the quantized stream, the refitted matrix `V`
makes the mean of `|W x - V q|^2` least, plus a price on moving from `W`: a ridge regression.
Where the output is added to the residual stream, `V` also makes up for how far that has drifted.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch

from qtool.arrays import InMemory, whole
from qtool.runtimes.tuning.streams import PendingProduct
from qtool.schemes.moments import Moments

#: Moving a weight costs this share of its input's mean square, and so much more for each input per
#: token: the fewer the tokens, the more a regression would learn their accidents.
_RIDGE, _RIDGE_PER_INPUT = 0.1, 1.0
#: An input that was rarely active is priced as if it had this share of the median mean square more.
_FLOOR = 0.3
#: So much of the heavy tokens' squares keeps the equations within the precision of float32.
_STEADYING = 1e-3
_BAND = 512


class PairedProduct(NamedTuple):
    """One batch's product in both streams."""

    exact: PendingProduct | None  # None if the float stream's tokens may be other ones
    quantized: PendingProduct
    counted: torch.Tensor | None  # for each token, whether it takes part; None if all do

    def taken(self, rows: torch.Tensor) -> torch.Tensor:
        return rows if self.counted is None else rows[self.counted]

    def inputs(self) -> torch.Tensor:
        return self.taken(self.quantized.rows(self.quantized.inputs))


class InputMeans:
    """Means over the tokens of one input, which serve all the matrices that read it."""

    def __init__(self, pairs: Sequence[PairedProduct]) -> None:
        first = pairs[0].quantized
        width = first.rows(first.inputs).shape[1]
        #: The mean of `q q^T`.
        self.hessian, self.tokens = first.inputs.new_zeros((width, width)), 0
        self._drift: torch.Tensor | None = None
        for pair in pairs:
            inputs = pair.inputs()
            self.tokens += len(inputs)
            for start in range(0, width, _BAND):  # It is symmetric, so half of it will do.
                band = inputs[:, start : start + _BAND]
                self.hessian[start : start + _BAND, start:].addmm_(band.T, inputs[:, start:])
        for start in range(_BAND, width, _BAND):
            band = slice(start, start + _BAND)
            self.hessian[band, :start] = self.hessian[:start, band].T
        self.hessian /= max(self.tokens, 1)

    @property
    def knows_drift(self) -> bool:
        return self._drift is not None

    def drift(self, pairs: Sequence[PairedProduct]) -> torch.Tensor:
        """The mean of `(x - q) q^T`."""
        if self._drift is None:
            self._drift = torch.zeros_like(self.hessian)
            for pair in pairs:
                if pair.exact:
                    inputs, exact = pair.inputs(), pair.taken(pair.exact.rows(pair.exact.inputs))
                    self._drift.addmm_((exact - inputs).T, inputs, alpha=1 / self.tokens)
        return self._drift

    @cached_property
    def correlation(self) -> InMemory:
        roots = self.hessian.diagonal().sqrt().clamp(min=1e-18)
        return InMemory(
            (self.hessian / roots).div_(roots[:, None]).clamp_(-1, 1).cpu().numpy()[None]
        )


class Refit:
    """The regression for one matrix. `measured` are its statistics from calibration.

    `order` has, for each of the matrix's columns, its place among the inputs of the product.
    """

    def __init__(self, means: InputMeans, measured: Moments, order: torch.Tensor | None) -> None:
        self._means, self._measured, self._order = means, measured, order
        squares = means.hessian.diagonal()
        share = _RIDGE + _RIDGE_PER_INPUT * len(squares) / means.tokens
        self._ridge = share * (squares + _FLOOR * squares[squares > 0].median())
        # The statistics weigh their heavy tokens against a diagonal of this size.
        total = float(measured.diagonal.values(whole(measured.diagonal.shape)).sum())
        self._scale = total / float(squares.sum()) if total else 1.0
        #: Moving the output at these inputs has a price too, as they are not among the tokens.
        self._heavy = squares.new_zeros((0, len(squares)))
        if measured.heavy:
            heavy = squares.new_tensor(measured.heavy.values(whole(measured.heavy.shape)))
            self._heavy = self._as_inputs(heavy) / self._scale**0.5
            self._ridge += _STEADYING * self._heavy.square().sum(0)

    def by_inputs(self, weight: torch.Tensor, pairs: Sequence[PairedProduct]) -> torch.Tensor:
        """From how the inputs drifted. This holds for any order and scale of the weight's rows."""
        weight, drift = self._as_inputs(weight), self._means.drift(pairs)
        if len(weight) > len(drift):
            return self._as_columns(weight + weight @ self._solved(drift))
        return self._as_columns(weight + self._solved(weight @ drift))

    def by_outputs(self, weight: torch.Tensor, pairs: Sequence[PairedProduct]) -> torch.Tensor:
        """From what the outputs should be. The weight's rows must be those of the product."""
        weight = self._as_inputs(weight)
        wanted = weight * self._ridge + (weight @ self._heavy.T) @ self._heavy
        for pair in pairs:
            exact, quantized = pair.exact, pair.quantized
            assert exact
            outputs = exact.without_bias()
            if exact.residual is not None and quantized.residual is not None:
                outputs += exact.rows(exact.residual - quantized.residual)
            wanted.addmm_(pair.taken(outputs).T, pair.inputs(), alpha=1 / self._means.tokens)
        return self._as_columns(self._solved(wanted))

    def _solved(self, rows: torch.Tensor) -> torch.Tensor:
        """The rows times the inverse of the Hessian with its prices."""
        priced = torch.addmm(self._means.hessian, self._heavy.T, self._heavy)
        priced.diagonal().add_(self._ridge)
        return torch.cholesky_solve(rows.T, torch.linalg.cholesky(priced)).T

    def moments(self) -> Moments:
        """What rounding errors cost, with all the correlations of the quantized stream's inputs."""
        means, correlation = self._means, self._means.correlation
        if self._order is not None:
            order = self._order.cpu().numpy()
            correlation = InMemory(correlation.data.take(order, 1).take(order, 2))
        diagonal = self._as_columns(means.hessian.diagonal() * self._scale)
        return replace(
            self._measured,
            diagonal=InMemory(diagonal.cpu().numpy()),
            correlation=correlation,
            directions=None,
            tokens=means.tokens,
        )

    def _as_inputs(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix if self._order is None else matrix[..., self._order.argsort()]

    def _as_columns(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix if self._order is None else matrix[..., self._order]
