"""What each way to store a tensor would cost, judged by encoding a sample of its rows."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod

from qtool.arrays import broadcast, reshape
from qtool.arrays.pipeline import Task
from qtool.ops.run import Run
from qtool.schemes.fitting.cost import estimated_kls, predicted_kl
from qtool.schemes.fitting.moments import Moments
from qtool.schemes.recipe import Recipe
from qtool.schemes.scaled import constant
from qtool.schemes.tensor import Tensor

#: One row in so many is tried, within these bounds.
_SAMPLED_SHARE, _FEWEST_ROWS, _MOST_ROWS = 32, 24, 192
#: Without statistics: what a given SQNR costs, by the role that a name suggests, against 1.
_IMPORTANCE = (
    (re.compile(r"(^|\.)(lm_head|embed_out|output|wte|wpe|embed\w*|token_embd)\.weight"), 30.0),
    (re.compile(r"v_proj|attn_v\."), 1.5),
    (re.compile(r"down_proj|ffn_down|\.w2\."), 2.0),
    (re.compile(r"[qk]_proj|attn_[qk]\."), 0.5),
)
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")


@dataclass
class Trial:
    """A tensor and some recipes for it. None stands for keeping it float, which costs nothing."""

    tensor: Tensor
    moments: Moments | None
    recipes: Sequence[Recipe | None]
    costs: list[float] = field(default_factory=list)
    #: What erasing the tensor would cost, by the same measure.
    signal: float = 0

    @property
    def predicts_kl(self) -> bool:
        return bool(self.moments and self.moments.sensitivity)


def measure(run: Run, trials: list[Trial]) -> None:
    """Fill in the costs: in nats if there are statistics, else in units that only rank them."""
    tasks = []
    for trial in trials:
        trial.costs = [0.0] * len(trial.recipes)
        if trial.tensor.size and any(trial.recipes):
            shape = (1, 1, *trial.tensor.shape)[-2:]
            outputs, inputs = shape[::-1] if trial.moments and trial.moments.transposed else shape
            stacked = prod(trial.tensor.shape[:-2]) * outputs
            rows = min(_MOST_ROWS, max(_FEWEST_ROWS, stacked // _SAMPLED_SHARE))
            size = min(rows, stacked) * inputs * len(trial.recipes)
            tasks.append(Task(partial(_try, trial, rows), None, size, trial.tensor.place, size))
    run.execute(tasks, sum(task.nbytes for task in tasks))
    # Guesses are put on the scale of the predictions, if there are any.
    known = [t.signal / _importance(t.tensor) for t in trials if t.predicts_kl and t.signal]
    unit = statistics.median(known) if known else 1.0
    for trial in trials:
        if trial.signal and not trial.predicts_kl:
            factor = unit * _importance(trial.tensor) / trial.signal
            trial.costs = [cost * factor for cost in trial.costs]


def _try(trial: Trial, rows: int) -> None:
    rank = len(trial.tensor.shape)
    source = reshape(trial.tensor.data, (1,) * (2 - rank) + trial.tensor.shape)
    recipes = [
        replace(r, moments=trial.moments, block_shape=(1,) * (2 - rank) + r.block_shape)
        for r in trial.recipes
        if r
    ]
    costs = iter(estimated_kls(source, recipes, rows))
    trial.costs = [next(costs) if recipe else 0.0 for recipe in trial.recipes]
    moments = trial.moments or Moments(broadcast(constant(1), source.shape[-1:]))
    nothing = broadcast(constant(0), source.shape)
    trial.signal = predicted_kl(source, nothing, replace(moments, correlation=None), rows)


def _importance(tensor: Tensor) -> float:
    role = next((weight for pattern, weight in _IMPORTANCE if pattern.search(tensor.name)), 1.0)
    return role / 16 if _ONE_EXPERT.search(tensor.name) else role
