"""What the gradients at a matrix's outputs show, beyond how much each output matters.

A backward pass visits every layer, so between batches these sums wait in scratch space.
"""

import torch

from qtool.arrays import Array
from qtool.runtimes.measuring.correlations import packed_correlations
from qtool.runtimes.streaming.scratch import SavedTensor, Scratch
from qtool.schemes.moments import SPAN

HEAVY_TOKENS = 16


class HeavyTokens:
    """The tokens at which a matrix's errors cost most: those with the largest `|x| * |gradient|`.

    A few, such as the first of a window, to which every later one attends, can matter more than all
    the others together. An average over the inputs alone would not show that.
    """

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._rows: SavedTensor | None = None  # each token's input times its gradient's length
        self._squares = torch.zeros(0)  # of those lengths
        self._total = 0.0  # of all tokens' squares
        self._inputs: torch.Tensor | None = None
        self._gradients: torch.Tensor | None = None

    def see_inputs(self, inputs: torch.Tensor) -> None:
        """A batch's inputs and gradients, both `[tokens, features]`, may come in either order."""
        self._inputs = inputs
        self._add_pair()

    def see_gradients(self, gradients: torch.Tensor) -> None:
        self._gradients = gradients
        self._add_pair()

    def _add_pair(self) -> None:
        inputs, gradients = self._inputs, self._gradients
        if inputs is None or gradients is None:
            return
        self._inputs = self._gradients = None
        if len(inputs) != len(gradients):
            return
        squares = gradients.square().sum(1)
        self._total += float(squares.sum())
        earlier = (
            self._rows.load() if self._rows else inputs.new_zeros(HEAVY_TOKENS, inputs.shape[1])
        )
        earlier_squares = self._squares if self._rows else inputs.new_zeros(HEAVY_TOKENS)
        rows = torch.cat([earlier, inputs * squares.sqrt()[:, None]])
        heaviest = rows.norm(dim=1).topk(HEAVY_TOKENS).indices
        self._squares = torch.cat([earlier_squares, squares])[heaviest]
        self._rows = self._scratch.save(rows[heaviest], over=self._rows)

    def finish(self) -> tuple[Array, float] | None:
        """Their inputs times the roots of their shares of the gradient, and the shares' sum."""
        if not self._rows or not self._total:
            return None
        rows = (self._rows.load() / self._total**0.5).bfloat16().view(torch.uint16)
        share = min(1.0, float(self._squares.sum()) / self._total)
        return self._scratch.keep(rows.cpu().numpy(), "bfloat16"), share


class RowProducts:
    """The sums of `gradient[i] * gradient[j]` within each span of a matrix's outputs.

    Each token's gradient is first scaled to length 1. Otherwise the heavy tokens would decide the
    correlations, and feedback between rows would seem to save what is saved at those anyway.
    """

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._spans: dict[int, SavedTensor] = {}
        self._tokens = 0

    def add(self, gradients: torch.Tensor) -> None:
        self._tokens += len(gradients)
        gradients = torch.nn.functional.normalize(gradients, eps=1e-18)
        for number, part in enumerate(gradients.split(SPAN, 1)):
            earlier = self._spans.get(number)
            total = (part.T @ part).float() + (earlier.load() if earlier else 0)
            self._spans[number] = self._scratch.save(total, over=earlier)

    def finish(self) -> Array | None:
        spans = [span.load() for span in self._spans.values()]
        return self._scratch.keep(packed_correlations(spans, self._tokens)) if spans else None
