"""What each way to store a tensor would cost, judged by encoding a sample of its rows."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar

from qtool.arrays import Array, reshape
from qtool.arrays.pipeline import Execute, Task
from qtool.errors import QtoolError
from qtool.models.roles import Role, is_expert, role_of, without_expert
from qtool.planning.budget.similar import similarity_keys
from qtool.scheduler import Scheduler
from qtool.schemes.fitting.cost import erasing_cost, estimated_kls
from qtool.schemes.moments import Moments
from qtool.schemes.recipe import Recipe
from qtool.schemes.tensor import Tensor

Value = TypeVar("Value")

#: One row in so many is tried, within these bounds.
_SAMPLED_SHARE, _FEWEST_ROWS, _MOST_ROWS = 64, 32, 128
#: So many rows tell the signal of one expert's matrix, of which a model has thousands.
_EXPERT_ROWS = 4
#: Without statistics: what a given SQNR costs in a tensor of some role, against 1 in any other.
_ROLE_IMPORTANCE = {Role.HEAD: 100.0, Role.TOKEN_EMBEDDING: 10.0}
_IMPORTANCE = (
    (re.compile(r"[kv]_proj|attn_[kv]\.|qkv|c_attn|query_key_value"), 2.0),
    (re.compile(r"o_proj|attn_output"), 0.5),
)


@dataclass
class Trial:
    """A tensor and some recipes for it. None stands for rounding nothing, which costs nothing."""

    tensor: Tensor
    moments: Moments | None
    recipes: Sequence[Recipe | None]
    costs: list[float] = field(default_factory=list)
    #: What erasing the tensor would cost, by the same measure.
    signal: float = 0

    @property
    def predicts_kl(self) -> bool:
        return bool(self.moments and self.moments.sensitivity)


class _Outcome(NamedTuple):
    costs: list[float]
    signal: float


def measure(scheduler: Scheduler, groups: Sequence[Sequence[Trial]]) -> None:
    """Fill in the costs: in nats if there are statistics, else in units that only rank them.

    Each group holds tensors that get their type together.
    """
    trials = [trial for group in groups for trial in group]
    for trial in trials:
        trial.costs = [0.0] * len(trial.recipes)
    tried = [trial for trial in trials if trial.tensor.size and any(trial.recipes)]
    keys = similarity_keys([[trial.tensor for trial in group] for group in groups])
    _measure_sets(scheduler, _similar_sets(tried, keys))
    # Guesses are put on the scale of the predictions, if there are any.
    guesses = list(zip(tried, _importances([trial.tensor.name for trial in tried]), strict=True))
    known = [t.signal / guess for t, guess in guesses if t.predicts_kl and t.signal]
    unit = statistics.median(known) if known else 1.0
    for trial, guess in guesses:
        if trial.signal and not trial.predicts_kl:
            factor = unit * guess / trial.signal
            trial.costs = [cost * factor for cost in trial.costs]


def _similar_sets(trials: list[Trial], keys: Mapping[Tensor, Hashable]) -> list[list[Trial]]:
    """Similar matrices must also have one shape, the same options, and statistics of one sort."""
    sets = defaultdict(list)
    for trial in trials:
        options = [r and (r.qtype.name, r.block_shape, r.method) for r in trial.recipes]
        has_feedback = trial.moments and bool(trial.moments.correlation)
        kind = keys.get(trial.tensor, trial.tensor), trial.tensor.shape
        sets[*kind, trial.predicts_kl, has_feedback, *options].append(trial)
    return list(sets.values())


def _measure_sets(scheduler: Scheduler, sets: list[list[Trial]]) -> None:
    """Encode a typical matrix of each set. The others lose the same share of their own signal."""
    with_others = [trial for similar in sets if len(similar) > 1 for trial in similar]
    signals = scheduler.spread(partial(_each, _quick_signal), with_others, _values)
    for trial, signal in zip(with_others, signals, strict=True):
        trial.signal = signal
    typical = list(map(_typical, sets))
    outcomes = scheduler.spread(partial(_each, _try), typical, _values)
    for similar, tried, (costs, signal) in zip(sets, typical, outcomes, strict=True):
        tried.signal = signal
        for trial in similar:
            factor = trial.signal / signal if signal else 1.0
            trial.costs = [cost * factor for cost in costs]


def _typical(trials: list[Trial]) -> Trial:
    """The one with the median signal, among those that have any."""
    ranked = sorted([t for t in trials if t.signal] or trials, key=lambda trial: trial.signal)
    return ranked[len(ranked) // 2]


def _inputs(trial: Trial) -> int:
    return (1, *trial.tensor.shape)[trial.moments.input_axis if trial.moments else -1]


def _rows(trial: Trial) -> int:
    outputs = trial.tensor.size // _inputs(trial)
    return min(outputs, _MOST_ROWS, max(_FEWEST_ROWS, outputs // _SAMPLED_SHARE))


def _values(trial: Trial) -> int:
    """How many are encoded."""
    return _rows(trial) * _inputs(trial) * len(trial.recipes)


def _each(
    function: Callable[[Trial], Value], trials: Sequence[Trial], execute: Execute
) -> list[Value]:
    found: list[Value] = []
    execute(
        Task(partial(function, t), found.append, _values(t), t.tensor.place, _values(t))
        for t in trials
    )
    return found


def _as_matrix(tensor: Tensor) -> Array:
    return reshape(tensor.data, (1,) * (2 - len(tensor.shape)) + tensor.shape)


def _try(trial: Trial) -> _Outcome:
    more_axes, rows = (1,) * (2 - len(trial.tensor.shape)), _rows(trial)
    recipes = [
        replace(recipe, moments=trial.moments, block_shape=more_axes + recipe.block_shape)
        for recipe in trial.recipes
        if recipe
    ]
    found = iter(estimated_kls(_as_matrix(trial.tensor), recipes, rows))
    costs = [_finite(next(found)) if recipe else 0.0 for recipe in trial.recipes]
    return _Outcome(costs, _signal(trial, rows))


def _quick_signal(trial: Trial) -> float:
    return _signal(trial, _EXPERT_ROWS if is_expert(trial.tensor.name) else _rows(trial))


def _signal(trial: Trial, rows: int) -> float:
    return _finite(erasing_cost(_as_matrix(trial.tensor), trial.moments, rows))


def _finite(cost: float) -> float:
    if not math.isfinite(cost):
        raise QtoolError("nonfinite", "it holds NaN or infinity, so no type can be chosen for it")
    return cost


def _importances(names: list[str]) -> list[float]:
    """An embedding with no head beside it is the head too. Experts share one matrix's part."""
    is_tied = Role.HEAD not in map(role_of, names)
    alike = Counter(map(without_expert, names))

    def importance(name: str) -> float:
        if (role := role_of(name)) in _ROLE_IMPORTANCE:
            return _ROLE_IMPORTANCE[Role.HEAD if is_tied else role]
        return next((weight for pattern, weight in _IMPORTANCE if pattern.search(name)), 1.0)

    return [importance(name) / alike[without_expert(name)] for name in names]
