"""A network that holds each layer's weights only while that layer runs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.utils.checkpoint import checkpoint

from qtool.runtimes.language.setup import empty_network, refusals
from qtool.runtimes.language.weights import Read, Weights
from qtool.schemes.tensor import Tensor

#: Tokens that go through the layers at once. The weights are read again for each such batch.
BATCH_TOKENS = 2048
#: Logits that are in memory at once.
_LOGITS = 1 << 23


class Context(NamedTuple):
    """What all the models of one command share."""

    config: Any
    device: torch.device
    read: Read
    #: Told how many tokens' worth of work has just been done.
    advance: Callable[[float], None]


class Model:
    """Run it in two steps, `hidden` and then `logits`, since a batch's logits are too large."""

    def __init__(self, context: Context, tensors: Mapping[str, Tensor], label: str) -> None:
        self.context = context
        self.label = label
        self.network = empty_network(context.config, label)
        self.weights = Weights(self.network, tensors, label)
        base = self.network.base_model
        #: The module whose output goes to the head.
        self.body = base.get_decoder() if base is self.network else getattr(base, "decoder", base)
        self.head = self.network.get_output_embeddings()
        self.vocabulary: int = self.network.get_input_embeddings().weight.shape[0]
        #: The parameters that are loaded just now, by the address of their memory.
        self.live: dict[int, tuple[str, torch.Tensor]] = {}
        self.shapes = {name: value.shape for name, value in self.network.state_dict().items()}
        self._units: dict[torch.nn.Module, list[str]] = {}
        self._held: set[torch.nn.Module] = set()
        self._layers: set[torch.nn.Module] = set()
        self._tokens_per_layer = 0.0
        self._divide()

    def _divide(self) -> None:
        """Give every weight to the layer or module that loads it; lone vectors just stay."""
        device, modules = self.context.device, dict(self.network.named_modules())
        kinds = {k for m in modules.values() for k in getattr(m, "_no_split_modules", None) or ()}
        for name, buffer in self.network.named_buffers(remove_duplicate=False):
            self._swap(name, buffer.to(device))
        for name, value in self.network.state_dict().items():
            steps = name.split(".")
            owners = [self.network.get_submodule(".".join(steps[:n])) for n in range(len(steps))]
            layer = next((m for m in owners[1:] if type(m).__name__ in kinds), None)
            if layer is not None or value.ndim > 1:
                self._units.setdefault(owners[-1] if layer is None else layer, []).append(name)
                # A weight that is used outside its module gives NaN, and never a wrong figure.
                absent = torch.tensor(torch.nan, device=device).to(value.dtype)
                self._swap(name, absent.expand(value.shape))
            else:
                self._swap(name, self._load(name, value.dtype))
            if layer is not None:
                self._layers.add(layer)
        for module in self._units:
            module.forward = partial(self._forward, module, module.forward)

    def _load(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        return self.weights.load(name, self.context.read).to(self.context.device, dtype)

    def _get(self, name: str) -> torch.Tensor:
        owner, _, attribute = name.rpartition(".")
        value: torch.Tensor = getattr(self.network.get_submodule(owner), attribute)
        return value

    def _swap(self, name: str, value: torch.Tensor) -> None:
        owner, _, attribute = name.rpartition(".")
        if isinstance(self._get(name), torch.nn.Parameter):
            value = torch.nn.Parameter(value, requires_grad=False)
        setattr(self.network.get_submodule(owner), attribute, value)

    @contextmanager
    def holding(self, module: torch.nn.Module, dtype: torch.dtype | None = None) -> Iterator[None]:
        """Have the weights of a layer or module loaded."""
        if module in self._held:
            yield
            return
        absent, addresses = {name: self._get(name) for name in self._units.get(module, ())}, []
        self._held.add(module)
        try:
            for name, stand_in in absent.items():
                is_float = stand_in.is_floating_point()
                value = self._load(name, dtype if dtype and is_float else stand_in.dtype)
                self._swap(name, value)
                addresses.append(value.untyped_storage().data_ptr())
                self.live[addresses[-1]] = name, value
            yield
        finally:
            self._held.remove(module)
            for address in addresses:
                self.live.pop(address, None)
            for name, stand_in in absent.items():
                self._swap(name, stand_in)

    @contextmanager
    def whole(self, dtype: torch.dtype) -> Iterator[None]:
        """Have all the weights loaded, as `dtype`."""
        loaded = {name for names in self._units.values() for name in names}
        vectors = {name: self._get(name) for name in self.shapes if name not in loaded}
        with ExitStack() as stack:
            for module in self._units:
                stack.enter_context(self.holding(module, dtype))
            for name, value in vectors.items():
                stack.callback(self._swap, name, value)
                self._swap(name, value.to(dtype) if value.is_floating_point() else value)
            yield

    def _forward(self, module: torch.nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any) -> Any:
            with self.holding(module):
                return forward(*args, **kwargs)

        if module not in self._layers:
            return run(*args)
        self.context.advance(self._tokens_per_layer)
        # A gradient needs the layer's weights and activations, so it runs the layer once more.
        return (
            checkpoint(run, *args, use_reentrant=False) if torch.is_grad_enabled() else run(*args)
        )

    def hidden(self, windows: torch.Tensor) -> torch.Tensor:
        """The last hidden states, `[windows, tokens, width]`, of a batch of token numbers."""
        self._tokens_per_layer = windows.numel() / max(1, len(self._layers))
        with refusals("run the model", self.label):
            self._output = self.body(input_ids=windows.to(self.context.device), use_cache=False)
        self._tokens_per_layer = 0.0
        states: torch.Tensor = self._output.last_hidden_state
        self._output.last_hidden_state = states.new_empty(0)
        return states

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        """From hidden states `[tokens, width]`, with whatever scale or cap the model applies."""
        output = type(self._output)(last_hidden_state=states[None])
        tokens = torch.zeros((1, len(states)), dtype=torch.long, device=states.device)
        with (
            patch.object(self.body, "forward", lambda *args, **kwargs: output),
            refusals("run the model's head", self.label),
        ):
            logits: torch.Tensor = self.network(input_ids=tokens, use_cache=False).logits[0]
        return logits

    @property
    def head_tokens(self) -> int:
        """How many tokens to give `logits` at once."""
        return max(64, _LOGITS // self.vocabulary)


def batches(windows: torch.Tensor, weight: int = 1) -> tuple[torch.Tensor, ...]:
    """Each token counts `weight` times."""
    count = max(1, BATCH_TOKENS // (weight * windows.shape[1]))
    return windows.split(count) if len(windows) else ()
