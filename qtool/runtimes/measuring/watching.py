"""Summing what goes into each weight matrix, and the gradients that come back to it."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from qtool.heap import release_free_pages
from qtool.models.roles import is_expert, without_expert
from qtool.runtimes.measuring.correlations import InputProducts
from qtool.runtimes.measuring.gradients import HeavyTokens, RowProducts
from qtool.runtimes.streaming.network import StreamedNetwork
from qtool.runtimes.streaming.pausing import pause, started
from qtool.runtimes.streaming.products import WeightProduct, weight_product
from qtool.runtimes.streaming.session import fastest_dtype
from qtool.runtimes.tasks.base import Sequences, TaskModel, TokenBatch, batches

#: Gradients cost two more passes, so they are taken on only every fourth sequence.
_GRADIENT_INTERVAL = 4
#: They also need all of a layer's activations, so their batches are this many times smaller.
_GRADIENT_BATCH_DIVISOR = 4
#: With more experts than this, each sees too few tokens to be worth correlations of its own.
_FEW_EXPERTS = 16
_DOWN_PROJECTION = re.compile(r"down|w2|fc2|output_linear")
#: Attention sums over a head's queries and keys, so errors in their rows can cancel each other.
QUERIES_OR_KEYS = re.compile(r"\.([qk]_proj|q_b_proj|query|key|W?qkv(_proj)?|c_attn)\.weight$")


@dataclass
class MatrixSums:
    """What one matrix has seen. Matrices with the same inputs share their `products`."""

    input_squares: torch.Tensor  # [inputs]
    gradient_squares: torch.Tensor  # [outputs]
    products: InputProducts | None
    transposed: bool = False
    tokens: int = 0
    input_peak: float = 0.0
    heavy: HeavyTokens | None = None
    rows: RowProducts | None = None
    #: Where heavy tokens are kept, attention sinks are left out of all the above but the gradients.
    sink_squares: torch.Tensor | float = 0.0
    sink_tokens: int = 0


class _LastInput(NamedTuple):
    """The input of the latest product. The next often has the same, as keys follow queries."""

    tensor: torch.Tensor
    products: InputProducts | None


def correlation_key(streamed: StreamedNetwork, parameter: str, expert: int) -> str | None:
    """The name under which the products of a matrix's inputs are summed, if they are.

    A layer's experts read the same hidden states, so they pool theirs. What each passes to its
    down projection is its own.
    """
    shape, pooled = streamed.shapes[parameter], without_expert(parameter, "")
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
        self._mask = torch.ones((0, 0), dtype=torch.bool)

    def watch(self, sequences: Sequences, random: torch.Generator) -> None:
        """Take all the batches through one layer, and then all through the next."""
        streamed, device = self.streamed, self.model.session.device
        plain = [each for at, each in enumerate(sequences) if not takes_gradients(at)]
        with_gradients = [each for at, each in enumerate(sequences) if takes_gradients(at)]
        passes = [partial(self._forward, batch) for batch in batches(plain, device)]
        passes += [
            partial(self._forward_and_backward, batch, random)
            for batch in batches(with_gradients, device, _GRADIENT_BATCH_DIVISOR)
        ]
        streamed.on_lookup, streamed.on_layer = self._see_lookup, self._wait_for_others
        streamed.rerun_mode = _Rerun(self)
        with started(passes) as calls:
            while waiting := [call for call in calls if call.waiting_at is not None]:
                layer = waiting[0].waiting_at
                with streamed.holding(layer):
                    for call in waiting:
                        if call.waiting_at is layer:
                            call.resume()
                self._finish(layer)
        streamed.on_lookup = streamed.on_layer = None

    def _forward(self, batch: TokenBatch) -> None:
        self._mask = batch.mask
        with self._rounding_products(), self, suppress(_ReachedHead):
            self.model.run_forward(batch)

    def _forward_and_backward(self, batch: TokenBatch, random: torch.Generator) -> None:
        self._mask = batch.mask
        with self._rounding_products(), torch.enable_grad():
            terms = self.model.run_backward(batch, self, random)
        self.loss_terms += terms
        self.model.session.advance(2 * batch.size)

    def _rounding_products(self) -> torch.autocast:
        """Rounding the factors of products is nothing beside the noise of sampling."""
        device = self.model.session.device
        is_faster = fastest_dtype(device) == torch.bfloat16
        return torch.autocast(device.type, torch.bfloat16, is_faster, cache_enabled=False)

    def _wait_for_others(self, layer: torch.nn.Module) -> None:
        mask, self._last = self._mask, None
        pause(layer)
        self._mask = mask

    def _finish(self, layer: torch.nn.Module) -> None:
        """Move a layer's correlations to disk, but for those that another use will add to."""
        weights, self._last = self.streamed.weights, None
        uses = Counter(weights.stored_whole(name) for name in self.streamed.shapes)
        names = set(self.streamed.parameters_of(layer))
        for (name, _), sums in self.sums.items():
            if name in names and sums.products:
                stored = weights.stored_whole(name)
                if stored is None or uses[stored] == 1:
                    sums.products.finish(self.streamed.scratch)
        release_free_pages()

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
            result.register_hook(partial(self._add_gradient, sums, product._replace(weight=None)))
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
        rows = self.as_rows(product.features_last(inputs.detach()))
        key = product.parameter, expert
        sums = self.sums[key] = self.sums.get(key) or self._new_sums(product, expert, rows, last)
        if rows.numel():
            sums.input_peak = max(sums.input_peak, -float(rows.min()), float(rows.max()))
        if sums.heavy and self.model.starts_with_sink and len(rows) == self._mask.sum():
            is_sink = (self._mask.cumsum(1) == 1)[self._mask]
            sums.sink_squares += rows[is_sink].square().sum(0)
            sums.sink_tokens += len(self._mask)
            rows = rows[~is_sink]
        if sums.products and not (last and last.products is sums.products):
            sums.products.add(rows)
        sums.input_squares += rows.square().sum(0)
        sums.tokens += len(rows)
        self._last = _LastInput(inputs, sums.products)
        return sums

    def _new_sums(
        self, product: WeightProduct, expert: int, rows: torch.Tensor, last: _LastInput | None
    ) -> MatrixSums:
        streamed, parameter, transposed = self.streamed, product.parameter, product.is_transposed
        is_no_expert = len(streamed.shapes[parameter]) == 2 and not is_expert(parameter)
        shared = last.products if last and is_no_expert else None
        sums = MatrixSums(
            input_squares=rows.new_zeros(rows.shape[1]),
            gradient_squares=rows.new_zeros(streamed.shapes[parameter][-1 if transposed else -2]),
            products=shared or self._products_for(parameter, expert, rows),
            transposed=transposed,
        )
        if is_no_expert and product.weight.ndim == 2 and streamed.is_in_layer(parameter):
            sums.heavy = HeavyTokens(streamed.scratch)
            sums.rows = RowProducts(streamed.scratch) if QUERIES_OR_KEYS.search(parameter) else None
        return sums

    def as_rows(self, activations: torch.Tensor) -> torch.Tensor:
        """As float32 `[tokens, features]`, without the padding."""
        rows, mask = activations.reshape(-1, activations.shape[-1]), self._mask.flatten()
        has_padding = len(rows) == len(mask) and not mask.all()
        rows = rows[mask] if has_padding else rows
        return rows.float() if rows.is_floating_point() else rows

    def _products_for(self, name: str, expert: int, like: torch.Tensor) -> InputProducts | None:
        if not (key := correlation_key(self.streamed, name, expert)):
            return None
        if key not in self._products:
            self._products[key] = InputProducts(like.shape[-1], like.device)
        return self._products[key]

    def _see_lookup(self, name: str, rows: torch.Tensor, found: torch.Tensor) -> torch.Tensor:
        """An embedding's errors cost what the gradient says, in the rows that are looked up."""
        if not torch.is_grad_enabled():
            return found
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
        gradient, rows = self.as_rows(gradient), self.as_rows(rows[..., None])
        sums.input_squares += gradient.square().sum(0)
        sums.tokens += len(gradient)
        # A row is looked up or not, so its share of the tokens stands for its sensitivity.
        sums.gradient_squares.index_add_(0, rows[:, 0], gradient.new_ones(len(rows)))
        if sums.products:
            sums.products.add(gradient)

    def _add_gradient(
        self, matrices: list[MatrixSums], product: WeightProduct, gradient: torch.Tensor
    ) -> None:
        """`product` is given without its weight, which the graph would otherwise keep in memory."""
        gradient, first = product.features_last(gradient), matrices[0]
        squares = gradient.float().square()
        outputs = sum(len(sums.gradient_squares) for sums in matrices)
        # A call on a stack, or on groups of rows, has the outputs of each along its first axis.
        by_group = squares.reshape(outputs // squares.shape[-1], -1, squares.shape[-1]).sum(1)
        for sums, own in zip(matrices, by_group.reshape(len(matrices), -1), strict=True):
            sums.gradient_squares += own
        if first.heavy:
            first.heavy.see_gradients(self.as_rows(gradient))
        if first.rows:
            first.rows.add(self.as_rows(gradient))


class _Rerun(TorchFunctionMode):  # type: ignore[misc]
    """Catches the inputs again during the backward pass, when their gradients are at hand."""

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._watcher = watcher

    def __enter__(self) -> Any:
        release_free_pages()  # or what each layer's backward pass frees would add up
        return super().__enter__()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watcher = self._watcher
        product = weight_product(func, args, watcher.streamed.loaded)
        sums = product and watcher.sums.get((product.parameter, product.expert))
        if product and sums and sums.heavy and args[product.inputs_at].requires_grad:
            inputs = product.features_last(args[product.inputs_at].detach())
            sums.heavy.see_inputs(watcher.as_rows(inputs))
        return func(*args, **(kwargs or {}))
