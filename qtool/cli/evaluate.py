"""`qtool evaluate`."""

import sys
from itertools import count
from typing import TYPE_CHECKING, Any

import click

from qtool.cli import common, words
from qtool.cli.findings import print_findings
from qtool.cli.output import Cell, Column, Printer, Styled
from qtool.results import evaluation_rows as rows

if TYPE_CHECKING:
    from qtool.results.records import Record, Result

device_option = click.option(
    "--device", metavar="NAME", help="Where torch runs the model, such as cuda.  [default: cpu]"
)

#: A narrow terminal leaves these columns out, the highest number first.
_SPARE = {"perplexity": 2, "kl_error": 3, "kl_p99": 4}


@click.command("evaluate")
@common.path_argument("reference")
@click.argument("candidates", metavar="CANDIDATE...", nargs=-1, required=True, type=click.Path())
@click.option("--text", metavar="FILE", required=True, help="The text to run on, in UTF-8.")
@click.option("--tokens", metavar="N", type=int, help="How much of it to take.  [default: 8192]")
@click.option("--context", metavar="N", type=int, help="Tokens in each window.  [default: 512]")
@click.option("--max-kl", metavar="NATS", type=float, help="Fail if a candidate's KL is higher.")
@click.option(
    "--min-cosine", metavar="X", type=float, help="Fail if an embedder's mean cosine is lower."
)
@click.option(
    "--runtime",
    metavar="NAME",
    help="What runs GGUF candidates: transformers or llama.cpp.  [default: transformers]",
)
@click.option("--markdown", metavar="FILE", help="Also write the table, for a model card.")
@click.option("--chart", metavar="FILE.svg", help="Also draw each file's size against its loss.")
@common.base_option
@device_option
@common.running
def command(**options: Any) -> int:
    """Measure what other weights do to a model's output.

    REFERENCE is the folder of a language model or an embedder. It runs in float32, and again with
    each CANDIDATE's decoded weights. KL is the mean divergence of their predictions: 0 for the
    same model, and the lower the better. A candidate also fails if its settings, tokenizer, stop
    tokens or template differ. This needs the extra `models`.

    \b
    Example, for a model of your own:
      $ qtool evaluate model/ q4.gguf model-int4/ --text test.txt --max-kl 0.05
    """
    from qtool.commands.evaluate import evaluate, on_scored

    total, finished = len(options["candidates"]), count(1)

    def call(reference: str, **options: Any) -> "Result":
        return evaluate(reference, options.pop("candidates"), **options)

    def show_row(entry: "Record") -> None:
        figures = (f"{figure.title} {figure.cell(entry)}" for figure in rows.figure_columns(entry))
        facts = ", ".join([words.size(entry.bytes), *figures])
        Printer(sys.stderr).line(
            Styled(f"[{next(finished)}/{total}] {entry.source}: {facts}", "dim")
        )

    def render(result: "Result", out: Printer) -> None:
        _render_table(result, out, options["reference"])
        _render_verdict(result, out, options["max_kl"], options["min_cosine"])

    token = on_scored.set(show_row if total > 1 and not options["quiet"] else None)
    try:
        return common.perform(call, render, options, report_is_the_point=True)
    finally:
        on_scored.reset(token)


def _render_table(result: "Result", out: Printer, reference: str) -> None:
    candidates = rows.largest_first(result)
    figures = rows.figure_columns(candidates[0])
    columns = [
        Column("source", wrap=True, elide=True),
        Column("size", right=True),
        Column("bits", right=True, spare=1),
        *(Column(figure.title, right=True, spare=_SPARE.get(figure.key, 0)) for figure in figures),
        Column(""),
    ]

    def cells(entry: "Record") -> list[str]:
        size = [words.size(entry.bytes), words.number(entry.bits_per_value, ".2f")]
        return size + [figure.cell(entry) for figure in figures]

    table: list[list[Cell]] = [
        [Styled(cell, "dim") for cell in (reference, *cells(result.summary), "reference")]
    ]
    for entry in candidates:
        size, bits, main, *others = cells(entry)
        remark = _remark(entry, candidates)
        table.append([entry.source, size, bits, Styled(main, "bold"), *others, remark])
    out.table(columns, table)
    footer = rows.what_was_scored(result.summary)
    if any(rows.is_beaten(entry, candidates) for entry in candidates):
        better = "a higher cosine" if "cosine" in candidates[0] else "a lower KL"
        footer += f" A file is beaten if another is no larger and has {better}."
    out.line(Styled(footer, "dim"))
    print_findings(out, ((entry.source, each) for entry in candidates for each in entry.findings))


def _remark(entry: "Record", candidates: list["Record"]) -> Cell:
    if rows.loss(entry) is None:
        return Styled("NaN", "bold red")
    if rows.has_errors(entry):
        return Styled("differs", "bold red")
    if not entry.ok:
        return Styled("under" if "cosine" in entry else "over", "bold red")
    return Styled("beaten", "yellow") if rows.is_beaten(entry, candidates) else ""


def _render_verdict(
    result: "Result", out: Printer, max_kl: float | None, min_cosine: float | None
) -> None:
    given = {"--max-kl": max_kl, "--min-cosine": min_cosine}
    demands = [f"within {flag} {value:g}" for flag, value in given.items() if value is not None]
    if any(map(rows.has_errors, result.candidates)):
        demands.append("with the reference's description")
    if demands:
        passed = sum(entry.ok for entry in result.candidates)
        verdict = Styled("PASSED", "bold green") if result.ok else Styled("FAILED", "bold red")
        out.line(verdict, f": {passed} of {len(result.candidates)} {' and '.join(demands)}")
