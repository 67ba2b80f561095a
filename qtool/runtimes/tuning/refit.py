"""The matrix that best gives the float model's output from the quantized model's input.

With `x` and `q` a token's input in the float and the quantized stream, a ridge regression finds the
change `C` that makes the sum of `|W x - (W + C) q|^2` least. Where the output is added to the
residual stream, `C` also makes up for how far that has drifted.

In the first layers most of the drift can be predicted, and in later ones very little. There a
regression mostly learns the accidents of its text, which are noise in any other. So tokens that it
has not seen judge how much of the change is made.
"""

from dataclasses import replace

import torch

from qtool.arrays import InMemory, whole
from qtool.runtimes.tuning.sums import InputSums
from qtool.schemes.moments import MatrixMoments, Moments

#: The ridge is so many times the median input's squares, for each input per token.
_RIDGE = 3.0
#: Other inputs are priced by the root of their squares, with this share of the median added.
_FLOOR = 0.2
#: So much of each input's squares keeps the equations within the precision of float32.
_STEADYING = 1e-3
#: So many random mixtures of the outputs stand in for them all while a change is judged.
_PROBES = 128
#: The bounds of what the judges may choose: a multiple of the change, and one of the matrix itself.
_MOST_STEP, _MOST_GROWTH = 2.0, 0.2


class Refit:
    """The regression for one matrix. `measured` are its statistics from calibration.

    `order` has, for each of the matrix's columns, its place among the inputs of the product.
    """

    def __init__(self, sums: InputSums, measured: Moments, order: torch.Tensor | None) -> None:
        self._sums, self._measured, self._order = sums, measured, order
        # The statistics weigh their heavy tokens against a diagonal of this size.
        total = float(measured.diagonal.values(whole(measured.diagonal.shape)).sum())
        self._scale = total / float(sums.squares.sum()) if total else 1 / sums.tokens

    def refitted(self, weight: torch.Tensor) -> torch.Tensor:
        """Given the matrix `as_inputs`, the new one, with its own order of columns."""
        sums, squares = self._sums, self._sums.squares
        median = squares[squares > 0].median()
        ridge = _RIDGE * len(squares) / sums.tokens * median * (squares / median + _FLOOR).sqrt()
        factor = self._factored(ridge)
        cross = sums.cross if sums.is_of_outputs else weight @ sums.cross
        # Rounding shrinks what a layer adds to the residual stream, so the ridge may draw towards a
        # larger matrix. Any other would be made smaller, to damp the noise of its input. That too
        # lowers the squared error, but it blurs attention and gates, and the model suffers.
        towards_larger = weight * (ridge if sums.mends_residual else 0)

        mixing = self._mixing(weight)
        lacking = sums.judges_drift @ (mixing if sums.is_of_outputs else mixing @ weight).T
        changes = _solved(torch.cat([mixing @ cross, mixing @ towards_larger]), factor)
        step, growth = _judged(lacking, *(sums.judges_inputs @ changes.T).chunk(2, dim=1))
        return self._as_columns(weight + _solved(step * cross + growth * towards_larger, factor))

    def _factored(self, ridge: torch.Tensor) -> torch.Tensor:
        """The Cholesky factor of the Hessian with its prices."""
        priced = self._sums.hessian.clone()
        # Moving the output at the heavy tokens has a price too, as they may not be among these.
        if stored := self._measured.heavy:
            heavy = ridge.new_tensor(stored.values(whole(stored.shape))) / self._scale**0.5
            heavy = as_inputs(heavy, self._order)
            priced.addmm_(heavy.T, heavy)
        priced.diagonal().mul_(1 + _STEADYING).add_(ridge)
        return torch.linalg.cholesky(priced.T)  # which is already in the order that LAPACK wants

    def _mixing(self, weight: torch.Tensor) -> torch.Tensor:
        """`[probes, outputs]`, in which each output counts as much as it matters."""
        sensitivity = MatrixMoments(self._measured, ()).sensitivity(slice(0, len(weight)))
        roots = weight.new_tensor(sensitivity).sqrt()
        mixing = torch.randn((_PROBES, len(weight)), generator=torch.Generator().manual_seed(0))
        return mixing.to(weight.device) * (roots / roots.max()).nan_to_num(1)

    def moments(self) -> Moments:
        """What rounding errors cost, with all the correlations of the quantized stream's inputs."""
        sums, correlation = self._sums, self._sums.correlation
        if self._order is not None:
            order = self._order.cpu().numpy()
            correlation = InMemory(correlation.data.take(order, 1).take(order, 2))
        diagonal = self._as_columns(sums.squares * self._scale)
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


def _solved(rows: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    """The rows times the inverse of the matrix that has this Cholesky factor."""
    halfway = torch.linalg.solve_triangular(factor, rows.T, upper=False)
    return torch.linalg.solve_triangular(factor.T, halfway, upper=True).T


def _judged(
    lacking: torch.Tensor, fitted: torch.Tensor, grown: torch.Tensor
) -> tuple[float, float]:
    """The multiples of `fitted` and of `grown`, within their bounds, that best fill `lacking`."""

    def share(of: torch.Tensor, wanted: torch.Tensor, least: float, most: float) -> float:
        ratio = (of.double() * wanted).sum() / of.double().square().sum()
        return float(ratio.nan_to_num(0).clamp(least, most))

    step = growth = 0.0
    for _ in range(8):
        step = share(fitted, lacking - growth * grown, 0, _MOST_STEP)
        growth = share(grown, lacking - step * fitted, -_MOST_GROWTH, _MOST_GROWTH)
    return step, growth
