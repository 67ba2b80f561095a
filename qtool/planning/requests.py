"""What the options of `quantize` ask for each tensor, and the plans that follow from that."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from qtool.errors import QtoolError, blame, listing, reason_of
from qtool.notes import Notes
from qtool.planning.bare_codes import is_bare, warn_of_bare_codes
from qtool.planning.builder import PlanBuilder
from qtool.planning.model import PreparedModel
from qtool.planning.output import Output
from qtool.schemes.selection import Globs
from qtool.schemes.settings import KEEP, NO_SETTINGS, Rules, Settings, whole_number
from qtool.schemes.tensor import Tensor

if TYPE_CHECKING:
    from qtool.schemes.fitting.encoding import Encoded
    from qtool.schemes.moments import Moments

#: The settings of each tensor that is to change, by its name with any pipeline's prefix.
Wanted = dict[str, Settings]


@dataclass(frozen=True, kw_only=True)
class QuantizeRequest:
    """The options that say which tensors get which types."""

    flags: Settings
    rules: Rules
    include: Globs
    exclude: Globs
    min_rank: int | None
    #: For a GGUF file: the name of a mix, and whether every matrix gets its main type.
    mix: str | None
    pure: bool
    #: Whether a budget will choose the types instead.
    has_budget: bool = False


def wanted_settings(
    output: Output, request: QuantizeRequest, notes: Notes, *, calibrated: bool
) -> Wanted:
    """Select the tensors. Each gets the settings of its rule, over the flags and any mix."""
    rules = request.rules
    rules.require_matches(output.names())
    _warn_of_shadowed_rules(output, rules, notes)
    output.select(request.include, request.exclude)
    min_rank = _least_rank(output, request.min_rank)
    wanted: Wanted = {}
    for model in output.models:
        _warn_of_too_few_axes(model, min_rank, request, notes)
        warn_of_bare_codes(model.selected, notes)
        mix = _mix_of(model, request, calibrated)
        for tensor in model.selected:
            if not tensor.real or len(tensor.shape) < min_rank:
                continue
            rule = rules.get(*model.names(tensor.name)) if rules.entries else NO_SETTINGS
            if rule is KEEP:
                continue
            settings = rule.over(request.flags)
            if (
                mix is not None
                and tensor.layout == "gguf"
                and tensor.quantized
                and rule.type == tensor.type
            ):
                continue  # encoding blocks again as the same type could only lose
            if mix is not None and not rule.type:
                if tensor.name not in mix:
                    continue
                settings = replace(settings, type=mix[tensor.name])
            if settings.shape:
                _warn_if_reordered(tensor, settings.shape, notes)
            wanted[model.prefix + tensor.name] = settings
    if output.destination.is_gguf and not calibrated:
        from qtool.planning.mixing import refuse_uncalibrated

        refuse_uncalibrated({name: settings.type for name, settings in wanted.items()})
    return wanted


def encoded(
    output: Output,
    wanted: Wanted,
    moments: Mapping[str, "Moments"] | None = None,
    tuned: Mapping[str, "Encoded"] | None = None,
) -> list[PlanBuilder]:
    """Each model's plan, with the wanted tensors encoded and the others as they are."""
    builders = output.builders(moments)
    for builder in builders:
        prefix, builder.tuned = builder.model.prefix, tuned or {}
        for tensor in builder.model.tensors.values():
            with blame(tensor.place):
                settings = wanted.get(prefix + tensor.name)
                if settings is None:
                    _add_unselected(builder, tensor)
                else:
                    builder.add_as_asked(tensor, settings)
    return builders


def _add_unselected(builder: PlanBuilder, tensor: Tensor) -> None:
    try:
        builder.add_unchanged(tensor)
    except QtoolError as error:
        if error.code != "inexact":
            raise
        message = f"it is not selected, so it would be copied, but {reason_of(error)}"
        advice = "--min-rank 0, with no --include or --exclude, selects every tensor"
        raise QtoolError(error.code, f"{message} ({advice})") from None


def _mix_of(
    model: PreparedModel, request: QuantizeRequest, calibrated: bool
) -> dict[str, str] | None:
    """For a GGUF file, the type of each tensor that its mix changes."""
    if not model.destination.is_gguf:
        return None
    from qtool.layouts.producers.gguf.diffusion import DiffusionWriter
    from qtool.planning.diffusion_mixing import diffusion_types
    from qtool.planning.mixing import mixed_types

    mix, pure = request.mix, request.pure
    if isinstance(model.writer, DiffusionWriter):
        types, findings = diffusion_types(model.writer, mix, pure=pure)
    else:
        types, findings = mixed_types(
            model, mix, pure=pure, calibrated=calibrated, for_budget=request.has_budget
        )
    model.findings += findings
    return types


def _least_rank(output: Output, min_rank: int | None) -> int:
    selected = [tensor for model in output.models for tensor in model.selected]
    highest = max((len(tensor.shape) for tensor in selected if tensor.real), default=-1)
    if min_rank is None:
        min_rank = 2 if highest >= 2 else 0
    if (min_rank := whole_number("--min-rank", min_rank, 0)) <= highest:
        return min_rank
    why = f"has rank {min_rank} or more" if highest >= 0 else "is selected"
    if bare := [tensor.name for tensor in selected if is_bare(tensor)]:
        why += f"; if {listing(bare)} holds codes, give their scale in --params"
    message = f"there is nothing to quantize: no float tensor {why}"
    raise QtoolError("nothing_to_do", message, output.source.label)


def _warn_of_shadowed_rules(output: Output, rules: Rules, notes: Notes) -> None:
    """A tool that sorts JSON's keys puts "*" first, where it hides every other rule."""
    if len(rules.entries) < 2:
        return
    used = {rules.glob_for(*model.names(name)) for model in output.models for name in model.tensors}
    if unused := [glob for glob in rules.entries if glob not in used and glob != "*"]:
        message = f"--rules {listing(unused)} never applies: an earlier glob matches first"
        notes.add("unused_rules", "warning", message)


def _warn_of_too_few_axes(
    model: PreparedModel, min_rank: int, request: QuantizeRequest, notes: Notes
) -> None:
    """A tensor that was asked for by its very name is expected to change."""
    include = [request.include] if isinstance(request.include, str) else request.include or ()
    if not (named := {*request.rules.entries, *include}):
        return
    flat = [tensor for tensor in model.selected if tensor.real and len(tensor.shape) < min_rank]
    if flat := [tensor for tensor in flat if not named.isdisjoint(model.names(tensor.name))]:
        rank = min(len(tensor.shape) for tensor in flat)
        message = f"{listing(t.name for t in flat)} has too few axes to be selected, so is copied"
        notes.add("left_float", "warning", f"{message}; add --min-rank {rank}")


def _warn_if_reordered(tensor: Tensor, like: tuple[int, ...], notes: Notes) -> None:
    """As NCHW is against NHWC. A raw file would not show the mistake."""
    ours, theirs = ([n for n in lengths if n != 1] for lengths in (tensor.shape, like))
    if ours != theirs and sorted(ours) == sorted(theirs):
        message = (
            f"'{tensor.name}' has shape {list(tensor.shape)}, but --like names an activation of "
            f"{list(like)}; to reorder the axes, give `permute` in --params"
        )
        notes.add("shape", "warning", message)
