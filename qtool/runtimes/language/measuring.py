"""From the sums of a watched run to statistics for each stored tensor."""

import re
from collections import defaultdict
from math import prod

import numpy as np
import torch

from qtool.calibration.statistics import Measured, packed_length
from qtool.errors import QtoolError
from qtool.kernels.operands import Data
from qtool.runtimes.language import writing
from qtool.runtimes.language.model import Model
from qtool.runtimes.language.watching import Products, Sums, Watcher, correlation_key, has_gradients
from qtool.schemes.fitting.moments import SPAN

#: Estimates from fewer tokens than these are drawn towards "all alike" and "uncorrelated".
_TOKENS_FOR_MOMENTS, _TOKENS_FOR_CORRELATIONS = 64, 4 * SPAN
#: Matrices that usually read what another reads, and so add no correlations to the file.
_SECOND_READER = re.compile(r"\.([kv]_proj|up_proj|w3)\.weight$")


def expected_bytes(model: Model) -> int:
    """About what the statistics will take, before anything has run."""
    total, seen = 0, set()
    widths: dict[str | None, int] = {}
    for name, shape in model.shapes.items():
        if len(shape) not in (2, 3):
            continue
        module = model.network.get_submodule(name.rpartition(".")[0])
        is_transposed = type(module).__name__ == "Conv1D" or getattr(module, "is_transposed", False)
        stored = model.weights.stored_whole(name)
        if stored and stored in seen:
            continue
        seen.add(stored)
        width, experts = shape[-2 if is_transposed else -1], prod(shape[:-2])
        matrices = experts if stored else len(model.weights.parts(name))
        total += 4 * (matrices * width + prod(shape) // width) + 300 * (1 if stored else matrices)
        if not _SECOND_READER.search(name):
            widths |= {correlation_key(model, name, expert): width for expert in range(experts)}
    return total + sum(2 * packed_length(width) for key, width in widths.items() if key)


def work(shape: tuple[int, int], writes: bool) -> int:
    """The tokens' worth of progress that `measure` reports."""
    windows, length = shape
    return length * (windows * (1 + writes) + 2 * int(has_gradients(windows).sum()))


def measure(
    model: Model, tokenizer: object, text: Data | None, shape: tuple[int, int], seed: int
) -> dict[str, Measured]:
    """Statistics by the tensor's name, on a text's windows or on `shape` tokens of its own."""
    random = torch.Generator().manual_seed(seed)
    windows = writing.write(model, tokenizer, *shape, random) if text is None else text
    watcher = Watcher(model)
    watcher.watch(torch.from_numpy(windows), random)
    for (parameter, _), sums in watcher.sums.items():
        if not (sums.squares.isfinite().all() and sums.gradients.isfinite().all()):
            message = f"the model computes NaN or infinity at '{parameter}'; try `qtool check`"
            raise QtoolError("nan", message, model.label)
    return _Summary(watcher).by_tensor()


class _Summary:
    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self._packed: dict[Products, Data] = {}

    def by_tensor(self) -> dict[str, Measured]:
        model, sums = self.watcher.model, self.watcher.sums
        found: dict[str, Measured] = {}
        uses: dict[str, list[Sums]] = defaultdict(list)
        for parameter in dict.fromkeys(name for name, _ in sums):
            shape, stored = model.shapes[parameter], model.weights.stored_whole(parameter)
            if stored and len(shape) == 2:
                uses[stored].append(sums[parameter, 0])
            elif stored:
                found[stored] = self._stack([sums.get((parameter, n)) for n in range(shape[0])])
            else:
                for name, expert, rows in model.weights.parts(parameter):
                    if (own := sums.get((parameter, expert))) and not own.transposed:
                        whole = self._matrix(own)
                        found[name] = whole._replace(sensitivity=whole.sensitivity[rows])
        found |= {name: self._matrix(self._tied(all)) for name, all in uses.items()}
        return {name: found[name] for name in model.weights.tensors if name in found}

    def _matrix(self, sums: Sums) -> Measured:
        moments = sums.squares / max(1, sums.tokens)
        trust = min(1.0, sums.tokens / _TOKENS_FOR_MOMENTS)
        return Measured(
            (trust * moments + (1 - trust) * moments.mean()).cpu().numpy(),
            (sums.gradients / self.watcher.gradient_tokens).cpu().numpy(),
            self._correlations(sums.products) if sums.products else None,
            sums.transposed,
        )

    def _correlations(self, products: Products) -> Data:
        if products not in self._packed:
            trust, parts = min(1.0, products.tokens / _TOKENS_FOR_CORRELATIONS), []
            for span in products.spans:
                roots = span.diagonal().sqrt()
                ratios = (span / roots / roots[:, None]).nan_to_num(0, 0, 0).clamp(-1, 1) * trust
                parts.append(ratios.cpu().numpy()[np.triu_indices(len(span), 1)])
            self._packed[products] = np.concatenate(parts).astype(np.float16)
        return self._packed[products]

    def _stack(self, experts: list[Sums | None]) -> Measured:
        """An expert that no token reached has zeros."""
        reached = [self._matrix(sums) if sums else None for sums in experts]
        like = next(filter(None, reached))

        def stacked(field: str) -> Data:
            nothing = np.zeros_like(getattr(like, field))
            return np.stack([getattr(own, field) if own else nothing for own in reached])

        pooled = all(own.correlations is like.correlations for own in reached if own)
        correlations = like.correlations if pooled else stacked("correlations")
        return Measured(stacked("moments"), stacked("sensitivity"), correlations, like.transposed)

    def _tied(self, uses: list[Sums]) -> Sums:
        """One matrix's statistics that cost about what those of all its uses do together."""
        if len(uses) == 1:
            return uses[0]
        like, tokens = uses[0], max(sums.tokens for sums in uses)
        products = Products(len(like.squares), like.squares.device)
        products.tokens = tokens
        squares, shares = torch.zeros_like(like.squares), torch.zeros_like(like.gradients)
        for sums in uses:
            weight = sums.gradients.sum() / sums.tokens
            squares += weight * sums.squares
            shares += sums.gradients * sums.squares.sum() / sums.tokens
            assert sums.products
            for total, span in zip(products.spans, sums.products.spans, strict=True):
                total += weight * span
        shares /= shares.sum().clamp(min=torch.finfo().tiny)
        return Sums(squares * tokens, shares, products, like.transposed, tokens)
