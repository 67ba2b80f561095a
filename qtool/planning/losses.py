"""What quantizing has lost, and what it has left alone, as the result tells it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

from qtool.errors import QtoolError, counted, listing
from qtool.notes import Notes
from qtool.planning.builder import PlanBuilder
from qtool.planning.requests import Wanted
from qtool.results.records import SQNR_LIMIT, bits_per_value, sqnr_db
from qtool.schemes.types import TYPES


def note_declined(builders: Sequence[PlanBuilder], label: str, notes: Notes) -> None:
    """Say which tensors the layout leaves float. If that is all of them, refuse."""
    declined: dict[str, list[str]] = defaultdict(list)
    for builder in builders:
        for reason, names in builder.declined.items():
            declined[reason] += names
    for reason, names in sorted(declined.items(), key=lambda item: -len(item[1])):
        message = f"{counted(len(names), 'tensor')} left float, as {reason}: {listing(names)}"
        if not any(builder.plan.tallies for builder in builders):
            layout = builders[0].model.writer.name
            message = f"layout {layout} can quantize nothing here; {message}"
            advice = "layout qtool takes any tensor, but only qtool reads it"
            raise QtoolError("nothing_to_do", f"{message}; {advice}", label)
        notes.add("left_float", "note", message)


def loss_of(builder: PlanBuilder, name: str, *, dry_run: bool) -> dict[str, Any]:
    """What a tensor's row in the result has beside its size and type."""
    source_type, tally = builder.model.tensors[name].type, builder.plan.tallies.get(name)
    if tally:
        sqnr = None if dry_run else sqnr_db(*tally.totals()[:2])
    else:
        written = builder.written[name]
        is_cast = written.block_shape is None and written.type != source_type
        sqnr = None if is_cast else SQNR_LIMIT  # a cast's rounding is not measured
    return {"source_type": source_type, "sqnr_db": sqnr}


def total_loss(builders: Sequence[PlanBuilder], *, dry_run: bool) -> dict[str, Any]:
    """What the summary says of all the tensors that were encoded."""
    written = [builder.written[name] for builder in builders for name in builder.plan.tallies]
    totals = [tally.totals() for builder in builders for tally in builder.plan.tallies.values()]
    signal = math.fsum(signal for signal, _, _ in totals)
    noise = math.fsum(noise for _, noise, _ in totals)
    values = sum(math.prod(facts.shape) for facts in written)
    return {
        "quantized": len(written),
        "sqnr_db": None if dry_run or not written else sqnr_db(signal, noise),
        "bits_per_value": bits_per_value(sum(facts.bytes for facts in written), values),
    }


def warn_of_poor_sqnr(builders: Sequence[PlanBuilder], wanted: Wanted, notes: Notes) -> None:
    """Scales that were fitted to statistics are not judged so. They give up SQNR on purpose, in
    the columns that the model hardly uses.
    """
    poor = {}
    for builder in builders:
        for name, tally in builder.plan.tallies.items():
            if name in builder.moments and wanted[builder.model.prefix + name].scale is None:
                continue
            signal, noise, _ = tally.totals()
            if not signal >= noise * _poor_below(builder.written[name].type):
                poor[builder.model.prefix + name] = sqnr_db(signal, noise)
    if poor:
        worst_first = sorted(poor, key=poor.__getitem__)
        notes.add(
            "low_sqnr",
            "warning",
            f"poor SQNR, down to {min(poor.values()):.1f} dB, for {listing(worst_first)}; "
            "outliers or an unsuitable --scale do this: try a smaller --group-size, or more bits",
        )


@cache
def _poor_below(type: str) -> float:
    """A ratio of signal to noise well under what the width gives, even as a small float."""
    decibels = min(20.0, 5.0 * TYPES[type].bits - 7)
    return math.pow(10, decibels / 10)
