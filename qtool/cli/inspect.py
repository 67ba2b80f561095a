"""`qtool inspect`."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from math import prod
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import click

from qtool.cli import common, words
from qtool.cli.findings import print_findings
from qtool.cli.folding import Row, fold
from qtool.cli.model_lines import print_keys, print_model
from qtool.cli.output import Cell, Column, Printer, Styled
from qtool.errors import counted

if TYPE_CHECKING:
    from qtool.results.records import Record, Result

_FACTS = ("type", "shape", "blocks", "layout", "bits", "size")
_STATISTICS = ("min", "max", "mean", "std", "zeros", "nan", "inf")
_WORDS = ("type", "shape", "blocks", "layout", "node", "problem")
#: The order in which columns make room in a narrow terminal; the last three only for statistics.
_SPARE = ("bits", "layout", "size", "blocks", "shape", "type")
_FEW_ACTIVATIONS = 6


@click.command("inspect")
@common.path_argument("src")
@click.option("--stats", is_flag=True, help="Read the values too: range, mean, zeros, NaN.")
@click.option("--all", "every", is_flag=True, help="List every tensor, and a GGUF file's keys.")
@common.base_option
@common.params_option()
@common.everywhere
def command(every: bool, **options: Any) -> int:
    """List the tensors of a checkpoint from its headers, and say what model it is.

    In a terminal, the layers of a large model are folded so that it fits on a screen.

    \b
    Examples:
      qtool inspect samples/int8.safetensors
      qtool inspect samples/int8.safetensors --stats --include '*.weight'
    """
    from qtool.commands.inspect import inspect

    return common.perform(inspect, partial(render, every=every), options, report_is_the_point=True)


def render(result: "Result", out: Printer, every: bool) -> None:
    brief = out.is_terminal and not every
    tensors = result.tensors
    name = words.label if out.is_terminal else itemgetter("name")
    rows = fold(tensors) if brief else []
    if tensors:
        _print_tensors(out, tensors, rows or (Row(name(t), [t]) for t in tensors), brief)
    if brief and (hidden := len(tensors) - sum(len(row.tensors) for row in rows)):
        out.line(Styled(f"and {counted(hidden, 'smaller tensor')}; --all lists them", "dim"))
    if out.is_terminal and any(tensor.findings for tensor in tensors):
        out.line()
        print_findings(out, ((t.name, finding) for t in tensors for finding in t.findings))
    if result.activations:
        out.line()
        _print_activations(out, result.activations, _FEW_ACTIVATIONS if brief else None)
    if every and result.container == "gguf":
        out.line()
        print_keys(out, result.metadata)
    if result.model:
        out.line()
        print_model(out, result.model)
    if out.is_terminal and (tensors or result.activations or result.model):
        out.line()
    _print_summary(out, result)


def _print_tensors(out: Printer, tensors: list["Record"], rows: Iterable[Row], brief: bool) -> None:
    cells: Iterable[dict[str, Cell]] = map(_cells, rows)
    measured = "min" in tensors[-1]
    titles = ["name", *_FACTS, *(_STATISTICS if measured else ())]
    if out.is_terminal:
        cells = list(cells)
        titles = [title for title in titles if _tells_something(title, cells)]
    else:
        extras = {"node": "node", "problem": "findings"}
        titles += [title for title, key in extras.items() if any(t.get(key) for t in tensors)]
    spare = _SPARE[: None if measured else 3][::-1]
    columns = [Column("name", wrap=True, elide=brief)]
    for title in titles[1:]:
        rank = spare.index(title) + 1 if title in spare else 0
        columns.append(Column(title, right=title not in _WORDS, spare=rank))
    out.table(columns, ([row.get(title, "") for title in titles] for row in cells))


def _tells_something(title: str, cells: list[dict[str, Cell]]) -> bool:
    """Whether a column is worth its room. A layout that all share is in the summary."""
    texts = {row[title] for row in cells if title in row} - {"-"}
    if title == "layout":
        return len(texts) > 1
    if title == "bits":
        return _tells_something("blocks", cells)
    return bool(texts - {"0"} if title in ("nan", "inf") else texts)


def _cells(row: Row) -> dict[str, Cell]:
    if not row.tensors:
        return {"name": Styled(row.label, "bold")}
    first = row.tensors[0]
    values, nbytes = sum(prod(t.shape) for t in row.tensors), sum(t.bytes for t in row.tensors)

    one_scale = all(tensor.block_shape == tensor.shape for tensor in row.tensors)
    colour = "yellow" if first.findings else "cyan" if first.block_shape is not None else ""
    cells: dict[str, Cell] = {
        "name": row.label,
        "type": Styled(first.type, colour),
        "shape": row.shared_shape("shape"),
        "blocks": "whole" if one_scale else row.shared_shape("block_shape"),
        "layout": first.layout or "-",
        "bits": words.number(8 * nbytes / values if values else None, ".3g"),
        "size": words.size(nbytes),
    }
    if "node" in first:
        cells["node"] = first.node
    if first.findings:
        cells["problem"] = first.findings[0].message
    return cells | _statistics(row, values) if "min" in first else cells


def _statistics(row: Row, values: int) -> dict[str, Cell]:
    from qtool.inspection.distribution import pooled

    if row.tensors[0].findings:
        return dict.fromkeys(_STATISTICS, "-")
    found = pooled(row.tensors) if len(row.tensors) > 1 else row.tensors[0]
    return {
        **{key: words.value(found[key], 3) for key in ("min", "max", "std")},
        "mean": words.value(found.mean, 2),
        "zeros": words.share(found.zeros, values),
        "nan": Styled(str(found.nans), "bold red") if found.nans else "0",
        "inf": Styled(str(found.infinities), "bold yellow") if found.infinities else "0",
    }


def _print_activations(out: Printer, activations: list["Record"], most: int | None) -> None:
    import numpy as np

    def parameter(value: Any) -> str:
        if isinstance(value, float):
            return str(np.float32(value))  # the fewest digits that give exactly this scale
        return f"[{len(value)}]" if isinstance(value, list) else words.value(value)

    columns = [Column("activation", wrap=True, elide=bool(most)), Column("type"), Column("shape")]
    columns += [Column("scale", right=True), Column("zero_point", right=True)]
    shown = activations[:most]
    rows: list[list[Cell]] = [
        [a.name, Styled(a.type, "cyan"), words.shape(a.shape)]
        + [parameter(a[key]) for key in ("scale", "zero_point")]
        for a in shown
    ]
    out.table(columns, rows)
    if hidden := len(activations) - len(shown):
        out.line(Styled(f"and {counted(hidden, 'more activation')}; --all lists them", "dim"))


def _print_summary(out: Printer, result: "Result") -> None:
    summary = result.summary
    size = f", {words.count(summary['values'])} values, {words.size(summary.bytes)}"
    if summary.bits_per_value is not None:
        size += f", {summary.bits_per_value:.3g} bits per value"
    layouts = Counter(t.layout for t in result.tensors if t.layout and not t.findings)
    facts = [result.container + (f" in {summary.files:,} files" if summary.files > 1 else "")]
    facts += [f"{count:,} quantized, layout {layout}" for layout, count in layouts.most_common()]
    if unread := sum(bool(tensor.findings) for tensor in result.tensors):
        facts.append(f"{unread:,} cannot be decoded")
    elif not layouts:
        facts.append("nothing quantized")
    total = Styled(counted(summary.tensors, "tensor"), "bold")
    storage = "; ".join(filter(None, facts))
    if out.is_terminal:
        out.line(total, size)
        out.line(Styled(storage, "dim"))
    else:
        out.line(total, size, f" ({storage})")
