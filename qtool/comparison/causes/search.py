"""Finding the likeliest explanations of an error in a window, and checking them on the whole."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf, prod

import numpy as np

from qtool.arrays import Array, Box, extent
from qtool.arrays.pipeline import Execute, Task
from qtool.comparison.causes import evidence
from qtool.comparison.causes.blocks import BlockSums, Sample
from qtool.comparison.causes.faults import CLIP, CODES_MOVED, FAULTS, MOVED
from qtool.comparison.causes.geometry import granularities, tile_at, tiles
from qtool.comparison.causes.hypothesis import FaultSums, Hypothesis
from qtool.comparison.causes.orders import orders
from qtool.comparison.sums import quantile
from qtool.kernels.operands import Data, ErrorSums, Shape
from qtool.schemes.tensor import Tensor

WINDOW = 1 << 15
TILE = 1 << 16

#: What a value costs here, against one that the kernels handle.
_COST = 24

#: A window can mislead, as when it lies within the only rows that are wrong.
_MOST_HYPOTHESES = 3


@dataclass
class Case:
    """A pair of tensors under suspicion. Their shapes may differ."""

    a: Array
    b: Array
    tensors: tuple[Tensor, Tensor]
    worst: Shape
    sums: ErrorSums | None = None  # of the measuring pass, if the shapes agree
    untried: list[Hypothesis] = field(default_factory=list)
    verdict: tuple[Hypothesis, FaultSums] | None = None

    def sample(self, box: Box, view: Array | None = None) -> Sample:
        if view:
            return Sample(self.a, view, box)
        return Sample(self.a, self.b, box, self.tensors[1].scaled)


def search(cases: Sequence[Case], execute: Execute) -> None:
    """Give a `verdict` to each case that has a cause."""
    execute(map(_identification, cases))
    while pending := [case for case in cases if case.untried and not case.verdict]:
        execute(task for case in pending for task in _verification(case))


def _identification(case: Case) -> Task:
    return Task(partial(_identify, case), None, min(case.a.size, WINDOW) * _COST, _place(case))


def _place(case: Case) -> str:
    return case.tensors[1].place


@np.errstate(all="ignore")
def _identify(case: Case) -> None:
    box = tile_at(case.a.shape, case.worst, WINDOW)
    blocks = granularities(case.a.shape, (tensor.block_shape for tensor in case.tensors[::-1]))
    found: list[tuple[Hypothesis, FaultSums]] = []
    error, agreement = inf, -1.0
    if case.a.shape == case.b.shape:
        sample = case.sample(box)
        found += _in_place(case, [BlockSums(sample, shape) for shape in blocks])
        error, agreement = sample.terms.dd.sum(), _agreement(_signs(sample.a), _signs(sample.b))
    is_settled = any(tally.after < 0.05 * tally.variation for _, tally in found)
    if agreement < 0.6 and not is_settled:
        found += _reordered(case, box, blocks, error, agreement)
    ranked = _ranked(found)
    if extent(box) == case.a.shape:
        case.verdict = next(iter(ranked), None)
    else:
        hopeful = [
            hypothesis for hypothesis, tally in ranked if _is_hopeful(case, hypothesis, tally)
        ]
        case.untried = hopeful[:_MOST_HYPOTHESES]


def _is_hopeful(case: Case, hypothesis: Hypothesis, window: FaultSums) -> bool:
    """The window has the worst outlier, so it shows clipping even where that was the best choice.

    The sums tell, with no further pass: then `ab - bb` is about 0, and rounding error is not.
    """
    if hypothesis.fault is not CLIP or case.sums is None:
        return True
    rounding = window.after * case.sums.finite / window.values
    return case.sums.ab - case.sums.bb > rounding or rounding < 0.05 * case.sums.dd


def _in_place(case: Case, divisions: list[BlockSums]) -> Iterator[tuple[Hypothesis, FaultSums]]:
    holders = [blocks.holding(case.worst) or () for blocks in divisions]
    for fault in FAULTS:
        for blocks, worst in zip(divisions, holders, strict=True):
            if not fault.is_possible(blocks, worst) or not (fit := fault.fit(blocks)).chosen.any():
                continue
            hypothesis, tally = (
                Hypothesis(fault, blocks.block_shape),
                FaultSums.of(blocks, fit, case.worst),
            )
            if hypothesis.explains(tally, tally.before) and fault.is_credible(blocks, fit):
                yield hypothesis._replace(hint=evidence.hint(fault, blocks, fit)), tally


def _signs(values: Data) -> Data:
    finite = np.where(np.isfinite(values), values, 0)
    signs: Data = np.sign(finite - quantile(finite.ravel(), 0.5))
    return signs


def _agreement(a: Data, b: Data) -> float:
    """The correlation of signs, which differences of scale between blocks do not disturb."""
    return float((a * b).sum() / max(1, np.count_nonzero(a * b)))


def _reordered(
    case: Case, box: Box, granularity: list[Shape], error: float, agreement: float
) -> Iterator[tuple[Hypothesis, FaultSums]]:
    a = case.a.values(box)
    signs = _signs(a)
    for order in orders(case.b, case.a.shape, case.tensors[1].name):
        b = order.view.values(box)
        if (a != b).any() and _agreement(signs, _signs(b)) < max(0.3, agreement + 0.15):
            continue
        sample = case.sample(box, order.view)
        for blocks in (BlockSums(sample, shape) for shape in granularity):
            for fault in (MOVED, CODES_MOVED) if blocks.is_whole else (CODES_MOVED,):
                hypothesis = Hypothesis(fault, blocks.block_shape, order)
                tally = FaultSums.of(blocks, fault.fit(blocks), case.worst)
                if hypothesis.explains(tally, error):
                    yield hypothesis, tally


def _ranked(found: list[tuple[Hypothesis, FaultSums]]) -> list[tuple[Hypothesis, FaultSums]]:
    """Those that leave about the least error, simplest first; and then the others."""
    if not found:
        return []
    best = min((tally for _, tally in found), key=lambda tally: tally.after)
    enough = best.after + 0.5 * best.faulty_after + 1e-12 * best.signal
    return sorted(found, key=lambda entry: max(entry[1].after, enough))


def _verification(case: Case) -> Iterator[Task]:
    hypothesis, total = case.untried.pop(0), FaultSums()

    @np.errstate(all="ignore")
    def work(box: Box) -> FaultSums:
        blocks = BlockSums(
            case.sample(box, hypothesis.order and hypothesis.order.view), hypothesis.block_shape
        )
        return FaultSums.of(blocks, hypothesis.fault.fit(blocks), case.worst)

    def conclude(_: None) -> None:
        if hypothesis.explains(total, case.sums.dd if case.sums else inf):
            case.verdict = hypothesis, total

    for box in tiles(case.a.shape, TILE):
        yield Task(partial(work, box), total.add, prod(extent(box)) * _COST, _place(case))
    yield Task(lambda: None, conclude)
