"""Running a batch so that it pauses at each product with a weight, before that is computed.

A product's result is handed to the network empty, and the stream pauses only when the network first
needs its values. If that is to add them to the residual stream, the pause knows that stream too.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from qtool.runtimes.streaming.pausing import pause
from qtool.runtimes.streaming.products import WeightProduct, weight_product
from qtool.runtimes.tasks.base import TaskModel, TokenBatch

#: Functions that do not read values, but for a `reshape` that has to copy them.
_KEEP_VALUES = ("__get__", "size", "dim", "view", "reshape", "dropout")
_ADDITIONS = ("add", "add_", "__add__", "__iadd__")

current_stream: ContextVar["Stream"] = ContextVar("current_stream")


@dataclass
class PendingProduct:
    product: WeightProduct
    inputs: torch.Tensor  # as the call was given them
    result: torch.Tensor
    #: The call itself, given the inputs and a weight.
    compute: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    #: What the result is about to be added to.
    residual: torch.Tensor | None = None
    is_filled: bool = False

    def fill(self, weight: torch.Tensor | None = None) -> None:
        """Compute the result, with the float weight unless another is given."""
        if not self.is_filled:
            weight = self.product.weight if weight is None else weight
            self.result.copy_(self.compute(self.inputs, weight))
            self.is_filled = True

    def rows(self, activations: torch.Tensor) -> torch.Tensor:
        """The inputs or the result, as `[tokens, features]`."""
        return self.product.features_last(activations).flatten(0, -2)


class _ReachedHead(BaseException):
    """Ends a pass, whose logits nobody needs. It is no `Exception`, which would be a failure."""


class Stream(TorchFunctionMode):  # type: ignore[misc]
    """One batch on its way. A quantized stream has the float stream of its batch as `leader`."""

    def __init__(self, model: TaskModel, batch: TokenBatch, leader: "Stream | None" = None) -> None:
        super().__init__()
        self.model, self.batch, self.leader = model, batch, leader
        #: Whether, in this layer, it has sent its tokens to the experts that its leader chose.
        self.shares_routes = False
        self._routes: deque[torch.Tensor] = deque()
        self._pending: PendingProduct | None = None

    def run(self) -> None:
        current_stream.set(self)
        with suppress(_ReachedHead):
            with self:
                self.model.run_forward(self.batch)
            self._settle()

    def enter_layer(self, layer: torch.nn.Module) -> None:
        self._settle()
        pause(layer)
        self.shares_routes = False
        self._routes.clear()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._pending and self._reads_pending([args, list(kwargs.values())]):
            if getattr(func, "__name__", "") in _KEEP_VALUES:
                result = func(*args, **kwargs)
                if not isinstance(result, torch.Tensor) or self._reads_pending(result):
                    return result
            self._pending.residual = self._residual_in(func, args, kwargs)
            self._settle()
        product = weight_product(func, args, self.model.streamed.loaded)
        if product and product.weight.ndim == 2 and args[product.inputs_at].ndim > 1:
            return self._deferred(product, func, args, kwargs)
        if func in (torch.topk, torch.Tensor.topk):
            return self._route(func, args, kwargs)
        return func(*args, **kwargs)

    def _deferred(self, product: WeightProduct, func: Any, args: Any, kwargs: Any) -> torch.Tensor:
        def compute(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            given = {product.inputs_at: inputs, product.signature.weight_at: weight}
            return func(*(given.get(at, each) for at, each in enumerate(args)), **kwargs)

        self._settle()
        inputs = args[product.inputs_at]
        outputs = product.weight.numel() // product.weight.shape[product.signature.input_axis]
        result = inputs.new_empty((*product.features_last(inputs).shape[:-1], outputs))
        result = product.features_last(result).contiguous()
        if not result.numel():
            return result
        # The inputs might be changed in place before the result is read, though no model does so.
        self._pending = PendingProduct(product, inputs, result, compute)
        head = self.model.head
        if head is not None and product.weight.data_ptr() == head.weight.data_ptr():
            self._pending.is_filled = True
            self._settle()
            raise _ReachedHead
        return result

    def _settle(self) -> None:
        """Wait until the pending product has been computed."""
        if self._pending:
            pending, self._pending = self._pending, None
            pause(pending)

    def _reads_pending(self, value: Any) -> bool:
        if isinstance(value, list | tuple):
            return any(map(self._reads_pending, value))
        if not self._pending or not isinstance(value, torch.Tensor):
            return False
        ours = self._pending.result.untyped_storage().data_ptr()
        return bool(value.untyped_storage().data_ptr() == ours)

    def _residual_in(self, func: Any, args: Any, kwargs: Any) -> torch.Tensor | None:
        """The other term, if the call adds the pending result to a tensor of its shape."""
        assert self._pending
        if getattr(func, "__name__", "") not in _ADDITIONS or kwargs or len(args) != 2:
            return None
        ours, other = args if self._reads_pending(args[0]) else args[::-1]
        result = self._pending.result
        is_whole = ours.is_contiguous() and ours.numel() == result.numel()
        if is_whole and getattr(other, "shape", None) == ours.shape:
            return None if self._reads_pending(other) else other.reshape(result.shape)
        return None

    def _route(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Both streams choose the same experts, so that an expert's inputs can be paired."""
        found = func(*args, **kwargs)
        if not self.leader:
            self._routes.append(found.indices)
            return found
        routes = self.leader._routes
        if not routes or routes[0].shape != found.indices.shape or not args:
            return found
        indices, axis = routes.popleft(), args[2] if len(args) > 2 else kwargs.get("dim", -1)
        self.shares_routes = True
        return type(found)((args[0].gather(axis, indices), indices))
