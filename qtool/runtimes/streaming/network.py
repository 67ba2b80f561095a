"""A network that holds each layer's weights only while that layer runs.

Every weight belongs to a *unit*: its layer, or outside the layers its own module. A unit's
`forward` loads its weights and drops them again. Meanwhile they are NaN, so a weight that is used
from outside its unit spoils the result visibly, and never gives a wrong figure.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from qtool.runtimes.streaming.pausing import stop_if_cancelled
from qtool.runtimes.streaming.scratch import SavedTensor, Scratch
from qtool.runtimes.streaming.session import TorchSession, translating_errors
from qtool.runtimes.streaming.weights import ParameterSource
from qtool.schemes.tensor import Tensor

#: Given an embedding's name, the rows looked up and what was found, it returns the last anew.
LookupHook = Callable[[str, torch.Tensor, torch.Tensor], torch.Tensor]
#: The tokens of the batch that is running.
_batch_tokens: ContextVar[int] = ContextVar("batch_tokens", default=0)


class LoadedParameter(NamedTuple):
    name: str
    value: torch.Tensor


class StreamedNetwork:
    """`network` is made by `empty_network`. Parameters that are not `needed` are never loaded."""

    def __init__(
        self,
        session: TorchSession,
        network: Any,
        needed: Collection[str],
        tensors: Mapping[str, Tensor],
        label: str,
    ) -> None:
        self.session, self.network, self.label = session, network, label
        self.weights = ParameterSource(network, needed, tensors, label, session.threads)
        parameters = network.state_dict()
        self.shapes: dict[str, torch.Size] = {name: parameters[name].shape for name in needed}
        #: The parameters that are loaded just now, by the address of their memory.
        self.loaded: dict[int, LoadedParameter] = {}
        self.on_lookup: LookupHook | None = None
        #: Called with each layer that is about to run, before its weights are loaded.
        self.on_layer: Callable[[torch.nn.Module], None] | None = None
        #: In force whenever the network runs.
        self.mode: AbstractContextManager[Any] = nullcontext()
        #: In force when the backward pass runs a layer again.
        self.rerun_mode: AbstractContextManager[Any] = nullcontext()
        self.scratch = Scratch()
        self._units: dict[torch.nn.Module, list[str]] = {}
        self._holders: Counter[torch.nn.Module] = Counter()
        self._unloading: dict[torch.nn.Module, ExitStack] = {}
        self._layers: set[torch.nn.Module] = set()
        self._vocabulary: int = network.get_input_embeddings().weight.shape[0]
        self._divide_into_units(parameters)

    def _divide_into_units(self, parameters: dict[str, torch.Tensor]) -> None:
        network, device = self.network, self.session.device
        listed = (getattr(module, "_no_split_modules", None) for module in network.modules())
        layer_classes = {name for names in listed for name in names or ()}
        for name, buffer in network.named_buffers(remove_duplicate=False):
            self._set(name, buffer.to(device))
        for name, value in parameters.items():
            absent = torch.tensor(torch.nan, device=device).to(value.dtype)
            self._set(name, absent.expand(value.shape))
            if name not in self.shapes:
                continue
            path = name.split(".")
            *outer, owner = (network.get_submodule(".".join(path[:n])) for n in range(len(path)))
            layers = [m for m in (*outer[1:], owner) if type(m).__name__ in layer_classes]
            if layers and not isinstance(owner, torch.nn.Embedding):
                self._units.setdefault(layers[0], []).append(name)
                self._layers.add(layers[0])
            elif value.ndim > 1:
                self._units.setdefault(owner, []).append(name)
            else:  # a vector outside the layers is small, and stays
                self._set(name, self._load(name, value.dtype))
        for unit in self._units:
            is_table = isinstance(unit, torch.nn.Embedding)
            run = self._run_embedding if is_table else self._run_unit
            unit.forward = partial(run, unit, unit.forward)

    def _load(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        return self.weights.load(name).to(self.session.device, dtype)

    def _get(self, name: str) -> torch.Tensor:
        owner, _, attribute = name.rpartition(".")
        value: torch.Tensor = getattr(self.network.get_submodule(owner), attribute)
        return value

    def _set(self, name: str, value: torch.Tensor) -> None:
        owner, _, attribute = name.rpartition(".")
        if isinstance(self._get(name), torch.nn.Parameter):
            value = torch.nn.Parameter(value, requires_grad=False)
        setattr(self.network.get_submodule(owner), attribute, value)

    @contextmanager
    def running(self, tokens: int = 0) -> Iterator[None]:
        """Surrounds each call of the network. `tokens` go through its layers, for the progress."""
        earlier = _batch_tokens.set(tokens)
        with translating_errors("run the model", self.label), self.mode:
            yield
        _batch_tokens.reset(earlier)

    def is_in_layer(self, parameter: str) -> bool:
        return any(parameter in self._units[layer] for layer in self._layers)

    def parameters_of(self, unit: torch.nn.Module) -> list[str]:
        return self._units.get(unit, [])

    @contextmanager
    def holding(self, unit: torch.nn.Module, dtype: torch.dtype | None = None) -> Iterator[None]:
        """Keep the weights of one unit loaded. Batches that run in step may all hold it at once."""
        self._holders[unit] += 1
        try:
            if self._holders[unit] == 1:
                unloading = self._unloading[unit] = ExitStack()
                for name in self.parameters_of(unit):
                    unloading.enter_context(self._loading(name, dtype))
            yield
        finally:
            self._holders[unit] -= 1
            if not self._holders[unit]:
                self._unloading.pop(unit).close()

    @contextmanager
    def _loading(self, name: str, dtype: torch.dtype | None) -> Iterator[None]:
        stand_in = self._get(name)
        is_float = stand_in.is_floating_point()
        value = self._load(name, dtype if dtype and is_float else stand_in.dtype)
        address = value.untyped_storage().data_ptr()
        self._set(name, value)
        self.loaded[address] = LoadedParameter(name, value)
        yield
        self.loaded.pop(address, None)
        self._set(name, stand_in)

    @contextmanager
    def holding_all(self, dtype: torch.dtype) -> Iterator[None]:
        """Keep all the weights loaded, as `dtype`."""
        in_units = {name for names in self._units.values() for name in names}
        vectors = {name: self._get(name) for name in self.shapes if name not in in_units}
        with ExitStack() as stack:
            for unit in self._units:
                stack.enter_context(self.holding(unit, dtype))
            for name, value in vectors.items():
                stack.callback(self._set, name, value)
                self._set(name, value.to(dtype) if value.is_floating_point() else value)
            yield

    def _run_unit(self, unit: torch.nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any) -> Any:
            stop_if_cancelled()
            with self.holding(unit):
                return forward(*args, **kwargs)

        if unit not in self._layers:
            return run(*args)
        if self.on_layer:
            self.on_layer(unit)
        self.session.advance(_batch_tokens.get() / len(self._layers))
        if not torch.is_grad_enabled():
            return run(*args)
        # The backward pass needs the layer's weights and activations, so it runs it again.
        # Until then the layer's input waits on disk.
        with torch.autograd.graph.saved_tensors_hooks(self.scratch.save, SavedTensor.load):
            return checkpoint(
                run,
                *args,
                use_reentrant=False,
                preserve_rng_state=False,
                context_fn=lambda: (nullcontext(), self.rerun_mode),
            )

    def _run_embedding(self, unit: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
        """Of a table with a row for each token, only the rows that are looked up are read."""
        if self._holders[unit]:
            return forward(*args, **kwargs)
        name, *others = self._units[unit]
        by_rows = not others and unit.weight.shape[0] >= self._vocabulary

        def look_up(rows: torch.Tensor) -> torch.Tensor:
            if by_rows:
                distinct, places = rows.unique(return_inverse=True)
                found = self.weights.load_rows(name, distinct.cpu()).to(rows.device)[places]
            else:
                found = unit.weight[rows]
            return self.on_lookup(name, rows, found) if self.on_lookup else found

        with nullcontext() if by_rows else self.holding(unit), _Lookups(unit.weight, look_up):
            return forward(*args, **kwargs)


class _Lookups(TorchFunctionMode):  # type: ignore[misc]
    """Hands each lookup in one table to a function."""

    def __init__(self, table: torch.Tensor, look_up: Callable[[torch.Tensor], Any]) -> None:
        super().__init__()
        self._table, self._look_up = table, look_up

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.embedding and args[1] is self._table:
            return self._look_up(args[0])
        return func(*args, **(kwargs or {}))
