"""Tensors of B, or parts of them, that belong under another name.

A few values of each suspect are set against the same few of each tensor of A that has its shape.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from math import log
from typing import NamedTuple

import numpy as np

from qtool.arrays import Box
from qtool.arrays.pipeline import Execute
from qtool.comparison.measure import MeasuredPair
from qtool.comparison.outcome import Method, Outcome
from qtool.comparison.pairing import Pair
from qtool.comparison.parts.moves import nearest_rows
from qtool.comparison.probes import middle, probe
from qtool.errors import Finding
from qtool.kernels.operands import Data, ErrorSums, Shape
from qtool.results.records import sqnr_db
from qtool.scheduler import Scheduler
from qtool.schemes.tensor import Tensor

_LEAST_VALUES = 8
#: A match must leave no more of the error than this.
_NEARER = 0.4
#: Limits on time and memory: suspects of one shape, wrong parts, and tensors tried for one part.
_MOST_SUSPECTS = 1024
_MOST_PARTS = 64
_MOST_DONORS = 4096
_BATCH = 256


class _Search(NamedTuple):
    """Suspect pairs of one shape, and the tensors of A that their B may be a copy of in a box."""

    suspects: list[Pair]
    donors: list[tuple[str, Tensor]]
    box: Box
    method: Method | None  # by which to prove a match on the whole tensor, if that is claimed


class _Match(NamedTuple):
    name: str
    donor: str
    sums: ErrorSums | None  # of B against the whole donor


def name_mixups(
    scheduler: Scheduler,
    examined: Sequence[tuple[Pair, Outcome]],
    everything: Sequence[Pair],
    method: Method,
) -> None:
    """Where B matches another tensor of A among `everything`, make its cause say so."""
    outcomes: dict[str, Outcome] = {}
    unlike: dict[Shape, list[Pair]] = defaultdict(list)
    parts: list[tuple[Pair, Shape, Box]] = []
    for pair, outcome in examined:
        if (outcome.is_unlike or outcome.probe) and (a := pair.a) and a.size >= _LEAST_VALUES:
            outcomes[pair.name] = outcome
            if outcome.is_unlike:
                unlike[a.shape].append(pair)
            if outcome.probe and len(parts) < _MOST_PARTS:
                parts.append((pair, a.shape, outcome.probe))
    donors: dict[Shape, list[tuple[str, Tensor]]] = defaultdict(list)
    for name, a, _ in everything:
        if a and a.real and not a.problem:
            donors[a.shape].append((name, a))
    searches = [
        _Search([pair], donors[shape][:_MOST_DONORS], box, method=None)
        for pair, shape, box in parts
    ]
    searches += [
        _Search(suspects[:_MOST_SUSPECTS], donors[shape], middle(shape), method)
        for shape, suspects in unlike.items()
    ]
    searches = [search for search in searches if len(search.donors) > 1]
    matches = list(chain.from_iterable(scheduler.spread(_searched, searches, lambda _: 0)))
    _explain(matches, outcomes)


def _explain(matches: list[_Match], outcomes: Mapping[str, Outcome]) -> None:
    origins = {
        m.name: m.donor
        for m in matches
        if m.sums and m.sums.dd < _NEARER * outcomes[m.name].sums.dd
    }
    for name, donor, sums in matches:
        outcome = outcomes[name]
        if sums and name in origins:
            how = f"at {sqnr_db(sums.aa, sums.dd):.1f} dB" if sums.dd else "exactly"
            mutual = ": the two are exchanged" if origins.get(donor) == name else ""
            outcome.cause = Finding(
                "wrong_tensor", "error", f"B matches A's '{donor}' {how}{mutual}"
            )
            outcome.if_folded = None
        elif not sums and (cause := outcome.cause):
            outcome.cause = cause._replace(message=f"{cause.message}; they match A's '{donor}'")


def _searched(searches: Sequence[_Search], execute: Execute) -> Iterator[list[_Match]]:
    for suspects, donors, box, method in searches:
        found = list(_nearest(suspects, donors, box))
        if method is None:
            yield [_Match(pair.name, name, None) for pair, (name, _) in found]
            continue
        trials = [MeasuredPair(donor, pair.b, method) for pair, (_, donor) in found if pair.b]
        execute(task._replace(nbytes=0) for trial in trials for task in trial.tasks())
        both = zip(found, trials, strict=True)
        yield [_Match(pair.name, name, trial.outcome.sums) for (pair, (name, _)), trial in both]


def _probes(tensors: Sequence[Tensor], box: Box) -> Data:
    return np.stack([probe(tensor.data, box) for tensor in tensors])


def _nearest(
    suspects: list[Pair], donors: list[tuple[str, Tensor]], box: Box
) -> Iterator[tuple[Pair, tuple[str, Tensor]]]:
    """The suspects whose B is plainly nearer to a donor, within the box, than to their own A."""
    wanted = _probes([pair.b for pair in suspects if pair.b], box)
    own = ((wanted - _probes([pair.a for pair in suspects if pair.a], box)) ** 2).sum(1)
    # The fewer the values and the more the donors, the nearer one of them comes by chance.
    chance = np.exp(-2 * (log(len(donors)) + 14) / wanted.shape[1])
    best, chosen = own * min(_NEARER, chance), np.full(len(suspects), -1)
    for start in range(0, len(donors), _BATCH):
        offered = _probes([tensor for _, tensor in donors[start : start + _BATCH]], box)
        nearest, distance = nearest_rows(wanted, offered)
        # B must follow the donor's ups and downs: all norms are near their own means.
        is_better = (distance < best) & (distance < 0.8 * offered.var(1)[nearest] * wanted.shape[1])
        best[is_better], chosen[is_better] = distance[is_better], start + nearest[is_better]
    yield from ((suspects[at], donors[chosen[at]]) for at in np.flatnonzero(chosen >= 0))
