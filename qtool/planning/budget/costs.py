"""What each way to store a tensor would cost, judged by encoding a sample of its rows."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from qtool.arrays import broadcast, reshape
from qtool.arrays.pipeline import Execute, Task
from qtool.errors import QtoolError
from qtool.models.roles import Role, role_of, without_expert
from qtool.scheduler import Scheduler
from qtool.schemes.fitting.cost import estimated_kls, predicted_kl
from qtool.schemes.moments import Moments
from qtool.schemes.recipe import Recipe
from qtool.schemes.scaled import constant
from qtool.schemes.tensor import Tensor

#: One row in so many is tried, within these bounds.
_SAMPLED_SHARE, _FEWEST_ROWS, _MOST_ROWS = 64, 32, 128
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


def measure(scheduler: Scheduler, trials: list[Trial]) -> None:
    """Fill in the costs: in nats if there are statistics, else in units that only rank them."""
    for trial in trials:
        trial.costs = [0.0] * len(trial.recipes)
    tried = [trial for trial in trials if trial.tensor.size and any(trial.recipes)]
    for trial, outcome in zip(tried, scheduler.spread(_try_all, tried, _values), strict=True):
        trial.costs, trial.signal = outcome
    # Guesses are put on the scale of the predictions, if there are any.
    guesses = list(zip(tried, _importances([trial.tensor.name for trial in tried]), strict=True))
    known = [t.signal / guess for t, guess in guesses if t.predicts_kl and t.signal]
    unit = statistics.median(known) if known else 1.0
    for trial, guess in guesses:
        if trial.signal and not trial.predicts_kl:
            factor = unit * guess / trial.signal
            trial.costs = [cost * factor for cost in trial.costs]


def _inputs(trial: Trial) -> int:
    return (1, *trial.tensor.shape)[trial.moments.input_axis if trial.moments else -1]


def _rows(trial: Trial) -> int:
    outputs = trial.tensor.size // _inputs(trial)
    return min(outputs, _MOST_ROWS, max(_FEWEST_ROWS, outputs // _SAMPLED_SHARE))


def _values(trial: Trial) -> int:
    """How many are encoded."""
    return _rows(trial) * _inputs(trial) * len(trial.recipes)


def _try_all(trials: Sequence[Trial], execute: Execute) -> list[tuple[list[float], float]]:
    outcomes: list[tuple[list[float], float]] = []
    execute(
        Task(partial(_try, t), outcomes.append, _values(t), t.tensor.place, _values(t))
        for t in trials
    )
    return outcomes


def _try(trial: Trial) -> tuple[list[float], float]:
    more_axes, rows = (1,) * (2 - len(trial.tensor.shape)), _rows(trial)
    source = reshape(trial.tensor.data, more_axes + trial.tensor.shape)
    recipes = [
        replace(recipe, moments=trial.moments, block_shape=more_axes + recipe.block_shape)
        for recipe in trial.recipes
        if recipe
    ]
    found = iter(estimated_kls(source, recipes, rows))
    costs = [next(found) if recipe else 0.0 for recipe in trial.recipes]
    moments = trial.moments or Moments(broadcast(constant(1), source.shape[-1:]))
    nothing = broadcast(constant(0), source.shape)
    signal = predicted_kl(source, nothing, replace(moments, correlation=None), rows)
    if not all(map(math.isfinite, (*costs, signal))):
        raise QtoolError("nonfinite", "it holds NaN or infinity, so no type can be chosen for it")
    return costs, signal


def _importances(names: list[str]) -> list[float]:
    """An embedding with no head beside it is the head too. Experts share one matrix's part."""
    is_tied = Role.HEAD not in map(role_of, names)
    alike = Counter(map(without_expert, names))

    def importance(name: str) -> float:
        if (role := role_of(name)) in _ROLE_IMPORTANCE:
            return _ROLE_IMPORTANCE[Role.HEAD if is_tied else role]
        return next((weight for pattern, weight in _IMPORTANCE if pattern.search(name)), 1.0)

    return [importance(name) / alike[without_expert(name)] for name in names]
