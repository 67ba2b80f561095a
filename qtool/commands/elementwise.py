"""`elementwise`: arithmetic and comparisons on real values, encoded again."""

import os
from dataclasses import replace
from functools import lru_cache, partial
from numbers import Real
from typing import Any

import numpy as np

from qtool.arrays import Array, Cast, InMemory, Mapped
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.source import PathName
from qtool.checkpoints.writing.destination import parse_destination
from qtool.commands.run import Run
from qtool.errors import QtoolError, blame, counted, listing
from qtool.kernels.dtypes import OUTPUT_FLOATS
from qtool.kernels.operands import ARITHMETIC, COMPARISONS, Rounding, Shape
from qtool.notes import Allow, Notes
from qtool.planning.bare_codes import warn_of_bare_codes
from qtool.planning.builder import PlanBuilder
from qtool.planning.output import prepare_output, rows_of, write
from qtool.results.records import Result
from qtool.schemes.elementwise import Elementwise
from qtool.schemes.recipe import Recipe, recipe_for
from qtool.schemes.scaled import one_block
from qtool.schemes.selection import Globs, require_readable, select
from qtool.schemes.settings import OUTPUT_KEYS, JsonSource, Settings, choice, flag
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import SCALED_TYPES, TYPES

OPERATIONS = (*ARITHMETIC, *COMPARISONS)


def elementwise(
    op: str,
    a: PathName | float,
    b: PathName | float,
    dst: PathName,
    *,
    allow_missing: bool = False,
    base: PathName | None = None,
    params_a: JsonSource | None = None,
    params_b: JsonSource | None = None,
    max_shard_size: int | str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    dry_run: bool = False,
    allow: Allow = None,
    threads: int | None = None,
    **options: Any,
) -> Result:
    """Write `op(a, b)` for each pair of tensors. Either side may be one tensor or a number.

    The further keywords describe the output, and are those of `qtool.quantize`.
    """
    with Run(threads, allow=allow) as run:
        paths = [side for side in (a, b) if isinstance(side, str | os.PathLike)]
        run.sources.use_base(base, *paths)
        op, settings = choice("OP", op, OPERATIONS), run.options.settings(options, OUTPUT_KEYS)
        numbers = [_as_number(side) for side in (a, b)]
        if None not in numbers:
            raise QtoolError("usage", "A and B are both numbers; at least one must be a source")
        left, right = _open(run, a, params_a, "--params-a"), _open(run, b, params_b, "--params-b")
        spread_a = numbers[0] is not None or (_spreads(left, right) and len(right.tensors) > 1)
        named, other = (right, left) if spread_a else (left, right)
        destination = parse_destination(dst, named.is_folder, max_shard_size)
        if destination.is_gguf:
            message = f"a .{destination.container} file is a whole model; write .safetensors first"
            raise QtoolError("unsupported", message, destination.label)
        output = prepare_output(run, named, destination)
        pairs = _pairs(named, other, allow_missing, include, exclude)
        builders = output.builders()
        for builder in builders:
            for tensor in builder.model.tensors.values():
                with blame(tensor.place):
                    if not (partner := pairs.get(builder.model.prefix + tensor.name)):
                        builder.add_unchanged(tensor)
                        continue
                    x, y = (tensor, partner) if named is left else (partner, tensor)
                    data, recipe = result_of(op, x, y, y if numbers[0] is not None else x, settings)
                    if recipe:
                        builder.add_encoded(replace(tensor, data=data), recipe, measure=False)
                    else:
                        builder.add_plain(tensor, data)
        warn_of_bare_codes(named.tensors.values(), run.notes)
        summary = write(run, output, builders, dry_run)
        _warn_of_nans(builders, run.notes)
        return run.result(summary | {"computed": len(pairs)}, rows_of(builders))


def _warn_of_nans(builders: list[PlanBuilder], notes: Notes) -> None:
    nans = {}
    for builder in builders:
        for name, tally in builder.plan.tallies.items():
            _, _, count = tally.totals()
            if count:
                nans[builder.model.prefix + name] = count
    if nans:
        notes.add("nan", "warning", f"{nan_warning(sum(nans.values()))}, in {listing(nans)}")


def nan_warning(count: int) -> str:
    return f"{counted(count, 'result')} came out as NaN, which is 0 in a type that has no NaN"


def result_of(
    op: str, a: Tensor, b: Tensor, model: Tensor, settings: Settings
) -> tuple[Array, Recipe | None]:
    """The lazy result: its real values and how to encode them, or the finished plain array.

    `model` gives the type and blocks that the settings do not.
    """
    computed = Elementwise(op, a.data, b.data)
    if op in COMPARISONS:
        if settings.type not in (None, "bool", "uint8"):
            raise QtoolError("usage", f"{op} gives bool or, with --type uint8, 255 and 0")
        _refuse_parameters(settings, f"the result of {op}")
        truth = Cast(computed, "bool")
        if settings.type == "uint8":
            return Mapped(partial(np.multiply, np.uint8(255)), "uint8", truth), None
        return truth, None
    type = settings.type or _default_type(model, settings)
    if type not in TYPES:
        if type == "bool":
            raise QtoolError("usage", f"{op} gives numbers; only comparisons give bool")
        _refuse_parameters(settings, f"a {type} result (name a quantized --type)")
        return Cast(computed, type, "error", "choose --type float32"), None
    blocks = model.block_shape if computed.shape == model.shape else one_block(computed.shape)
    rounding = model.rounding if type == model.type else None
    return computed, _recipe(computed.shape, settings, type, rounding, blocks)


@lru_cache(16)
def _recipe(
    shape: Shape, settings: Settings, type: str, rounding: Rounding | None, blocks: Shape | None
) -> Recipe:
    inherited = Settings(type=type, rounding=rounding)
    return replace(recipe_for(shape, settings.over(inherited), blocks), lenient=True)


def _default_type(model: Tensor, settings: Settings) -> str:
    if model.type in SCALED_TYPES or model.type in OUTPUT_FLOATS:
        return model.type
    if model.quantized:
        raise QtoolError("usage", f"qtool does not write {model.type}; choose a --type")
    return "float32"


def _refuse_parameters(settings: Settings, what: str) -> None:
    if said := [key for key in settings.said() if key not in ("type", "rounding")]:
        raise QtoolError("usage", f"{flag(said[0])} does not apply to {what}")


def _as_number(side: object) -> float | None:
    """The number that an operand is or spells, unless a file has that name."""
    if isinstance(side, Real):
        return float(side)
    try:
        return float(side) if isinstance(side, str) and not os.path.lexists(side) else None
    except ValueError:
        return None


def number_tensor(number: float) -> Tensor:
    with np.errstate(over="ignore", under="ignore"):
        value = np.array(number, np.float32)
    if np.isinf(value) and np.isfinite(number):
        raise QtoolError("usage", f"{number:g} is beyond the range of float32")
    return Tensor.plain("", InMemory(value))


def _open(run: Run, side: Any, params: JsonSource | None, option: str) -> Checkpoint:
    rules = run.options.params(params, option)
    if (number := _as_number(side)) is None:
        return run.open(side, rules)
    if rules.entries:
        raise QtoolError("usage", f"{option} describes a source, and {side} is a number")
    return Checkpoint("", {"": number_tensor(number)}, single=True)


def _spreads(side: Checkpoint, over: Checkpoint) -> bool:
    """Whether a side is one tensor, to be applied to every tensor of the other."""
    return len(side.tensors) == 1 and (side.single or side.tensors.keys().isdisjoint(over.tensors))


def _pairs(
    named: Checkpoint, other: Checkpoint, allow_missing: bool, include: Globs, exclude: Globs
) -> dict[str, Tensor]:
    """For each tensor of `named` that is computed, its partner."""
    spreads = _spreads(other, named)
    wanted = select(named.tensors if spreads else named.tensors | other.tensors, include, exclude)
    partners = dict.fromkeys(wanted, *other.tensors.values()) if spreads else other.tensors
    for side, lacks, has in ((other, partners, named), (named, named.tensors, other)):
        if not allow_missing and (missing := [name for name in wanted if name not in lacks]):
            raise QtoolError(
                "unpaired",
                f"it has no {listing(missing)}, as {has.label} has; --allow-missing copies A's "
                "unpaired tensors and ignores B's",
                side.label,
            )
    pairs = {name: partners[name] for name in wanted if name in partners and name in named.tensors}
    require_readable([*(named.tensors[name] for name in pairs), *pairs.values()])
    for name, partner in pairs.items():
        tensor = named.tensors[name]
        if tensor.real != partner.real and (tensor.real or not spreads):
            raise _plain_integers(partner if tensor.real else tensor)
    computed = {name: partner for name, partner in pairs.items() if named.tensors[name].real}
    if not computed:
        if pairs:
            raise _plain_integers(named.tensors[next(iter(pairs))])
        raise QtoolError("nothing_to_do", "no tensor of A has a partner in B", named.label)
    return computed


def _plain_integers(tensor: Tensor) -> QtoolError:
    return QtoolError(
        "missing_scale",
        f"it is {tensor.type} with no scale, so it has no real values to compute on; give its "
        "scale in --params-a or --params-b (1 for plain integers)",
        tensor.place,
    )
