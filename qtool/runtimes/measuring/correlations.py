"""Summing the products of a matrix's inputs, in memory that grows only with their number."""

import numpy as np
import torch

from qtool.calibration.statistics import Correlations, direction_count
from qtool.kernels.operands import Data
from qtool.runtimes.streaming.scratch import Scratch
from qtool.schemes.moments import SPAN

#: Estimates from fewer tokens than this are drawn towards "uncorrelated".
_TOKENS_FOR_TRUST = 4 * SPAN
#: The strongest directions are updated whenever this many more tokens have come.
_TOKENS_PER_UPDATE = 4096
#: The weakest directions that are followed are the least accurate, so this many more are followed.
_SPARE_DIRECTIONS = 64


def packed_correlations(spans: list[torch.Tensor], tokens: int) -> Data:
    """From each span's sums of products to the file's triangles."""
    triangles = []
    for span in spans:
        roots = span.diagonal().sqrt()
        ratios = (span / roots / roots[:, None]).nan_to_num(0, 0, 0).clamp(-1, 1) * _trust(tokens)
        triangles.append(ratios.cpu().numpy()[np.triu_indices(len(span), 1)])
    return np.concatenate(triangles).astype(np.float16)


def _trust(tokens: int) -> float:
    return min(1.0, tokens / _TOKENS_FOR_TRUST)


class InputProducts:
    """The sums of `x[i] * x[j]`: exactly within each span, and roughly over the whole row."""

    def __init__(self, width: int, device: torch.device) -> None:
        sizes = (min(SPAN, width - start) for start in range(0, width, SPAN))
        self.width, self.tokens = width, 0
        self._spans = [torch.zeros((size, size), device=device) for size in sizes]
        #: A few rows with about the same products as all the tokens before the `_waiting` ones.
        self._sketch = torch.zeros((0, width), device=device)
        self._waiting: list[torch.Tensor] = []
        self._finished: Correlations | None = None

    def add(self, inputs: torch.Tensor) -> None:
        """Tokens that come after `finish`, as in a layer that is run twice, are left out."""
        if self._finished or not len(inputs):
            return
        self.tokens += len(inputs)
        for total, part in zip(self._spans, inputs.split(SPAN, 1), strict=True):
            total += part.T @ part
        if direction_count(self.width):
            self._waiting.append(inputs.clone())
            if sum(map(len, self._waiting)) >= _TOKENS_PER_UPDATE:
                self._update_sketch()

    def add_weighted(self, other: "InputProducts", weight: float) -> None:
        self.tokens = max(self.tokens, other.tokens)
        for total, span in zip(self._spans, other._spans, strict=True):
            total += weight * span
        self._waiting += [rows * weight**0.5 for rows in (other._sketch, *other._waiting)]

    def finish(self, scratch: Scratch) -> Correlations:
        """Move the result to scratch space, and free the sums."""
        if self._finished:
            return self._finished
        self._finished = Correlations(scratch.keep(packed_correlations(self._spans, self.tokens)))
        if direction_count(self.width):
            directions = self._directions() * _trust(self.tokens) ** 0.5
            scales = directions.abs().amax(0).clamp(min=1e-30) / 127
            codes = (directions / scales).round().to(torch.int8)
            self._finished = self._finished._replace(
                directions=scratch.keep(codes.cpu().numpy()),
                direction_scales=scratch.keep(scales.cpu().numpy()),
            )
        self._spans, self._sketch = [], self._sketch[:0].clone()
        return self._finished

    def _roots(self) -> torch.Tensor:
        """What each input is divided by to give correlations."""
        return torch.cat([span.diagonal() for span in self._spans]).sqrt().clamp(min=1e-30)

    def _update_sketch(self) -> None:
        """Project the sketch and the waiting tokens on their strongest directions.

        This is subspace iteration, started from the directions found so far. A projection only
        removes, so what the sketch leaves of the true products is positive semidefinite.
        """
        count, roots = direction_count(self.width) + _SPARE_DIRECTIONS, self._roots()
        is_first = len(self._sketch) < count
        rows = torch.cat([self._sketch, *self._waiting]).div_(roots).nan_to_num_(0, 0, 0)
        self._waiting = []
        if len(rows) <= count:
            self._sketch = rows * roots
            return
        sketch = rows[:: len(rows) // count if is_first else 1][:count]
        with torch.autocast(rows.device.type, enabled=False):
            for _ in range(2 if is_first else 1):
                sketch = torch.linalg.qr(rows @ sketch.T).Q.T @ rows
        self._sketch = sketch * roots

    def _directions(self) -> torch.Tensor:
        """`[inputs, count]`: eigenvectors of the correlations, times their eigenvalues' roots."""
        if self._waiting:
            self._update_sketch()
        count, sketch = direction_count(self.width), (self._sketch / self._roots()).double()
        _, rotation = torch.linalg.eigh((sketch @ sketch.T).cpu())
        strongest = sketch.T @ rotation.flip(1)[:, :count].to(sketch.device)
        return torch.nn.functional.pad(strongest.float(), (0, count - strongest.shape[1]))
