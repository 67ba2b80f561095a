"""Taking both streams of every batch from product to product, and tuning each matrix there."""

import weakref
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from qtool.arrays import whole
from qtool.conversion.tensors import Origin
from qtool.errors import QtoolError
from qtool.heap import release_free_pages
from qtool.models.roles import is_expert
from qtool.runtimes.streaming.pausing import PausableCall, started
from qtool.runtimes.streaming.products import WeightProduct
from qtool.runtimes.tasks.base import Sequences, TaskModel, batches
from qtool.runtimes.tuning.places import Place, Places
from qtool.runtimes.tuning.refit import Refit, as_inputs
from qtool.runtimes.tuning.streams import PendingProduct, Stream, current_stream
from qtool.runtimes.tuning.sums import InputSums, PairedProduct
from qtool.runtimes.tuning.targets import Target
from qtool.schemes.fitting.encoding import Encoded
from qtool.schemes.recipe import Recipe
from qtool.schemes.tensor import Tensor

#: A matrix that fewer tokens reach is encoded as it would be without tuning.
_LEAST_TOKENS = 32


class Tuned(NamedTuple):
    encoded: dict[str, Encoded]  # by the name in the output; any other tensor is left to the plan
    matrices: int  # how many were tuned, with each expert's counted


class Tuner:
    """`recipes` say how the output's tensors are to be encoded, and have their statistics."""

    def __init__(
        self,
        model: TaskModel,
        outputs: Mapping[str, Tensor],
        origins: Mapping[str, Origin],
        recipes: Mapping[str, Recipe],
    ) -> None:
        self._model, self._streamed = model, model.streamed
        self._targets = {
            name: Target(outputs[name], recipe, model.streamed.scratch, model.session.threads)
            for name, recipe in recipes.items()
            if Target.takes(outputs[name], recipe)
        }
        self._places = Places(model.streamed, outputs, origins, self._targets)
        self._positions = {name: at for at, name in enumerate(model.streamed.shapes)}
        self._streams: dict[PausableCall, Stream] = {}
        #: For each call, how many pauses it has passed that all calls make.
        self._passed: dict[PausableCall, int] = {}
        self._sums: InputSums | None = None
        self._sums_key: tuple[weakref.ref[torch.Tensor], bool] | None = None
        self._matrices = 0

    def run(self, sequences: Sequences) -> Tuned:
        model, streamed, streams = self._model, self._streamed, []
        for batch in batches(sequences, model.session.device):
            streams += [exact := Stream(model, batch), Stream(model, batch, leader=exact)]
        streamed.on_layer = lambda layer: current_stream.get().enter_layer(layer)
        streamed.on_lookup = self._look_up
        with (
            model.session.showing_progress(2 * sum(map(len, sequences))),
            started(stream.run for stream in streams) as calls,
        ):
            self._streams = dict(zip(calls, streams, strict=True))
            self._passed = dict.fromkeys(calls, 0)
            while waiting := [call for call in calls if call.waiting_at is not None]:
                earliest = min(map(self._progress, waiting))
                self._advance([call for call in waiting if self._progress(call) == earliest])
        streamed.on_layer = streamed.on_lookup = self._sums = None
        finished = {name: target.finished() for name, target in self._targets.items()}
        return Tuned({name: each for name, each in finished.items() if each}, self._matrices)

    def _look_up(self, parameter: str, rows: torch.Tensor, found: torch.Tensor) -> torch.Tensor:
        decoded = (
            self._places.decoded_rows(parameter, rows) if current_stream.get().leader else None
        )
        return found if decoded is None else decoded

    def _is_expert(self, product: WeightProduct) -> bool:
        return len(self._streamed.shapes[product.parameter]) > 2 or is_expert(product.parameter)

    def _progress(self, call: PausableCall) -> tuple[int, ...]:
        """The same for calls at the same pause. A batch skips the experts that it does not use."""
        if not isinstance(pending := call.waiting_at, PendingProduct):
            return self._passed[call], 2
        product = pending.product
        place = product.expert, self._positions[product.parameter]
        return self._passed[call], 0 if self._is_expert(product) else 1, *place

    def _advance(self, calls: list[PausableCall]) -> None:
        """Deal with the pause at which these calls wait, and run each on to its next."""
        first = calls[0].waiting_at
        if not isinstance(first, PendingProduct):
            self._sums = None
            release_free_pages()
            with self._streamed.holding(first):
                for call in calls:
                    self._passed[call] += 1
                    call.resume()
            return
        product, is_head = first.product, first.is_filled
        del first  # which would keep one batch's activations to the end
        for place in self._places.of_product(product):
            if not place.target.has(place.position):
                self._tune(place, calls)
        decoded = None if is_head else self._places.decoded_weight(product)
        for call in calls:
            _pending(call).fill(decoded if self._streams[call].leader else None)
            self._passed[call] += not self._is_expert(product)
            call.resume()

    def _tune(self, place: Place, calls: list[PausableCall]) -> None:
        measured = place.target.measured(place.position)
        if not measured or measured.input_axis != place.input_axis:
            return  # The output's runtime uses it the other way round, or calibration missed it.
        skips_sinks = self._model.starts_with_sink and measured.heavy is not None
        if not (pairs := self._pairs(calls, skips_sinks)):
            return
        product = pairs[0].quantized.product
        original, device = place.target.original(place.position), product.weight.device
        is_in_order = np.array_equal(place.order, np.arange(len(place.order)))
        order = None if is_in_order else torch.tensor(place.order, device=device)
        stored = measured.upright(original.values(whole(original.shape)))
        weight = as_inputs(torch.tensor(stored, device=device), order)
        sums = self._sums_for(weight, pairs, skips_sinks)
        if not sums.squares.isfinite().all():
            message = f"the model computes NaN or infinity at '{product.parameter}'"
            raise QtoolError("nan", f"{message}; try `qtool check`", self._model.label)
        if sums.tokens < _LEAST_TOKENS or not sums.squares.any():
            return
        refit = Refit(sums, measured, order)
        weight = refit.refitted(weight)
        # Statistics of far more tokens say more of the correlations, though they keep fewer.
        is_short = sums.tokens <= measured.tokens // 2
        moments = measured if is_short and measured.correlation else refit.moments()
        place.target.encode(place.position, measured.upright(weight.cpu().numpy()), moments)
        self._matrices += 1

    def _pairs(self, calls: list[PausableCall], skips_sinks: bool) -> list[PairedProduct]:
        pendings, pairs = {self._streams[call]: _pending(call) for call in calls}, []
        for stream, quantized in pendings.items():
            if not stream.leader:
                continue
            exact, mask = pendings.get(stream.leader), stream.batch.mask
            is_routed = self._is_expert(quantized.product)
            has_same_tokens = stream.shares_routes or not is_routed
            if not (exact and has_same_tokens and exact.inputs.shape == quantized.inputs.shape):
                exact = None
            counted = (mask & (mask.cumsum(1) > skips_sinks)).flatten()
            has_all = not is_routed and len(quantized.rows(quantized.inputs)) == len(counted)
            pairs.append(PairedProduct(exact, quantized, counted if has_all else None))
        return pairs

    def _sums_for(
        self, weight: torch.Tensor, pairs: list[PairedProduct], skips_sinks: bool
    ) -> InputSums:
        """Those of the matrix before, if this one has the same input, as keys follow queries."""
        inputs, key = pairs[0].quantized.inputs, self._sums_key
        mends_residual = _can_mend_residual(weight, pairs)
        is_same = key and key[0]() is inputs and key[1] == skips_sinks
        if is_same and self._sums and not (self._sums.is_of_outputs or mends_residual):
            return self._sums
        self._sums = None  # to free them first
        is_narrow = 2 * weight.shape[0] < weight.shape[1]  # so that its outputs are less work
        sums = InputSums(pairs, weight if mends_residual or is_narrow else None, mends_residual)
        self._sums, self._sums_key = sums, (weakref.ref(inputs), skips_sinks)
        return sums


def _pending(call: PausableCall) -> PendingProduct:
    assert isinstance(call.waiting_at, PendingProduct)
    return call.waiting_at


def _can_mend_residual(weight: torch.Tensor, pairs: list[PairedProduct]) -> bool:
    """Whether this very matrix's output is added to the residual stream."""
    if not all(pair.has_residuals for pair in pairs):
        return False
    product = pairs[0].quantized.product
    own = product.weight if product.signature.input_axis == -1 else product.weight.T
    return bool(torch.equal(weight, own))
