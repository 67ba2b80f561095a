"""From the sums of a watched run to statistics for each stored tensor."""

import re
from collections import defaultdict
from math import prod

import numpy as np
import torch

from qtool.calibration.statistics import Measured, packed_length
from qtool.errors import QtoolError
from qtool.kernels.operands import Data
from qtool.runtimes.measuring.watching import (
    InputProducts,
    MatrixSums,
    Watcher,
    correlation_key,
    takes_gradients,
)
from qtool.runtimes.streaming.network import StreamedNetwork
from qtool.runtimes.tasks.base import Sequences, TaskModel
from qtool.schemes.moments import SPAN

#: Estimates from fewer tokens than these are drawn towards "all alike" and "uncorrelated".
_TOKENS_FOR_MOMENTS, _TOKENS_FOR_CORRELATIONS = 64, 4 * SPAN
#: Matrices that usually have the input of the one before, and so add no correlations to the file.
_SHARES_INPUT = re.compile(r"\.([kv]_proj|key|value|up_proj|w3|in_proj_[abz])\.weight$")
_HEADER_BYTES_PER_TENSOR = 400
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


def _matrices(streamed: StreamedNetwork) -> dict[str, bool]:
    """The parameters that are matrices or stacks of them, and whether each is transposed."""
    found = {}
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
    total, seen = 0, set()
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
        if not _SHARES_INPUT.search(name):
            widths |= {correlation_key(streamed, name, expert): width for expert in range(experts)}
    return total + sum(2 * packed_length(width) for key, width in widths.items() if key)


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


class _Summary:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._weights = watcher, watcher.streamed.weights
        self._packed: dict[InputProducts, Data] = {}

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
                found[part.name] = joined._replace(sensitivity=joined.sensitivity[part.rows])
        return found

    def _matrix(self, sums: MatrixSums) -> Measured:
        moments = sums.input_squares / max(1, sums.tokens)
        trust = min(1.0, sums.tokens / _TOKENS_FOR_MOMENTS)
        return Measured(
            moments=(trust * moments + (1 - trust) * moments.mean()).cpu().numpy(),
            sensitivity=(sums.gradient_squares / self._watcher.loss_terms).cpu().numpy(),
            correlations=self._correlations(sums.products) if sums.products else None,
            transposed=sums.transposed,
        )

    def _correlations(self, products: InputProducts) -> Data:
        if products not in self._packed:
            trust, parts = min(1.0, products.tokens / _TOKENS_FOR_CORRELATIONS), []
            for span in products.spans:
                roots = span.diagonal().sqrt()
                ratios = (span / roots / roots[:, None]).nan_to_num(0, 0, 0).clamp(-1, 1) * trust
                parts.append(ratios.cpu().numpy()[np.triu_indices(len(span), 1)])
            self._packed[products] = np.concatenate(parts).astype(np.float16)
        return self._packed[products]

    def _stack(self, experts: list[MatrixSums | None]) -> Measured:
        """An expert that no token reached has zeros."""
        reached = [self._matrix(sums) if sums else None for sums in experts]
        first = next(filter(None, reached))

        def stacked(field: str) -> Data:
            zeros = np.zeros_like(getattr(first, field))
            return np.stack([getattr(own, field) if own else zeros for own in reached])

        pooled = all(own.correlations is first.correlations for own in reached if own)
        return Measured(
            moments=stacked("moments"),
            sensitivity=stacked("sensitivity"),
            correlations=first.correlations if pooled else stacked("correlations"),
            transposed=first.transposed,
        )

    def _tied(self, uses: list[MatrixSums]) -> MatrixSums:
        """For a matrix with several uses, sums that predict about the cost of all together.

        Each use's inputs count by how much its outputs matter, and its outputs by its inputs' size.
        """
        if len(uses) == 1:
            return uses[0]
        first, tokens = uses[0], max(sums.tokens for sums in uses)
        products = InputProducts(len(first.input_squares), first.input_squares.device)
        products.tokens = tokens
        squares = torch.zeros_like(first.input_squares)
        shares = torch.zeros_like(first.gradient_squares)
        for sums in uses:
            weight = sums.gradient_squares.sum() / sums.tokens
            squares += weight * sums.input_squares
            shares += sums.gradient_squares * sums.input_squares.sum() / sums.tokens
            assert sums.products
            for total, span in zip(products.spans, sums.products.spans, strict=True):
                total += weight * span
        shares /= shares.sum().clamp(min=torch.finfo().tiny)
        return MatrixSums(squares * tokens, shares, products, first.transposed, tokens)
