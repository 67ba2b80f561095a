"""From the sums of a watched run to statistics for each stored tensor."""

import re
from collections import defaultdict
from math import prod

import numpy as np
import torch

from qtool.calibration.statistics import Correlations, Measured, correlation_bytes, packed_length
from qtool.errors import QtoolError
from qtool.kernels.operands import Data
from qtool.models.roles import is_expert
from qtool.runtimes.measuring.correlations import InputProducts
from qtool.runtimes.measuring.gradients import HEAVY_TOKENS
from qtool.runtimes.measuring.watching import (
    QUERIES_OR_KEYS,
    MatrixSums,
    Watcher,
    correlation_key,
    takes_gradients,
)
from qtool.runtimes.streaming.network import StreamedNetwork
from qtool.runtimes.tasks.base import Sequences, TaskModel

#: Estimates from fewer tokens than this are drawn towards "all alike".
_TOKENS_FOR_MOMENTS = 64
#: The tokens that are not heavy keep at least this share, as in a short run there may be none.
_LEAST_SHARE = 1e-3
#: Matrices that usually have the input of the one before, and so add no correlations to the file.
_SHARES_INPUT = re.compile(r"\.([kv]_proj|key|value|up_proj|w3|in_proj_[abz])\.weight$")
_HEADER_BYTES_PER_TENSOR = 650
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


def _matrices(streamed: StreamedNetwork) -> dict[str, bool]:
    """The parameters that are matrices or stacks of them, and whether each is transposed."""
    found: dict[str, bool] = {}
    for name, shape in streamed.shapes.items():
        owner, _, attribute = name.rpartition(".")
        module = streamed.network.get_submodule(owner)
        if len(shape) == 2:
            is_matrix = attribute == "weight"
        else:
            is_matrix = len(shape) == 3 and min(shape) > 1 and not isinstance(module, _CONVOLUTIONS)
        if is_matrix:
            is_gpt2_layer = type(module).__name__ == "Conv1D"
            found[name] = is_gpt2_layer or getattr(module, "is_transposed", False)
    return found


def expected_bytes(streamed: StreamedNetwork) -> int:
    """About what the statistics will take, before anything has run."""
    total = 0
    seen: set[str] = set()
    widths: dict[str | None, int] = {}
    for name, is_transposed in _matrices(streamed).items():
        shape, stored = streamed.shapes[name], streamed.weights.stored_names(name)
        if seen.issuperset(stored):
            continue
        seen.update(stored)
        width, experts = shape[-2 if is_transposed else -1], prod(shape[:-2])
        # Each matrix has two floats for every input, and one for every output.
        floats = 2 * max(experts, len(stored)) * width + prod(shape) // width
        total += 4 * floats + _HEADER_BYTES_PER_TENSOR * len(stored)
        if len(shape) == 2 and not is_expert(name) and streamed.is_in_layer(name):
            total += (2 * HEAVY_TOKENS + 4) * width + _HEADER_BYTES_PER_TENSOR
            total += 2 * packed_length(prod(shape) // width) if QUERIES_OR_KEYS.search(name) else 0
        if not _SHARES_INPUT.search(name):
            widths |= {correlation_key(streamed, name, expert): width for expert in range(experts)}
    return total + sum(correlation_bytes(width) for key, width in widths.items() if key)


def progress_tokens(lengths: list[int]) -> int:
    """The tokens' worth of progress that `measure` reports for sequences of these lengths."""
    return sum(length * (3 if takes_gradients(at) else 1) for at, length in enumerate(lengths))


def measure(model: TaskModel, sequences: Sequences, random: torch.Generator) -> dict[str, Measured]:
    """Statistics by the name of the stored tensor."""
    watcher = Watcher(model)
    watcher.watch(sequences, random)
    for (parameter, _), sums in watcher.sums.items():
        if not (sums.input_squares.isfinite().all() and sums.gradient_squares.isfinite().all()):
            message = f"the model computes NaN or infinity at '{parameter}'; try `qtool check`"
            raise QtoolError("nan", message, model.label)
    return _Summary(watcher).by_tensor()


def unreached(streamed: StreamedNetwork, measured: dict[str, Measured]) -> list[str]:
    """The matrices and experts that the network has, and that no token went through."""
    stored = (name for each in _matrices(streamed) for name in streamed.weights.stored_names(each))
    names = [name for name in dict.fromkeys(stored) if name not in measured]
    for name, own in measured.items():
        if own.moments.ndim > 1:
            names += [f"{name}[{expert}]" for expert in np.flatnonzero(~own.moments.any(-1))]
    return names


def _means(squares: torch.Tensor, tokens: int) -> Data:
    means, trust = squares / max(1, tokens), min(1.0, tokens / _TOKENS_FOR_MOMENTS)
    drawn: Data = (trust * means + (1 - trust) * means.mean()).cpu().numpy()
    return drawn


class _Summary:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._weights = watcher, watcher.streamed.weights
        self._scratch = watcher.streamed.scratch

    def by_tensor(self) -> dict[str, Measured]:
        sums, weights = self._watcher.sums, self._weights
        found: dict[str, Measured] = {}
        uses: dict[str, list[MatrixSums]] = defaultdict(list)
        for parameter in dict.fromkeys(name for name, _ in sums):
            *stack, _, _ = self._watcher.streamed.shapes[parameter]
            stored = weights.stored_whole(parameter)
            if stored and not stack:
                uses[stored].append(sums[parameter, 0])
            elif stored:
                found[stored] = self._parameter(parameter)
            elif stored := weights.stored_transposed(parameter):
                own = self._parameter(parameter)
                found[stored] = own._replace(transposed=not own.transposed)
            else:
                found |= self._parts(parameter)
        found |= {name: self._matrix(self._tied(each)) for name, each in uses.items()}
        return {name: found[name] for name in weights.tensors if name in found}

    def _parameter(self, name: str) -> Measured:
        sums, shape = self._watcher.sums, self._watcher.streamed.shapes[name]
        if len(shape) == 2:
            return self._matrix(sums[name, 0])
        return self._stack([sums.get((name, expert)) for expert in range(shape[0])])

    def _parts(self, parameter: str) -> dict[str, Measured]:
        """For a parameter that transformers joins from several stored matrices."""
        found = {}
        for part in self._weights.parts(parameter):
            sums = self._watcher.sums.get((parameter, part.expert))
            if sums and sums.tokens and not sums.transposed:
                joined = self._matrix(sums)
                sensitivity = joined.sensitivity[part.rows]
                found[part.name] = joined._replace(sensitivity=sensitivity, row_correlations=None)
        return found

    def _matrix(self, sums: MatrixSums) -> Measured:
        tokens = sums.tokens + sums.sink_tokens
        heavy = sums.heavy.finish() if sums.heavy else None
        light = _means(sums.input_squares, sums.tokens)
        return Measured(
            moments=_means(sums.input_squares + sums.sink_squares, tokens),
            sensitivity=(sums.gradient_squares / self._watcher.loss_terms).cpu().numpy(),
            correlations=sums.products.finish(self._scratch) if sums.products else None,
            transposed=sums.transposed,
            input_peak=sums.input_peak,
            heavy=heavy[0] if heavy else None,
            light_moments=light * np.float32(max(1 - heavy[1], _LEAST_SHARE)) if heavy else None,
            row_correlations=sums.rows.finish() if sums.rows else None,
        )

    def _stack(self, experts: list[MatrixSums | None]) -> Measured:
        """An expert that no token reached has zeros."""
        reached = [self._matrix(sums) if sums else None for sums in experts]
        first = next(filter(None, reached))

        def stacked(field: str) -> Data:
            zeros = np.zeros_like(getattr(first, field))
            return np.stack([getattr(own, field) if own else zeros for own in reached])

        pooled = all(own.correlations is first.correlations for own in reached if own)
        each = [own and own.correlations for own in reached]
        return Measured(
            moments=stacked("moments"),
            sensitivity=stacked("sensitivity"),
            correlations=first.correlations if pooled else Correlations.stacked(each),
            transposed=first.transposed,
            input_peak=max(own.input_peak for own in reached if own),
        )

    def _tied(self, uses: list[MatrixSums]) -> MatrixSums:
        """For a matrix with several uses, sums that predict about the cost of all together.

        Each use's inputs count by how much its outputs matter, and its outputs by its inputs' size.
        """
        if len(uses) == 1:
            return uses[0]
        first, tokens = uses[0], max(sums.tokens for sums in uses)
        products = InputProducts(len(first.input_squares), first.input_squares.device)
        squares = torch.zeros_like(first.input_squares)
        shares = torch.zeros_like(first.gradient_squares)
        for sums in uses:
            weight = sums.gradient_squares.sum() / sums.tokens
            squares += weight * sums.input_squares
            shares += sums.gradient_squares * sums.input_squares.sum() / sums.tokens
            assert sums.products
            products.add_weighted(sums.products, float(weight))
        peak = max(sums.input_peak for sums in uses)
        shares /= shares.sum().clamp(min=torch.finfo().tiny)
        return MatrixSums(squares * tokens, shares, products, first.transposed, tokens, peak)
