"""`quantize`: floats, or any quantized tensors, as the type asked for."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.pipelines import models_of
from qtool.checkpoints.reading.source import PathName
from qtool.checkpoints.writing.destination import Destination, parse_destination
from qtool.commands.run import Run
from qtool.errors import QtoolError, blame, counted, listing, reason_of
from qtool.kernels.dtypes import OUTPUT_FLOATS
from qtool.layouts import WRITERS
from qtool.notes import Allow
from qtool.planning.budget.limit import Limit
from qtool.planning.entry import Facts
from qtool.planning.model_output import Output, is_bare
from qtool.planning.outputs import Assignments, Outputs
from qtool.planning.tuning import Tuning
from qtool.results.records import SQNR_LIMIT, Record, Result, bits_per_value, sqnr_db
from qtool.scheduler import Cluster
from qtool.schemes.selection import Globs
from qtool.schemes.settings import (
    NO_SETTINGS,
    OUTPUT_KEYS,
    JsonSource,
    Rules,
    Settings,
    whole_number,
)
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import TYPES

_ADVICE = "choose a wider type for it"


def quantize(
    src: PathName,
    dst: PathName,
    *,
    rules: JsonSource | None = None,
    calibration: PathName | None = None,
    max_size: int | str | None = None,
    max_bits: float | None = None,
    choose_from: str | Iterable[str] | None = None,
    min_rank: int | None = None,
    layout: str | None = None,
    activations: str | None = None,
    pure: bool = False,
    set: Assignments = (),
    unset: str | Iterable[str] = (),
    params: JsonSource | None = None,
    max_shard_size: int | str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    dry_run: bool = False,
    allow: Allow = None,
    threads: int | None = None,
    cluster: Cluster = None,
    **options: Any,
) -> Result:
    """Quantize the float and quantized tensors of `src`, and copy the others.

    The further keywords are those of `qtool.quantize`, such as `type` and `group_size`.
    """
    with Run(threads, cluster, allow=allow) as run:
        said = [key for key, value in options.items() if value is not None] + ["pure"] * bool(pure)
        limit = Limit.parse(max_size, max_bits, choose_from, said)
        # Fail before a pipe is drained. For a whole model, `type` may name a mix of types.
        takes_mix = parse_destination(dst, source_is_folder=True).format.holds == "model"
        mix_name = options.pop("type", None) if takes_mix else None
        flags = run.options.settings(options, OUTPUT_KEYS)
        per_tensor = run.options.rules(rules, "--rules", OUTPUT_KEYS)
        source = run.open(src, params)
        destination = parse_destination(dst, source.is_folder, max_shard_size)
        _require_layout(source, destination, layout)
        given = {"activations": activations, "pure": pure, "set": set, "unset": unset}
        outputs = Outputs(run, source, destination, layout, **given)
        per_tensor.require_matches(outputs.names())
        _note_shadowed(outputs, per_tensor)
        outputs.select(include, exclude)
        min_rank = _least_rank(outputs, min_rank)
        run.sources.remember(outputs.each[0].writer.name, mix_name)
        tuning, wanted = Tuning(outputs, calibration), []
        for output in outputs:
            _note_too_flat(output, min_rank, per_tensor, include)
            output.warn_of_bare_codes(output.selected)
            mix = output.writer.mix(mix_name, calibrated=calibration is not None)
            wanted.append(_wanted(output, min_rank, flags, per_tensor, mix))
        if limit:
            rehearse = partial(_rehearse, outputs, layout, given)
            wanted = tuning.fit(limit, wanted, per_tensor, rehearse)
        declined: dict[str, list[str]] = defaultdict(list)
        for output, own in zip(outputs, wanted, strict=True):
            _add_all(output, own, declined)
        _note_declined(outputs, declined)
        summary = outputs.write(dry_run)
        entries = outputs.entries(partial(_loss, dry_run))
        return tuning.result(run, summary | _measured(outputs, entries, dry_run), entries)


def _rehearse(
    real: Outputs, layout: str | None, given: dict[str, Any], wanted: list[dict[str, Settings]]
) -> Outputs:
    """Outputs that are never written, and whose notes nobody reads, for a budget to measure."""
    outputs = Outputs(
        Run(real.run.scheduler.threads), real.source, real.destination, layout, **given
    )
    for output, own in zip(outputs, wanted, strict=False):
        output.writer.mix(None, calibrated=False)
        _add_all(output, own, defaultdict(list))
    return outputs


def _wanted(
    output: Output, min_rank: int, flags: Settings, rules: Rules, mix: Mapping[str, str] | None
) -> dict[str, Settings]:
    """What is asked for each tensor that is to change: by a rule, else by the flags and the mix."""
    wanted = {}
    for tensor in output.selected:
        if tensor.real and len(tensor.shape) >= min_rank:
            rule = rules.get(*output.names(tensor.name)) if rules.entries else NO_SETTINGS
            if mix is None or rule.type:
                wanted[tensor.name] = rule.over(flags)
            elif tensor.name in mix:
                wanted[tensor.name] = replace(rule.over(flags), type=mix[tensor.name])
    return wanted


def _add_all(output: Output, wanted: dict[str, Settings], declined: dict[str, list[str]]) -> None:
    output.run.sources.remember(sorted(wanted))
    for tensor in output.tensors.values():
        with blame(tensor.place):
            if tensor.name in wanted:
                _add(output, tensor, wanted[tensor.name], declined)
            else:
                _add_unchosen(output, tensor)


def _note_shadowed(outputs: Outputs, rules: Rules) -> None:
    """A tool that sorts JSON's keys puts "*" first, where it hides every other rule."""
    if len(rules.entries) > 1:
        used = {rules.glob_for(*o.names(name)) for o in outputs for name in o.tensors}
        if unused := [glob for glob in rules.entries if glob not in used and glob != "*"]:
            message = f"--rules {listing(unused)} never applies: an earlier glob matches first"
            outputs.run.notes.add("unused_rules", "warning", message)


def _note_too_flat(output: Output, min_rank: int, rules: Rules, include: Globs) -> None:
    """A tensor that was asked for by its very name is expected to change."""
    named = {*rules.entries, *([include] if isinstance(include, str) else include or ())}
    flat = [t for t in output.selected if named and t.real and len(t.shape) < min_rank]
    if flat := [tensor for tensor in flat if not named.isdisjoint(output.names(tensor.name))]:
        rank = min(len(tensor.shape) for tensor in flat)
        message = f"{listing(t.name for t in flat)} has too few axes to be selected, so is copied"
        output.run.notes.add("left_float", "warning", f"{message}; add --min-rank {rank}")


def _add_unchosen(output: Output, tensor: Tensor) -> Facts:
    try:
        return output.add_unchanged(tensor)
    except QtoolError as error:
        if error.code != "inexact":
            raise
        message = f"it is not selected, so it would be copied, but {reason_of(error)}"
        advice = "--min-rank 0, with no --include or --exclude, selects every tensor"
        raise QtoolError(error.code, f"{message} ({advice})") from None


def _require_layout(source: Checkpoint, destination: Destination, layout: str | None) -> None:
    has_config = any(model.has_config for model in models_of(source).values())
    if has_config and destination.kind == "folder" and not layout:
        raise QtoolError(
            "usage",
            "a model folder with a config.json needs --layout, because a loader would take codes "
            f"that it does not know for weights; choose from {', '.join(WRITERS)}",
            source.label,
        )


def _least_rank(outputs: Outputs, min_rank: int | None) -> int:
    selected = [tensor for output in outputs for tensor in output.selected]
    highest = max((len(tensor.shape) for tensor in selected if tensor.real), default=-1)
    if min_rank is None:
        min_rank = 2 if highest >= 2 else 0
    if (min_rank := whole_number("--min-rank", min_rank, 0)) <= highest:
        return min_rank
    why = f"has rank {min_rank} or more" if highest >= 0 else "is selected"
    if bare := [tensor.name for tensor in selected if is_bare(tensor)]:
        why += f"; if {listing(bare)} holds codes, give their scale in --params"
    message = f"there is nothing to quantize: no float tensor {why}"
    raise QtoolError("nothing_to_do", message, outputs.source.label)


def _add(output: Output, tensor: Tensor, given: Settings, declined: dict[str, list[str]]) -> Facts:
    if given.type == "bool":
        raise QtoolError("usage", "quantize does not make booleans; see `qtool elementwise`")
    if given.type in OUTPUT_FLOATS:
        return output.add_cast(tensor, given.type, "error", _ADVICE)
    if given.shape and _is_reordered(tensor.shape, given.shape):
        message = (
            f"'{tensor.name}' has shape {list(tensor.shape)}, but --like names an activation of "
            f"{list(given.shape)}; to reorder the axes, give `permute` in --params"
        )
        output.run.notes.add("shape", "warning", message)
    writer = output.writer
    recipe = output.recipe_for(tensor.shape, writer.settings(given))
    if reason := writer.declines(tensor, recipe):
        declined[reason].append(output.prefix + tensor.name)
        plain = not tensor.quantized and tensor.type in OUTPUT_FLOATS
        return output.add_cast(
            tensor, tensor.type if plain else output.float_dtype, "error", _ADVICE
        )
    return output.add_encoded(tensor, writer.recipe(recipe))


def _is_reordered(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """As NCHW is against NHWC. A raw file would not show the mistake."""
    ours, theirs = ([n for n in lengths if n != 1] for lengths in (shape, wanted))
    return ours != theirs and sorted(ours) == sorted(theirs)


def _note_declined(outputs: Outputs, declined: dict[str, list[str]]) -> None:
    for reason, names in sorted(declined.items(), key=lambda item: -len(item[1])):
        message = f"{counted(len(names), 'tensor')} left float, as {reason}: {listing(names)}"
        if not any(output.plan.tallies for output in outputs):
            message = f"layout {outputs.each[0].writer.name} can quantize nothing here; {message}"
            message += "; layout qtool takes any tensor"
            raise QtoolError("nothing_to_do", message, outputs.source.label)
        outputs.run.notes.add("left_float", "note", message)


def _loss(dry_run: bool, output: Output, name: str) -> dict[str, Any]:
    source_type, tally = output.tensors[name].type, output.plan.tallies.get(name)
    if tally:
        sqnr = None if dry_run else sqnr_db(*tally.totals()[:2])
    else:  # a cast's rounding is not measured
        facts = output.written[name]
        sqnr = None if facts.block_shape is None and facts.type != source_type else SQNR_LIMIT
    return {"source_type": source_type, "sqnr_db": sqnr}


def _measured(outputs: Outputs, entries: list[Record], dry_run: bool) -> dict[str, Any]:
    """Warn of the quantized tensors that are poor, and total them all."""
    is_encoded = (name in output.plan.tallies for output in outputs for name in output.written)
    entries = list(compress(entries, is_encoded))
    tallies = [tally for output in outputs for tally in output.plan.tallies.values()]
    floors = {type: _poor_below(TYPES[type].bits) for type in {e["type"] for e in entries}}
    poor = [e for e in entries if not dry_run and e["sqnr_db"] < floors[e["type"]]]
    if poor:
        poor.sort(key=lambda entry: entry.sqnr_db)
        outputs.run.notes.add(
            "low_sqnr",
            "warning",
            f"poor SQNR, down to {poor[0].sqnr_db:.1f} dB, for {listing(e.name for e in poor)}; "
            "outliers or an unsuitable --scale do this: try a smaller --group-size, or more bits",
        )
    signal, noise = (math.fsum(tally.totals()[part] for tally in tallies) for part in (0, 1))
    values = sum(math.prod(entry["shape"]) for entry in entries)
    return {
        "quantized": len(entries),
        "sqnr_db": None if dry_run or not entries else sqnr_db(signal, noise),
        "bits_per_value": bits_per_value(sum(entry["bytes"] for entry in entries), values),
    }


def _poor_below(bits: int) -> float:
    """Decibels well under what the width gives on ordinary weights, even as a small float."""
    return min(20.0, 5.0 * bits - 7)
