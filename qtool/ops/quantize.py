"""`quantize`: floats, or any quantized tensors, as the type asked for."""

import math
from collections import defaultdict
from typing import Any

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.source import PathName
from qtool.checkpoints.writing.destination import Destination, parse_destination
from qtool.errors import QtoolError, blame, counted, listing, reason_of
from qtool.kernels.dtypes import OUTPUT_FLOATS
from qtool.layouts import WRITERS
from qtool.ops.output import Output, is_bare
from qtool.ops.result import SQNR_LIMIT, Record, Result, bits_per_value, sqnr_db
from qtool.ops.run import Globs, Run, require_readable, select
from qtool.schemes.settings import OUTPUT_KEYS, JsonSource, Rules, Settings, whole_number
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import TYPES

_ADVICE = "choose a wider type for it"


def quantize(
    src: PathName,
    dst: PathName,
    *,
    rules: JsonSource | None = None,
    min_rank: int | None = None,
    layout: str | None = None,
    params: JsonSource | None = None,
    max_shard_size: int | str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    dry_run: bool = False,
    threads: int | None = None,
    **options: Any,
) -> Result:
    """Quantize the float and quantized tensors of `src`, and copy the others.

    The further keywords are those of `qtool.quantize`, such as `type` and `group_size`.
    """
    with Run(threads) as run:
        flags = run.settings(options, OUTPUT_KEYS)
        per_tensor = run.rules(rules, "--rules", OUTPUT_KEYS)
        parse_destination(dst, source_is_folder=True)  # fail before a pipe is drained
        source = run.open(src, params)
        per_tensor.require_matches(source.tensors)
        _note_shadowed(run, per_tensor, source)
        destination = parse_destination(dst, source.is_folder, max_shard_size)
        output = Output(run, source, destination, layout or _default_layout(source, destination))
        selected = [source.tensors[name] for name in select(source.tensors, include, exclude)]
        require_readable(selected)
        chosen = _of_rank(source, selected, min_rank)
        _note_too_flat(run, selected, chosen, per_tensor, include)
        run.remember(output.writer.name, sorted(chosen))
        output.warn_of_bare_codes(selected)
        declined: dict[str, list[str]] = defaultdict(list)
        for tensor in source.tensors.values():
            with blame(tensor.place):
                if tensor.name in chosen:
                    entry = _add(output, tensor, per_tensor.get(tensor.name).over(flags), declined)
                else:
                    entry = _add_unchosen(output, tensor)
            entry["source_type"] = tensor.type
            entry.setdefault("sqnr_db", SQNR_LIMIT)
        _note_declined(output, declined)
        summary = output.write(dry_run)
        return run.result(summary | _measured(output, dry_run), output.entries)


def _note_shadowed(run: Run, rules: Rules, source: Checkpoint) -> None:
    """A tool that sorts JSON's keys puts "*" first, where it hides every other rule."""
    used = set(map(rules.glob_for, source.tensors)) if len(rules.entries) > 1 else rules.entries
    if unused := [glob for glob in rules.entries if glob not in used and glob != "*"]:
        message = f"--rules {listing(unused)} never applies: an earlier glob matches first"
        run.note("unused_rules", "warning", message)


def _note_too_flat(
    run: Run, selected: list[Tensor], chosen: set[str], rules: Rules, include: Globs
) -> None:
    """A tensor that was asked for by its very name is expected to change."""
    named = {*rules.entries, *([include] if isinstance(include, str) else include or ())}
    if flat := [t for t in selected if t.real and t.name in named and t.name not in chosen]:
        rank = min(len(tensor.shape) for tensor in flat)
        message = f"{listing(t.name for t in flat)} has too few axes to be selected, so is copied"
        run.note("left_float", "warning", f"{message}; add --min-rank {rank}")


def _add_unchosen(output: Output, tensor: Tensor) -> Record:
    try:
        return output.add_unchanged(tensor)
    except QtoolError as error:
        if error.code != "inexact":
            raise
        message = f"it is not selected, so it would be copied, but {reason_of(error)}"
        advice = "--min-rank 0, with no --include or --exclude, selects every tensor"
        raise QtoolError(error.code, f"{message} ({advice})") from None


def _default_layout(source: Checkpoint, destination: Destination) -> str:
    if source.has_config and destination.kind == "folder":
        raise QtoolError(
            "usage",
            "a model folder with a config.json needs --layout, because a loader would take codes "
            f"that it does not know for weights; choose from {', '.join(WRITERS)}",
            source.label,
        )
    return destination.format.layout


def _of_rank(source: Checkpoint, selected: list[Tensor], min_rank: int | None) -> set[str]:
    real = [tensor for tensor in selected if tensor.real]
    if min_rank is None:
        min_rank = 2 if any(len(tensor.shape) >= 2 for tensor in real) else 0
    min_rank = whole_number("--min-rank", min_rank, 0)
    if chosen := {tensor.name for tensor in real if len(tensor.shape) >= min_rank}:
        return chosen
    why = f"no float tensor has rank {min_rank} or more" if real else "no float tensor is selected"
    if bare := [tensor.name for tensor in selected if is_bare(tensor)]:
        why += f"; if {listing(bare)} holds codes, give their scale in --params"
    raise QtoolError("nothing_to_do", f"there is nothing to quantize: {why}", source.label)


def _add(output: Output, tensor: Tensor, given: Settings, declined: dict[str, list[str]]) -> Record:
    if given.type == "bool":
        raise QtoolError("usage", "quantize does not make booleans; see `qtool elementwise`")
    if given.type in OUTPUT_FLOATS:
        return _add_float(output, tensor, given.type)
    if given.shape and _is_reordered(tensor.shape, given.shape):
        message = (
            f"'{tensor.name}' has shape {list(tensor.shape)}, but --like names an activation of "
            f"{list(given.shape)}; to reorder the axes, give `permute` in --params"
        )
        output.run.note("shape", "warning", message)
    writer = output.writer
    recipe = output.recipe_for(tensor.shape, writer.settings(given))
    if reason := writer.declines(tensor, recipe):
        declined[reason].append(tensor.name)
        plain = not tensor.quantized and tensor.type in OUTPUT_FLOATS
        return _add_float(output, tensor, tensor.type if plain else output.float_dtype)
    return output.add_encoded(tensor, writer.recipe(recipe))


def _is_reordered(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """As NCHW is against NHWC. A raw file would not show the mistake."""
    ours, theirs = ([n for n in lengths if n != 1] for lengths in (shape, wanted))
    return ours != theirs and sorted(ours) == sorted(theirs)


def _add_float(output: Output, tensor: Tensor, dtype: str) -> Record:
    entry = output.add_cast(tensor, dtype, "error", _ADVICE)
    if tensor.type != dtype:
        entry["sqnr_db"] = None  # a cast's rounding is not measured
    return entry


def _note_declined(output: Output, declined: dict[str, list[str]]) -> None:
    for reason, names in sorted(declined.items(), key=lambda item: -len(item[1])):
        message = f"{counted(len(names), 'tensor')} left float, as {reason}: {listing(names)}"
        if not output.plan.tallies:
            message = f"layout {output.writer.name} can quantize nothing here; {message}"
            message += "; layout qtool takes any tensor"
            raise QtoolError("nothing_to_do", message, output.source.label)
        output.run.note("left_float", "note", message)


def _measured(output: Output, dry_run: bool) -> dict[str, Any]:
    """Fill in each quantized tensor's SQNR, warn of the poor ones, and total them all."""
    tallies = output.plan.tallies
    entries = [entry for entry in output.entries if entry.name in tallies]
    totals = [tallies[entry.name].totals() for entry in entries]
    for entry, (signal, noise, _) in zip(entries, totals, strict=True):
        entry["sqnr_db"] = None if dry_run else sqnr_db(signal, noise)
    poor = [e for e in entries if not dry_run and e.sqnr_db < _poor_below(TYPES[e.type].bits)]
    if poor:
        poor.sort(key=lambda entry: entry.sqnr_db)
        output.run.note(
            "low_sqnr",
            "warning",
            f"poor SQNR, down to {poor[0].sqnr_db:.1f} dB, for {listing(e.name for e in poor)}; "
            "outliers or an unsuitable --scale do this: try a smaller --group-size, or more bits",
        )
    signal, noise = (math.fsum(total[part] for total in totals) for part in (0, 1))
    values = sum(math.prod(entry.shape) for entry in entries)
    return {
        "quantized": len(entries),
        "sqnr_db": None if dry_run or not entries else sqnr_db(signal, noise),
        "bits_per_value": bits_per_value(sum(entry.bytes for entry in entries), values),
    }


def _poor_below(bits: int) -> float:
    """Decibels well under what the width gives on ordinary weights, even as a small float."""
    return min(20.0, 5.0 * bits - 7)
