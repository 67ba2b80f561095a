"""Summing what goes into each weight matrix, and the gradients that come back to it."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from qtool.runtimes.streaming.network import StreamedNetwork
from qtool.runtimes.streaming.products import WeightProduct, weight_product
from qtool.runtimes.streaming.session import fastest_dtype
from qtool.runtimes.tasks.base import Sequences, TaskModel, batches
from qtool.schemes.moments import SPAN

#: Gradients cost three more passes, so they are taken on only every fourth sequence.
_GRADIENT_INTERVAL = 4
#: They also need the input of every layer kept, so their batches are this many times smaller.
_GRADIENT_BATCH_DIVISOR = 4
#: With more experts than this, each sees too few tokens to be worth correlations of its own.
_FEW_EXPERTS = 16
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+\.")
_DOWN_PROJECTION = re.compile(r"down|w2|fc2|output_linear")


class InputProducts:
    """The sums of `x[i] * x[j]` within each span of inputs."""

    def __init__(self, width: int, device: torch.device) -> None:
        sizes = (min(SPAN, width - start) for start in range(0, width, SPAN))
        self.spans = [torch.zeros((size, size), device=device) for size in sizes]
        self.tokens = 0

    def add(self, inputs: torch.Tensor) -> None:
        self.tokens += len(inputs)
        for total, part in zip(self.spans, inputs.split(SPAN, 1), strict=True):
            total.addmm_(part.T, part)


@dataclass
class MatrixSums:
    """What one matrix has seen. Matrices with the same inputs share their `products`."""

    input_squares: torch.Tensor  # [inputs]
    gradient_squares: torch.Tensor  # [outputs]
    products: InputProducts | None
    transposed: bool = False
    tokens: int = 0


class _LastInput(NamedTuple):
    """The input of the latest product. The next often has the same, as keys follow queries."""

    tensor: torch.Tensor
    squares: torch.Tensor
    products: InputProducts | None


def correlation_key(streamed: StreamedNetwork, parameter: str, expert: int) -> str | None:
    """The name under which the products of a matrix's inputs are summed, if they are.

    A layer's experts read the same hidden states, so they pool theirs. What each passes to its
    down projection is its own.
    """
    shape, pooled = streamed.shapes[parameter], _EXPERT_NUMBER.sub("", parameter)
    if len(shape) == 2 and pooled == parameter:
        return parameter
    if not _DOWN_PROJECTION.search(pooled.rpartition("experts.")[2]):
        return pooled
    siblings = parameter.rpartition("experts.")[0] + "experts"
    count = shape[0] if len(shape) == 3 else len(streamed.network.get_submodule(siblings))
    return f"{parameter}[{expert}]" if count <= _FEW_EXPERTS else None


def takes_gradients(position: int) -> bool:
    """The choice shifts along, so that it is out of step with the windows that start afresh."""
    return (position + position // _GRADIENT_INTERVAL) % _GRADIENT_INTERVAL == 0


class _ReachedHead(BaseException):
    """Ends a pass whose logits nobody needs. It is no `Exception`, which would be a failure."""


class Watcher(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, model: TaskModel) -> None:
        super().__init__()
        self.model, self.streamed = model, model.streamed
        #: By the parameter's name and the matrix's place in it.
        self.sums: dict[tuple[str, int], MatrixSums] = {}
        #: The number of terms in the losses whose gradients were summed.
        self.loss_terms = 0
        self._products: dict[str, InputProducts] = {}
        self._last: _LastInput | None = None
        self._mask = torch.ones(0, dtype=torch.bool)

    def watch(self, sequences: Sequences, random: torch.Generator) -> None:
        model, session = self.model, self.model.session
        plain = [each for at, each in enumerate(sequences) if not takes_gradients(at)]
        with_gradients = [each for at, each in enumerate(sequences) if takes_gradients(at)]
        # Rounding the factors of products is nothing beside the noise of sampling.
        rounds = fastest_dtype(session.device) == torch.bfloat16
        with torch.autocast(session.device.type, torch.bfloat16, rounds, cache_enabled=False):
            for batch in batches(plain, session.device):
                self._mask = batch.mask.flatten()
                with self, suppress(_ReachedHead):
                    model.run_forward(batch)
            self.streamed.on_lookup = self._see_lookup
            with torch.enable_grad():
                for batch in batches(with_gradients, session.device, _GRADIENT_BATCH_DIVISOR):
                    self._mask = batch.mask.flatten()
                    self.loss_terms += model.run_backward(batch, self, random)
                    session.advance(2 * batch.size)
        self.streamed.on_lookup = self._last = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (product := weight_product(func, args, self.streamed.loaded)):
            return func(*args, **(kwargs or {}))
        sums = self._see_product(product, args[product.inputs_at])
        head = self.model.head
        is_head = head is not None and product.weight.data_ptr() == head.weight.data_ptr()
        if is_head and not torch.is_grad_enabled():
            raise _ReachedHead
        result = func(*args, **(kwargs or {}))
        if result.requires_grad:
            result.register_hook(partial(_add_gradient, sums, product._replace(weight=None)))
        return result

    def _see_product(self, product: WeightProduct, inputs: torch.Tensor) -> list[MatrixSums]:
        """Add a call's inputs to the sums of each matrix that it multiplies by."""
        *stack, _, _ = self.streamed.shapes[product.parameter]
        if product.weight.ndim == 2 or not stack:
            # A matrix that is cut into groups of rows, each with its own input, pools them.
            return [self._add_input(product, product.expert, inputs)]
        # Every expert is given every token, and those that are not routed to it are zeros.
        return [
            self._add_input(product, expert, own[own.any(-1)])
            for expert, own in enumerate(inputs.detach())
        ]

    def _add_input(self, product: WeightProduct, expert: int, inputs: torch.Tensor) -> MatrixSums:
        last = self._last if self._last and self._last.tensor is inputs else None
        rows = self._without_padding(product.features_last(inputs.detach()).float())
        parameter, transposed = product.parameter, product.is_transposed
        if (parameter, expert) not in self.sums:
            is_no_expert = correlation_key(self.streamed, parameter, expert) == parameter
            shared = last.products if last and is_no_expert else None
            outputs = self.streamed.shapes[parameter][-1 if transposed else -2]
            self.sums[parameter, expert] = MatrixSums(
                input_squares=rows.new_zeros(rows.shape[1]),
                gradient_squares=rows.new_zeros(outputs),
                products=shared or self._products_for(parameter, expert, rows),
                transposed=transposed,
            )
        sums = self.sums[parameter, expert]
        squares = last.squares if last else rows.square().sum(0)
        if sums.products and not (last and last.products is sums.products):
            sums.products.add(rows)
        sums.input_squares += squares
        sums.tokens += len(rows)
        self._last = _LastInput(inputs, squares, sums.products)
        return sums

    def _without_padding(self, activations: torch.Tensor) -> torch.Tensor:
        """As `[tokens, features]`."""
        rows = activations.reshape(-1, activations.shape[-1])
        has_padding = len(rows) == len(self._mask) and not self._mask.all()
        return rows[self._mask] if has_padding else rows

    def _products_for(self, name: str, expert: int, like: torch.Tensor) -> InputProducts | None:
        if not (key := correlation_key(self.streamed, name, expert)):
            return None
        if key not in self._products:
            self._products[key] = InputProducts(like.shape[-1], like.device)
        return self._products[key]

    def _see_lookup(self, name: str, rows: torch.Tensor, found: torch.Tensor) -> torch.Tensor:
        """An embedding's errors cost what the gradient says, in the rows that are looked up."""
        if (name, 0) not in self.sums:
            length, width = self.streamed.shapes[name]
            self.sums[name, 0] = MatrixSums(
                input_squares=found.new_zeros(width),
                gradient_squares=found.new_zeros(length),
                products=self._products_for(name, 0, found),
            )
        found.requires_grad_().register_hook(partial(self._add_lookup, self.sums[name, 0], rows))
        return found.clone()  # the model may change it in place

    def _add_lookup(self, sums: MatrixSums, rows: torch.Tensor, gradient: torch.Tensor) -> None:
        gradient, rows = self._without_padding(gradient), self._without_padding(rows[..., None])
        sums.input_squares += gradient.square().sum(0)
        sums.tokens += len(gradient)
        # A row is looked up or not, so its share of the tokens stands for its sensitivity.
        sums.gradient_squares.index_add_(0, rows[:, 0], gradient.new_ones(len(rows)))
        if sums.products:
            sums.products.add(gradient)


def _add_gradient(matrices: list[MatrixSums], product: WeightProduct, gradient: Any) -> None:
    """`product` is given without its weight, which the graph would otherwise keep in memory."""
    squares = product.features_last(gradient).float().square()
    outputs = sum(len(sums.gradient_squares) for sums in matrices)
    # A call on a stack, or on groups of rows, has the outputs of each along its first axis.
    by_group = squares.reshape(outputs // squares.shape[-1], -1, squares.shape[-1]).sum(1)
    for sums, own in zip(matrices, by_group.reshape(len(matrices), -1), strict=True):
        sums.gradient_squares += own
