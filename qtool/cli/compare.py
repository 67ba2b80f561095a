"""`qtool compare`."""

from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from qtool.cli import common, words
from qtool.cli.output import COLOURS, Cell, Column, Printer, Styled
from qtool.cli.trace import render_flow
from qtool.errors import counted
from qtool.notes import ALLOWABLE

if TYPE_CHECKING:
    from qtool.results.records import Record, Result

# What fits on one screen.
_WHOLE_LIST = 16
_WORST = 5
_EXPLAINED = 3
_KINDS = 9

_NAME = Column("name", wrap=True)
_SQNR = Column("SQNR", right=True)
_KL = Column("KL", right=True)


@click.command("compare")
@common.path_argument("a")
@common.path_argument("b")
@click.option("--min-sqnr", metavar="DB", type=float, help="Fail a tensor whose SQNR is lower.")
@click.option("--atol", metavar="X", type=float, help="Fail if some |b - a| > atol + rtol * |a|.")
@click.option("--rtol", metavar="X", type=float, help="See --atol; the one not given is 0.")
@click.option(
    "--max-steps", metavar="N", type=int, help="Fail if B is more than N of its own codes from A."
)
@click.option("--exact", is_flag=True, help="Fail if any value differs.")
@click.option(
    "--round-to", metavar="DTYPE", help="Round both sides to float32, float16 or bfloat16 first."
)
@click.option(
    "--rename", metavar="REGEX=TEXT", multiple=True, help="Change names on both sides, in order."
)
@click.option("--allow-missing", is_flag=True, help="Let a tensor be on one side only.")
@click.option("--html", metavar="FILE", type=click.Path(), help="Write a report as one web page.")
@click.option(
    "--calibration",
    metavar="FILE",
    type=click.Path(),
    help="Rank tensors by the KL that these statistics of A predict.",
)
@click.option("--all", "list_all", is_flag=True, help="List every tensor in a terminal too.")
@common.base_option
@common.params_option("--params-a", "A")
@common.params_option("--params-b", "B")
@common.cluster_option
@common.everywhere
def command(list_all: bool, **options: Any) -> int:
    """Measure B's error against the reference A, and name likely causes.

    Exit status 1 means a failure. With no gate (--min-sqnr, --atol, --rtol, --max-steps, --exact),
    a tensor fails if its SQNR is under 3 dB or a cause other than clipping is found. Two models
    must also agree in their settings, tokenizer, stop tokens and chat template.

    \b
    Example:
      qtool compare samples/float.safetensors samples/int8.safetensors --min-sqnr 30
    """
    from qtool.commands.compare import compare

    shown = partial(render, list_all=list_all, only_failures=options["quiet"])
    return common.perform(compare, shown, options)


def render(
    result: "Result", out: Printer, list_all: bool = False, only_failures: bool = False
) -> None:
    from qtool.comparison.entries import is_paired

    tensors = [tensor for tensor in result.tensors if not (only_failures and tensor["ok"])]
    by_cost = sorted(tensors, key=_cheapness)
    if not out.is_terminal:
        _table(by_cost, out)
        for tensor in by_cost:
            for finding in tensor["findings"]:
                if finding["code"] not in ("missing", "extra"):
                    out.line(
                        f"{finding.severity}: {tensor.name}: {finding.code}: {finding.message}"
                    )
    elif list_all or len(tensors) <= _WHOLE_LIST:
        _table(by_cost, out)
        _explain([t for t in by_cost if t["findings"] and is_paired(t)], out)
        if tensors:
            out.line()
    else:
        has_kinds = not only_failures and "losses" not in result.summary
        _digest(tensors, result.kinds if has_kinds else [], out)
    render_flow(result, out)
    for finding in result.findings:
        # A suggested --rename is about what failed.
        if only_failures and finding.severity != "error" and finding.code != "rename":
            continue
        label = Styled(f"{finding.severity}:", COLOURS[finding.severity])
        out.line(label, f" {finding.code}: " if finding.code in ALLOWABLE else " ", finding.message)
    _verdict(result, out)


def _digest(tensors: list["Record"], kinds: list["Record"], out: Printer) -> None:
    """Many tensors on one screen: the kinds of layer, the worst tensors and what ails them."""
    from qtool.comparison.entries import first_failure, is_paired

    paired = [tensor for tensor in tensors if is_paired(tensor)]
    notable = [t for t in paired if t["findings"] or t["worst_index"] is not None]
    notable.sort(key=_badness)
    # The worst tensor with each fault goes ahead of more tensors with the same one.
    leaders = {t["findings"][0]["code"]: t["name"] for t in reversed(notable) if t["findings"]}
    ahead = set(leaders.values())
    worst = sorted(notable, key=lambda t: (t["ok"], t["name"] not in ahead))[:_WORST]
    if worst and 1 < len(kinds) < len(paired):
        _kinds(kinds, out, _KINDS // 2 if leaders else _KINDS)
        out.line()
    if worst:
        _table(worst, out, title="worst tensors")
        _explain([t for t in worst if t.name in ahead][:_EXPLAINED], out, most=1)
        out.line()
    if sum(not tensor["ok"] for tensor in paired) > 1 and (first := first_failure(paired)):
        out.line(Styled("first to fail:", "bold"), f" {first.name} ({_codes(first)})")
    for side, other in (("A", "type_b"), ("B", "type_a")):
        if alone := [tensor["name"] for tensor in tensors if tensor[other] is None]:
            more = f" and {len(alone) - 1:,} more" if len(alone) > 1 else ""
            out.line(Styled(f"only in {side}:", "bold"), f" {alone[0]}{more}")
    out.line(Styled("--all lists every tensor; --html FILE draws them", "dim"))


def _cheapness(record: "Record") -> float:
    """Sorts the greatest predicted KL first, and changes no order where there is none."""
    return -float(record.get("predicted_kl") or 0)


def _badness(tensor: "Record") -> tuple[bool, bool, float, float]:
    sqnr = tensor["sqnr_db"]
    return tensor["ok"], not tensor["findings"], _cheapness(tensor), -1000 if sqnr is None else sqnr


def _cost(record: "Record") -> list[Cell]:
    return [words.number(record["predicted_kl"], ".2e")] if "predicted_kl" in record else []


def _kinds(kinds: list["Record"], out: Printer, most: int) -> None:
    from qtool.comparison.entries import worst_first

    shown = worst_first(kinds)[:most]
    title = "kind of layer" + (f" ({most} worst of {len(kinds):,})" * (len(kinds) > most))
    counts = [Column("tensors", right=True), Column("failed", right=True)]
    costs = [_KL] * len(_cost(kinds[0]))
    out.table(
        [Column(title, wrap=True), *counts, *costs, _SQNR, Column("lowest", right=True)],
        (
            [
                kind.kind,
                f"{kind.tensors:,}",
                Styled(f"{kind.failed:,}", "red") if kind.failed else "-",
                *_cost(kind),
                words.decibels(kind.sqnr_db),
                words.decibels(kind.min_sqnr_db),
            ]
            for kind in shown
        ),
    )


def _table(tensors: list["Record"], out: Printer, title: str = "name") -> None:
    """Where there is little room, the name needs it more than the lesser metrics do."""
    costs = [_KL] * any(map(_cost, tensors))
    columns = [_NAME._replace(title=title), *costs, _SQNR, Column("max_error", right=True)]
    has_nodes = not out.is_terminal and any("node" in tensor for tensor in tensors)
    columns += [Column("steps", right=True, spare=2), Column("at", spare=3)]
    columns += [Column("cosine", right=True, spare=4), Column("type", spare=1)]

    def row(tensor: "Record") -> list[Cell]:
        cells: list[Cell] = [
            words.label(tensor) if out.is_terminal else tensor["name"],
            *_cost(tensor),
            "-" if "nonfinite" in _codes(tensor) else words.decibels(tensor["sqnr_db"]),
            words.number(tensor["max_abs_error"], ".3g"),
            words.number(tensor["worst_steps"], ".3g"),
            ",".join(map(str, tensor["worst_index"] or "-")),
            words.number(tensor["cosine"], ".6f"),
            tensor["type_b"] or "-",
        ]
        return [*cells, _status(tensor, out.is_terminal), *[tensor.get("node", "")] * has_nodes]

    if tensors:
        out.table([*columns, Column("result"), *[Column("node")] * has_nodes], map(row, tensors))


def _codes(tensor: "Record") -> str:
    return ",".join(dict.fromkeys(finding["code"] for finding in tensor["findings"]))


def _status(tensor: "Record", in_colour: bool) -> Cell:
    if not tensor["findings"]:
        return Styled("ok", COLOURS["ok"])
    if not in_colour:
        return f"{'ok' if tensor['ok'] else 'FAIL'}:{_codes(tensor)}"
    code = tensor["findings"][0]["code"]
    return Styled(f"ok, {code}", COLOURS["warning"]) if tensor["ok"] else Styled(code, "bold red")


def _explain(tensors: list["Record"], out: Printer, most: int | None = None) -> None:
    if tensors:
        out.line()
    for tensor in tensors:
        out.line(Styled(tensor.name, "yellow" if tensor.ok else "red"))
        for finding in tensor.findings[:most]:
            out.indented(finding.message)


def _verdict(result: "Result", out: Printer) -> None:
    summary = result.summary
    if summary.failed:
        codes = Counter(t["findings"][0]["code"] for t in result.tensors if not t["ok"])
        reasons = ", ".join(f"{count:,} {code}" for code, count in codes.most_common())
        text = f"{summary.failed:,} of {counted(summary.tensors, 'tensor')} ({reasons})"
    else:
        text = f"{counted(summary.compared, 'tensor')} compared"
        if alone := summary.missing + summary.extra:
            text += f", {alone:,} on one side only"
    errors = [f.code for f in result.findings if f.severity == "error" and f.code in ALLOWABLE]
    if errors:
        text = f"the models differ in {', '.join(dict.fromkeys(errors))}; {text}"
    word = Styled("OK", "bold green") if result.ok else Styled("FAILED", "bold red")
    if not summary.compared or summary.max_abs_error == 0:
        out.line(word, f": {text}", "; all equal" if result.ok else "")
        return
    overall = (
        f"SQNR {summary.sqnr_db:.1f} dB, max error {words.number(summary.max_abs_error, '.3g')}"
    )
    if summary.get("predicted_kl") is not None:
        overall += f", predicted KL {summary.predicted_kl:.3g}"
    if out.is_terminal and len(f"{word.text}: {text}; {overall}") > out.console.width:
        out.line(word, f": {text}")
        out.line(overall)
    else:
        out.line(word, f": {text}; {overall}")
