"""Summing what goes into each weight matrix, and the gradients that come back to it.

Products are caught as torch functions, not as modules, since routers, stacked experts and GPT-2's
layers are no `Linear`. A weight is recognised by its memory, so a view of it counts too.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from qtool.runtimes.language.model import Model, batches
from qtool.runtimes.language.setup import quick_dtype
from qtool.runtimes.language.writing import sample
from qtool.schemes.fitting.moments import SPAN

#: Gradients cost three more passes, so are taken on one window in so many.
_GRADIENT_SHARE = 4
#: They also need the input of every layer kept, so their batches are smaller by this factor.
_GRADIENT_MEMORY = 4
#: Beyond this many experts, each sees too few tokens to be worth correlations of its own.
_FEW_EXPERTS = 16
_EXPERT = re.compile(r"(?<=\.experts\.)\d+\.")
_WRITES_BACK = re.compile(r"down|w2|fc2|output_linear")
#: For each product, the positions of its input and its weight, and the weight's axis of inputs.
_PRODUCTS: dict[Any, tuple[int, int, int]] = {
    functional.linear: (0, 1, 1),
    torch.addmm: (1, 2, 0),
    **dict.fromkeys((torch.mm, torch.matmul, torch.Tensor.matmul, torch.Tensor.mm), (0, 1, 0)),
}


class Products:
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
class Sums:
    """What one matrix has seen. Matrices with the same inputs have the same `products`."""

    squares: torch.Tensor  # [inputs]
    gradients: torch.Tensor  # [outputs]
    products: Products | None
    transposed: bool = False
    tokens: int = 0


def correlation_key(model: Model, parameter: str, expert: int) -> str | None:
    """Under which name a matrix's products are summed, if at all.

    A layer's experts read the same hidden states, so they pool theirs. What each passes to its
    second matrix is its own.
    """
    shape, pooled = model.shapes[parameter], _EXPERT.sub("", parameter)
    if len(shape) == 2 and pooled == parameter:
        return parameter
    if not _WRITES_BACK.search(pooled.rpartition("experts.")[2]):
        return pooled
    siblings = parameter.rpartition("experts.")[0] + "experts"
    count = shape[0] if len(shape) == 3 else len(model.network.get_submodule(siblings))
    return f"{parameter}[{expert}]" if count <= _FEW_EXPERTS else None


def has_gradients(windows: int) -> torch.Tensor:
    """Which windows are chosen. They must not fall in step with those that are written afresh."""
    order = torch.arange(windows)
    return (order + order // _GRADIENT_SHARE) % _GRADIENT_SHARE == 0


class _ReachedHead(BaseException):
    """Ends a pass whose logits nobody needs. Not an `Exception`, which would be a failure."""


class Watcher(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        #: By the parameter's name and the matrix's place in it.
        self.sums: dict[tuple[str, int], Sums] = {}
        self.gradient_tokens = 0
        self._products: dict[str, Products] = {}
        self._last: tuple[torch.Tensor, torch.Tensor, Products | None] | None = None

    def watch(self, windows: torch.Tensor, random: torch.Generator) -> None:
        model, chosen = self.model, has_gradients(len(windows))
        # Rounding the factors of products is nothing beside the noise of sampling.
        rounds = quick_dtype(model.context.device) == torch.bfloat16
        with torch.autocast(model.context.device.type, torch.bfloat16, rounds, cache_enabled=False):
            for batch in batches(windows[~chosen]):
                with self, suppress(_ReachedHead):
                    model.logits(model.hidden(batch).flatten(0, 1))
            with torch.enable_grad():
                for batch in batches(windows[chosen], _GRADIENT_MEMORY):
                    self._watch_gradients(batch, random)
        self._last = None

    def _watch_gradients(self, batch: torch.Tensor, random: torch.Generator) -> None:
        """With labels drawn from the model, a squared gradient estimates the curvature of KL."""
        model, gradients = self.model, []
        with self:
            states = model.hidden(batch).flatten(0, 1)
        with model.holding(model.head):
            for part in states.detach().split(model.head_tokens):
                with self:
                    logits = model.logits(part.requires_grad_())
                labels = sample(logits.detach(), random)
                loss = functional.cross_entropy(logits, labels, reduction="sum")
                gradients += torch.autograd.grad(loss, part)
        states.backward(torch.cat(gradients))
        self.gradient_tokens += batch.numel()
        model.context.advance(2 * batch.numel())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        sums = None
        if func in _PRODUCTS and len(args) > _PRODUCTS[func][1]:
            inputs, weight, axis = _PRODUCTS[func]
            sums = self._see_product(args[inputs], args[weight], axis)
        result = func(*args, **(kwargs or {}))
        if sums and result.requires_grad:
            result.register_hook(partial(_add_gradient, sums))
        if func is functional.embedding and torch.is_grad_enabled():
            return self._see_lookup(args[0], args[1], result)
        return result

    def _find(self, weight: torch.Tensor) -> tuple[str, int] | None:
        name, whole = self.model.live.get(weight.untyped_storage().data_ptr(), ("", weight))
        if not name or weight.ndim != 2 or weight.numel() != whole.shape[-2:].numel():
            return None
        return name, int(weight.storage_offset() - whole.storage_offset()) // weight.numel()

    def _see_product(self, inputs: torch.Tensor, weight: torch.Tensor, axis: int) -> Sums | None:
        if not (place := self._find(weight)):
            return None
        last = self._last if self._last and self._last[0] is inputs else None
        flat = inputs.detach().reshape(-1, inputs.shape[-1]).float()
        if place not in self.sums:
            shared = last and last[2] and correlation_key(self.model, *place) == place[0]
            self.sums[place] = Sums(
                flat.new_zeros(weight.shape[axis]),
                flat.new_zeros(weight.shape[1 - axis]),
                last[2] if last and shared else self._products_for(place, flat),
                transposed=weight.stride(axis) != 1,
            )
        sums = self.sums[place]
        squares = last[1] if last else flat.square().sum(0)
        if sums.products and not (last and last[2] is sums.products):
            sums.products.add(flat)
        sums.squares += squares
        sums.tokens += len(flat)
        self._last = inputs, squares, sums.products
        is_head = weight.data_ptr() == self.model.head.weight.data_ptr()
        if is_head and not torch.is_grad_enabled():
            raise _ReachedHead
        return sums

    def _products_for(self, place: tuple[str, int], like: torch.Tensor) -> Products | None:
        if (key := correlation_key(self.model, *place)) and key not in self._products:
            self._products[key] = Products(like.shape[-1], like.device)
        return self._products[key] if key else None

    def _see_lookup(self, rows: torch.Tensor, table: torch.Tensor, found: torch.Tensor) -> Any:
        """An embedding's errors cost what the gradient says, in the rows that are looked up."""
        if not (place := self._find(table)):
            return found
        if place not in self.sums:
            squares, gradients = (table.new_zeros(length) for length in table.shape[::-1])
            self.sums[place] = Sums(squares, gradients, self._products_for(place, table))
        found.requires_grad_().register_hook(partial(self._add_lookup, self.sums[place], rows))
        return found.clone()  # the model may change it in place

    @staticmethod
    def _add_lookup(sums: Sums, rows: torch.Tensor, gradient: torch.Tensor) -> None:
        flat = gradient.reshape(-1, gradient.shape[-1])
        sums.squares += flat.square().sum(0)
        sums.tokens += len(flat)
        # A row is looked up or not, so its share of the tokens stands for its sensitivity.
        sums.gradients.index_add_(0, rows.flatten(), flat.new_ones(len(flat)))
        if sums.products:
            sums.products.add(flat)


def _add_gradient(sums: Sums, gradient: torch.Tensor) -> None:
    sums.gradients += gradient.reshape(-1, gradient.shape[-1]).float().square().sum(0)
