"""From a limit to settings for each tensor: the least cost that fits."""

import gc
import math
from collections.abc import Mapping
from typing import NamedTuple

from qtool.arrays import Array
from qtool.checkpoints.writing.room import require_room_for
from qtool.errors import QtoolError
from qtool.notes import Notes
from qtool.planning.budget.costs import Trial, measure
from qtool.planning.budget.knapsack import Option, smallest, solve
from qtool.planning.budget.limit import Limit
from qtool.planning.budget.storage import Group, OptionFinder
from qtool.planning.context import Context
from qtool.planning.mixing import REQUANTIZED
from qtool.planning.output import Output
from qtool.planning.requests import Wanted, encoded
from qtool.scheduler import doing
from qtool.schemes.moments import Moments
from qtool.schemes.settings import KEEP, Rules

#: For each group of tensors, the position of the option that it takes.
Picks = list[int]
#: The knapsack counts in whole numbers, so a limit of KL is cut into so many steps.
_KL_STEPS = 1 << 40


class BudgetChoice(NamedTuple):
    wanted: Wanted
    #: For each tensor that has statistics, by its name in the result.
    predicted_kl: dict[str, float]


def choose(
    run: Context,
    output: Output,
    limit: Limit,
    open_to_change: Wanted,
    pins: Rules,
    moments: Mapping[str, Moments],
) -> BudgetChoice:
    groups = _groups(output, limit, open_to_change, pins, moments)
    with doing(f"Trying types on {output.source.label}"):
        if limit.kl:
            picks = _within_kl(run, output, limit, groups)
        else:
            picks = _within_size(run, output, limit, groups)
    chosen = [(member, at) for group, at in zip(groups, picks, strict=True) for member in group]
    if any(member.trial.tensor.quantized and member.options[at].recipe for member, at in chosen):
        run.notes.add(*REQUANTIZED)
    predicted = {own.name: own.trial.costs[at] for own, at in chosen if own.trial.predicts_kl}
    return BudgetChoice(_wanted(groups, picks), predicted)


def smallest_choice(output: Output, limit: Limit, open_to_change: Wanted, pins: Rules) -> Wanted:
    """What the least budget would choose once there are statistics. It refuses a lower limit."""
    tensors = (tensor for model in output.models for tensor in model.tensors.values())
    to_come = {tensor.name: Moments(Array(tensor.shape[-1:], "float32")) for tensor in tensors}
    groups = _groups(output, limit, open_to_change, pins, to_come)
    least = [smallest(_summed_options(group)) for group in groups]
    if not limit.kl:
        _spent_on_least(output, limit, groups, least)
    return _wanted(groups, least)


def _groups(
    output: Output,
    limit: Limit,
    open_to_change: Wanted,
    pins: Rules,
    moments: Mapping[str, Moments],
) -> list[Group]:
    finders = (OptionFinder(model, limit.types, pins, moments) for model in output.models)
    return [group for finder in finders for group in finder.groups(open_to_change)]


def _within_size(run: Context, output: Output, limit: Limit, groups: list[Group]) -> Picks:
    lists = [_summed_options(group) for group in groups]  # no cost is measured yet

    def spent(picks: Picks) -> int:
        return _spent(output, limit, _wanted(groups, picks))

    def tensor_bytes(picks: Picks) -> int:
        return sum(options[at].size for options, at in zip(lists, picks, strict=True))

    least = [smallest(options) for options in lists]
    allowed, least_spent = _spent_on_least(output, limit, groups, least)
    overhead = least_spent - tensor_bytes(least)
    # Bytes buy quality, so the output will be about the largest that the limit allows.
    by_size = [_by_size(group) for group in groups]
    largest = solve(by_size, allowed - overhead)
    require_room_for(output.destination, overhead + tensor_bytes(largest))

    trials = [member.trial for group in groups for member in group]
    measure(run.scheduler, [[member.trial for member in group] for group in groups])
    _warn_if_guessing(trials, run.notes)
    lists, room = [_summed_options(group) for group in groups], allowed - overhead
    # Headers and padding depend a little on the types, so a plan may have to give some bytes back.
    while (excess := spent(picks := solve(lists, room)) - allowed) > 0:
        room = tensor_bytes(picks) - excess
        if room <= tensor_bytes(least):
            return least
    return picks


def _spent_on_least(
    output: Output, limit: Limit, groups: list[Group], least: Picks
) -> tuple[int, int]:
    """What the limit allows, and what the smallest options take. It is an error if that is more."""
    values = sum(tensor.size for model in output.models for tensor in model.tensors.values())
    allowed, spent = limit.allowed(values), _spent(output, limit, _wanted(groups, least))
    if spent > allowed:
        lists = map(_summed_options, groups)
        chosen = sum(min(options).size for options in lists if len(options) > 1)
        raise limit.refusal(spent, spent - chosen if chosen else 0, values)
    return allowed, spent


def _by_size(group: Group) -> list[Option]:
    """The options as if more bytes were always better, up to the least that rounds nothing."""
    sizes = [option.size for option in _summed_options(group)]
    exact = [size for size, own in zip(sizes, group[0].options, strict=True) if not own.recipe]
    return [Option(size, cost=-min([size, *exact])) for size in sizes]


def _within_kl(run: Context, output: Output, limit: Limit, groups: list[Group]) -> Picks:
    """The same knapsack with its roles swapped: KL is what is limited, and bytes are the cost.

    What is guessed for tensors without statistics counts too, or they would get the fewest bits.
    """
    assert limit.kl
    trials = [member.trial for group in groups for member in group]
    if not any(trial.predicts_kl for trial in trials):
        message = "--max-kl needs --calibration with a file from `qtool calibrate`"
        raise QtoolError("usage", f"{message}; an imatrix does not say which outputs matter")
    # The size is not known yet, but it is no less than this.
    require_room_for(output.destination, sum(min(_summed_options(group)).size for group in groups))
    measure(run.scheduler, [[member.trial for member in group] for group in groups])
    lists = [_summed_options(group) for group in groups]
    least = sum(min(option.cost for option in options) for options in lists)
    if least > limit.kl:
        raise limit.kl_refusal(least)
    swapped = [
        [
            Option(math.ceil(min(cost / limit.kl, 2) * _KL_STEPS), cost=size)
            for size, cost in options
        ]
        for options in lists
    ]
    return solve(swapped, _KL_STEPS - 1)


def _wanted(groups: list[Group], picks: Picks) -> Wanted:
    return {
        member.name: member.options[at].settings
        for group, at in zip(groups, picks, strict=True)
        for member in group
        if member.options[at].settings is not KEEP
    }


def _spent(output: Output, limit: Limit, wanted: Wanted) -> int:
    """The bytes that count against the limit, found by planning the output without writing it."""
    builders = encoded(output, wanted)
    if limit.counts_headers:
        nbytes = output.settled(builders).tensor_bytes
    else:
        nbytes = sum(facts.bytes for builder in builders for facts in builder.written.values())
    # A plan has cycles and can take tens of megabytes, and the command line seldom collects.
    del builders
    gc.collect(generation=1)
    return nbytes


def _summed_options(group: Group) -> list[Option]:
    """The size and the cost of each option for the group as a whole."""
    return [
        Option(
            size=sum(member.options[at].nbytes for member in group),
            cost=sum(member.trial.costs[at] for member in group if member.trial.costs),
        )
        for at in range(len(group[0].options))
    ]


def _warn_if_guessing(trials: list[Trial], notes: Notes) -> None:
    if not any(trial.predicts_kl for trial in trials):
        has_imatrix = any(trial.moments for trial in trials)
        why = "an imatrix does not say which outputs matter" if has_imatrix else "no --calibration"
        message = f"the choice of types is a guess ({why}); `qtool calibrate` measures what matters"
        notes.add("guess", "warning", message)
