"""`quantize`: floats, or any quantized tensors, as the type asked for."""

import re
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from qtool.checkpoints.reading.source import PathName
from qtool.checkpoints.writing.destination import parse_destination
from qtool.commands.run import Run
from qtool.errors import QtoolError
from qtool.layouts import WRITERS
from qtool.notes import Allow
from qtool.planning import losses
from qtool.planning.budget.limit import Limit
from qtool.planning.budget.rules import as_rules
from qtool.planning.options import Assignments, KeyNames, LayoutFlags, OutputOptions
from qtool.planning.output import Output, prepare_output, rows_of, write
from qtool.planning.requests import QuantizeRequest, Wanted, encoded, wanted_settings
from qtool.results.records import Result, finite
from qtool.scheduler import Cluster
from qtool.schemes.selection import Globs
from qtool.schemes.settings import OUTPUT_KEYS, JsonSource, Rules

if TYPE_CHECKING:
    from qtool.calibration.loading import Calibration
    from qtool.planning.tuning import TuneOptions

#: The names of GGML's types, and of llama-quantize's mixes.
_GGUF_TYPE = re.compile(r"[IT]?Q\d_\w+|MXFP4_MOE")


def quantize(
    src: PathName,
    dst: PathName,
    *,
    rules: JsonSource | None = None,
    calibration: PathName | None = None,
    tune: bool = False,
    text: PathName | None = None,
    tokens: int | None = None,
    device: str | None = None,
    max_size: int | str | None = None,
    max_bits: float | None = None,
    max_kl: float | None = None,
    choose_from: str | Iterable[str] | None = None,
    min_rank: int | None = None,
    layout: str | None = None,
    activations: str | None = None,
    pure: bool = False,
    set: Assignments = (),
    unset: KeyNames = (),
    no_vision: bool = False,
    base: PathName | None = None,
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
    with Run(threads, cluster, allow=allow) as run, ExitStack() as stack:
        run.sources.use_base(base, src)
        # The options come first, so that a slip is found before a pipe is drained.
        others = options | {"pure": pure or None}
        limit = Limit.parse(max_size, max_bits, max_kl, choose_from, others)
        named = parse_destination(dst, source_is_folder=True)
        if not named.is_gguf:
            _refuse_gguf_types([options.get("type"), *(limit.types if limit else ())], named.label)
        mix = options.pop("type", None) if named.is_gguf else None
        request = QuantizeRequest(
            flags=run.options.settings(options, OUTPUT_KEYS),
            rules=run.options.rules(rules, "--rules", OUTPUT_KEYS),
            include=include,
            exclude=exclude,
            min_rank=min_rank,
            mix=mix,
            pure=pure,
            has_budget=limit is not None,
        )
        flags = LayoutFlags(
            activations=activations, pure=pure, set=set, unset=unset, no_vision=no_vision
        )
        tune_options = _tune_options(run, tune, text=text, tokens=tokens, device=device)

        # Open and convert.
        source = run.open(src, params)
        destination = parse_destination(dst, source.is_folder, max_shard_size)
        how = OutputOptions(layout=layout, flags=flags, mix=mix)
        output = prepare_output(run, source, destination, how)
        _require_layout(output, layout)

        # Match statistics, and choose types.
        statistics = None if calibration is None else _matched(run, output, calibration)
        wanted = wanted_settings(output, request, run.notes, calibrated=bool(statistics or tune))
        tuning = tune_options and stack.enter_context(tune_options.opened(run, output.models[0]))
        if tuning and not statistics and (limit or not dry_run):
            _rehearse(run, output, wanted, limit, request.rules)
            statistics = tuning.calibrated()
        moments = statistics.moments if statistics else {}
        if limit:
            from qtool.planning.budget.planner import choose  # which few runs need

            wanted, predicted = choose(run, output, limit, wanted, request.rules, moments)

        # Encode and commit.
        builders = encoded(output, wanted, moments)
        losses.note_declined(builders, source.label, run.notes)
        tuned = None
        if tuning and not dry_run:
            write(run, output, builders, dry_run=True)  # so that any refusal comes first
            tuned = tuning.tuned(builders[0].recipes)
            builders = encoded(output, wanted, moments, tuned.encoded)
        summary = write(run, output, builders, dry_run)

        # Report.
        summary |= losses.total_loss(builders, dry_run=dry_run)
        summary |= {"tuned": tuned.matrices} if tuned else {}
        rows = rows_of(builders, partial(losses.loss_of, dry_run=dry_run))
        if not dry_run:
            losses.warn_of_poor_sqnr(builders, wanted, run.notes)
        if statistics:
            statistics.warn_of_missing(builders[0].plan.tallies)
        if not limit:
            return run.result(summary, rows)
        for row in rows:
            row["predicted_kl"] = finite(predicted.get(row.name))
        kl = summary["predicted_kl"] = finite(sum(predicted.values())) if predicted else None
        return run.result(summary, rows, predicted_kl=kl, rules=as_rules(output, wanted))


def _refuse_gguf_types(types: list[object], label: str) -> None:
    for name in (str(type).strip().upper() for type in types):
        if _GGUF_TYPE.fullmatch(name):
            message = f"{name} is a type of GGUF files alone; name a DST that ends in .gguf"
            raise QtoolError("usage", message, label)


def _require_layout(output: Output, layout: str | None) -> None:
    has_config = any(model.source.has_config for model in output.models)
    if has_config and output.destination.kind == "folder" and not layout:
        raise QtoolError(
            "usage",
            "a model folder with a config.json needs --layout, because a loader would take codes "
            f"that it does not know for weights; choose from {', '.join(WRITERS)}",
            output.source.label,
        )


def _tune_options(run: Run, tune: bool, **given: Any) -> "TuneOptions | None":
    if tune:
        from qtool.planning.tuning import TuneOptions  # which few runs need

        return TuneOptions.parse(run, **given)
    if idle := [f"--{name}" for name, value in given.items() if value is not None]:
        raise QtoolError("usage", f"{idle[0]} is for --tune, which runs the model; add that")
    return None


def _rehearse(run: Run, output: Output, wanted: Wanted, limit: Limit | None, pins: Rules) -> None:
    """Refuse a bad destination or bad settings now, and not after minutes of calibrating."""
    from qtool.planning.budget.planner import smallest_choice
    from qtool.planning.statistics import set_input_peaks

    model = output.models[0]
    set_input_peaks(model, dict.fromkeys(model.tensors, 1.0))  # until calibrating measures them
    trial = smallest_choice(output, limit, wanted, pins) if limit else wanted
    write(run, output, encoded(output, trial), dry_run=True)


def _matched(run: Run, output: Output, path: PathName) -> "Calibration":
    """The statistics of `--calibration`, under the names that the tensors have in the output."""
    from qtool.planning.statistics import matched  # which few runs need

    model = output.models[0]
    if model.prefix:
        message = "--calibration is for one language model, and this is a pipeline"
        raise QtoolError("usage", message, output.source.label)
    return matched(run, model, path)
