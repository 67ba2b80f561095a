"""From a limit to settings for each tensor, by rehearsing the output without writing it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from qtool.arrays import Array
from qtool.errors import QtoolError, blame, listing
from qtool.kernels.dtypes import OUTPUT_FLOATS
from qtool.ops.budget.costs import Trial, measure
from qtool.ops.budget.knapsack import Option, smallest, solve
from qtool.ops.budget.limit import Limit
from qtool.ops.output import Output
from qtool.ops.outputs import Outputs
from qtool.ops.result import Record
from qtool.schemes.recipe import Recipe
from qtool.schemes.settings import OUTPUT_KEYS, Rules, Settings
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import TYPES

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


class _Way(NamedTuple):
    """One way to store one tensor."""

    settings: Settings
    recipe: Recipe | None  # None for a float
    nbytes: int


class _Member(NamedTuple):
    """One of the tensors that get a type together. They all have as many ways, in one order."""

    model: int
    ways: list[_Way]
    trial: Trial


def choose(
    limit: Limit, outputs: Outputs, open_to_change: Wanted, pins: Rules, rehearse: Rehearse
) -> Choice:
    groups = [
        group
        for number, probe in enumerate(rehearse([]))
        for group in _Prober(limit, pins, number, outputs.each[number], probe).groups(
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
    measure(outputs.run, trials)
    if not any(trial.predicts_kl for trial in trials):
        has_imatrix = any(trial.moments for trial in trials)
        why = "an imatrix does not say which outputs matter" if has_imatrix else "no --calibration"
        message = f"the choice of types is a guess ({why}); `qtool calibrate` measures what matters"
        outputs.run.note("guess", "warning", message)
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


def _options(group: list[_Member]) -> list[Option]:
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


def _fills_blocks(tensor: Tensor, type: str) -> bool:
    block = TYPES[type].block_type if type in TYPES else None
    return not block or bool(tensor.shape and tensor.shape[-1] % block.values == 0)


class _Prober:
    """Finds the ways in which a layout can store each tensor, by adding it to a spare output."""

    def __init__(self, limit: Limit, pins: Rules, model: int, real: Output, spare: Output) -> None:
        self.pins, self.model, self.real, self.spare = pins, model, real, spare
        self.writer = spare.writer
        self.types = limit.types or self.writer.choices()
        self.may_stay_float = not limit.types
        self._sizes: dict[object, int] = {}
        if not self.types:
            message = f"layout {self.writer.name} offers a budget no types; give --choose-from"
            raise QtoolError("usage", message)

    def groups(self, open_to_change: dict[str, Settings]) -> list[list[_Member]]:
        fused: dict[str, dict[Tensor, Settings]] = defaultdict(dict)
        for name, settings in open_to_change.items():
            fused[self.writer.fused(name)][self.real.tensors[name]] = settings
        return [self._group(members) for members in fused.values()]

    def _group(self, members: dict[Tensor, Settings]) -> list[_Member]:
        pinned = {t: s for t, s in members.items() if self.pins.get(*self.real.names(t.name)).type}
        floats = [self._float_way(tensor) for tensor in members]
        if pinned:
            if len({settings.type for settings in pinned.values()}) > 1:
                names = listing(tensor.name for tensor in pinned)
                raise QtoolError(
                    "usage", f"loaders fuse {names}, so --rules must give them one type"
                )
            ways = (self._way(t, pinned.get(t, next(iter(pinned.values())))) for t in members)
            rows = [[way or stay for way, stay in zip(ways, floats, strict=True)]]
        else:
            tried = (
                [self._way(tensor, replace(given, type=type)) for tensor, given in members.items()]
                for type in self.types
                if all(_fills_blocks(tensor, type) for tensor in members)
            )
            rows = [[way for way in row if way] for row in tried if all(row)]
            if self.may_stay_float or not rows:
                rows.append(floats)
        return [
            _Member(
                self.model,
                list(ways),
                Trial(tensor, self.real.moments.get(tensor.name), [way.recipe for way in ways]),
            )
            for tensor, ways in zip(members, zip(*rows, strict=True), strict=True)
        ]

    def _float_way(self, tensor: Tensor) -> _Way:
        is_plain = not tensor.quantized and tensor.type in OUTPUT_FLOATS
        way = self._way(tensor, Settings(tensor.type if is_plain else self.spare.float_dtype))
        assert way
        return way

    def _way(self, tensor: Tensor, settings: Settings) -> _Way | None:
        with blame(tensor.place):
            if settings.type in OUTPUT_FLOATS:
                entry = self.spare.add_cast(tensor, settings.type, "error", "")
                return _Way(Settings(entry.type), None, entry.bytes)
            if settings.type == "bool":
                raise QtoolError("usage", "quantize does not make booleans")
            recipe = self.spare.recipe_for(tensor.shape, self.writer.settings(settings))
            if self.writer.declines(tensor, recipe):
                return None
            recipe = self.writer.recipe(recipe)
            key = tensor.shape, repr(settings)
            if key not in self._sizes:
                self._sizes[key] = self.spare.add_encoded(tensor, recipe).bytes
            return _Way(settings, recipe, self._sizes[key])
