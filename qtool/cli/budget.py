"""The options and the report that calibration and budgets add to `qtool quantize`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from qtool.cli import common, words, writing
from qtool.cli.output import Column, Printer, Styled

if TYPE_CHECKING:
    from qtool.results.records import Record, Result

options = common.together(
    click.option(
        "--calibration", metavar="FILE", help="Statistics from `qtool calibrate`, or an imatrix."
    ),
    click.option("--max-size", metavar="SIZE", help="Choose the best types that fit, as in 4GB."),
    click.option("--max-bits", metavar="B", type=float, help="The same, in bits per value."),
    click.option(
        "--max-kl", metavar="NATS", type=float, help="The smallest file with this predicted KL."
    ),
    click.option("--choose-from", metavar="A,B,C", help="The types that a budget may choose."),
)

_KL = Column("predicted KL", right=True)


def table(result: "Result", out: Printer) -> None:
    """Each tensor's type, unless a terminal would rather show only the totals for each type."""
    if result.summary.dry_run or not out.is_terminal:
        writing.list_tensors(result, out, {_KL: _kl})
    if not out.is_terminal:
        return
    types: dict[str, list[Record]] = defaultdict(list)
    for entry in sorted(result.tensors, key=lambda entry: entry.bits_per_value or 0):
        types[entry.type].append(entry)
    out.line("" if result.summary.dry_run else Styled("By type (a pipe gets each tensor):", "dim"))
    out.table(
        [Column("type"), Column("tensors", right=True), Column("size", right=True), _KL],
        (
            [type, f"{len(own):,}", words.size(sum(entry.bytes for entry in own)), _kl(own)]
            for type, own in types.items()
        ),
    )


def _kl(entries: Sequence["Record"]) -> str:
    known = [entry.predicted_kl for entry in entries if entry.predicted_kl is not None]
    return words.number(sum(known) if known else None, ".2g")


def outcome(result: "Result") -> str:
    """The end of the closing line."""
    kl = result.get("predicted_kl")
    return "" if kl is None else f", predicted KL {kl:.2g}"
