"""From a limit to settings for each tensor, by rehearsing the output without writing it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from qtool.arrays import Array
from qtool.planning.budget.costs import measure
from qtool.planning.budget.knapsack import Option, smallest, solve
from qtool.planning.budget.limit import Limit
from qtool.planning.budget.ways import Member, Prober
from qtool.planning.outputs import Outputs
from qtool.results.records import Record
from qtool.schemes.settings import OUTPUT_KEYS, Rules, Settings

#: For each model of the output, the settings of the tensors that are to change.
Wanted = list[dict[str, Settings]]
#: Outputs like the real ones, with tensors added as wanted; or, given nothing, with none yet.
Rehearse = Callable[[Wanted], Outputs]


class Choice(NamedTuple):
    wanted: Wanted
    #: The same as `--rules` would say it.
    rules: Record
    #: For each tensor that has statistics, by its name in the result.
    predicted: dict[str, float]


def choose(
    limit: Limit, outputs: Outputs, open_to_change: Wanted, pins: Rules, rehearse: Rehearse
) -> Choice:
    groups = [
        group
        for number, probe in enumerate(rehearse([]))
        for group in Prober(limit, pins, number, outputs.each[number], probe).groups(
            open_to_change[number]
        )
    ]

    def wanted(plan: list[int]) -> Wanted:
        found: Wanted = [{} for _ in open_to_change]
        for group, at in zip(groups, plan, strict=True):
            for member in group:
                found[member.model][member.trial.tensor.name] = member.ways[at].settings
        return found

    def taken(plan: list[int]) -> int:
        return sum(options[at].nbytes for options, at in zip(lists, plan, strict=True))

    lists = [_options(group) for group in groups]
    least = [smallest(options) for options in lists]
    values = sum(tensor.size for output in outputs for tensor in output.tensors.values())
    allowed, spent = limit.allowed(values), limit.spent(rehearse(wanted(least)))
    if spent > allowed:
        free = sum(min(options).nbytes for options in lists if len(options) > 1)
        raise limit.refusal(spent, spent - free if free else 0, values)

    trials = [member.trial for group in groups for member in group]
    measure(outputs.run.scheduler, trials)
    if not any(trial.predicts_kl for trial in trials):
        has_imatrix = any(trial.moments for trial in trials)
        why = "an imatrix does not say which outputs matter" if has_imatrix else "no --calibration"
        message = f"the choice of types is a guess ({why}); `qtool calibrate` measures what matters"
        outputs.run.notes.add("guess", "warning", message)
    lists, room = [_options(group) for group in groups], taken(least) + allowed - spent
    # Headers and padding depend a little on the types, so a plan may have to give some bytes back.
    while (excess := limit.spent(rehearse(wanted(plan := solve(lists, room)))) - allowed) > 0:
        room = taken(plan) - excess
        if room <= taken(least):
            plan = least
            break
    chosen = wanted(plan)
    rules = Record(
        (output.prefix + name, _as_rule(settings[name]))
        for output, settings in zip(outputs, chosen, strict=True)
        for name in output.tensors
        if name in settings
    )
    predicted = {
        outputs.each[member.model].prefix + member.trial.tensor.name: member.trial.costs[at]
        for group, at in zip(groups, plan, strict=True)
        for member in group
        if member.trial.predicts_kl
    }
    return Choice(chosen, rules, predicted)


def _options(group: list[Member]) -> list[Option]:
    return [
        Option(
            sum(member.ways[at].nbytes for member in group),
            sum(member.trial.costs[at] for member in group if member.trial.costs),
        )
        for at in range(len(group[0].ways))
    ]


def _as_rule(settings: Settings) -> Record:
    def plain(value: Any) -> Any:
        if isinstance(value, Array):
            return value.load().tolist()
        return list(value) if isinstance(value, tuple) else value

    said = settings.said().items()
    return Record(
        (key, plain(value)) for key, value in said if key in OUTPUT_KEYS and key != "like"
    )
