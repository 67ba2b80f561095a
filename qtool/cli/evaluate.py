"""`qtool evaluate`."""

from typing import TYPE_CHECKING, Any

import click

from qtool.cli import common, words
from qtool.cli.output import Cell, Column, Printer, Styled
from qtool.errors import counted

if TYPE_CHECKING:
    from qtool.results.records import Record, Result

device_option = click.option(
    "--device", metavar="NAME", help="Where torch runs the model, such as cuda.  [default: cpu]"
)

_COLUMNS = (
    Column("source", wrap=True, elide=True),
    Column("size", right=True),
    Column("bits", right=True, spare=1),
    Column("KL", right=True),
    Column("error", right=True, spare=3),
    Column("KL p99", right=True, spare=4),
    Column("same top", right=True),
    Column("perplexity", right=True, spare=2),
    Column(""),
)


@click.command("evaluate")
@common.path_argument("reference")
@click.argument("candidates", metavar="CANDIDATE...", nargs=-1, required=True, type=click.Path())
@click.option("--text", metavar="FILE", required=True, help="The text to predict, in UTF-8.")
@click.option("--tokens", metavar="N", type=int, help="How much of it to take.  [default: 8192]")
@click.option("--context", metavar="N", type=int, help="Tokens in each window.  [default: 512]")
@click.option("--max-kl", metavar="NATS", type=float, help="Fail if a candidate's KL is higher.")
@device_option
@common.running
def command(**options: Any) -> int:
    """Measure what other weights do to a language model's predictions.

    REFERENCE is the model's folder. It runs in float32, and again with each CANDIDATE's decoded
    weights. KL is the mean divergence of their predictions: 0 for the same model, and the lower
    the better. This needs the extra `models`.

    \b
    Example, for a model of your own:
      $ qtool evaluate model/ q4.gguf model-int4/ --text test.txt --max-kl 0.05
    """
    from qtool.commands.evaluate import evaluate

    def call(reference: str, **options: Any) -> "Result":
        return evaluate(reference, options.pop("candidates"), **options)

    def render(result: "Result", out: Printer) -> None:
        _render(result, out, options["reference"], options["max_kl"])

    return common.perform(call, render, options, report_is_the_point=True)


def _render(result: "Result", out: Printer, reference: str, max_kl: float | None) -> None:
    summary, candidates = result.summary, result.candidates
    own = [
        reference,
        *_size(summary),
        *"----",
        words.number(summary.perplexity, ".3f"),
        "reference",
    ]
    rows = [
        [
            entry.source,
            *_size(entry),
            Styled(_nats(entry.kl), "bold"),
            *map(_nats, (entry.kl_error, entry.kl_p99)),
            words.number(entry.same_top, ".1%"),
            words.number(entry.perplexity, ".3f"),
            _verdict(entry, candidates),
        ]
        for entry in sorted(candidates, key=lambda entry: entry.bytes, reverse=True)
    ]
    out.table(_COLUMNS, [[Styled(cell, "dim") for cell in own], *rows])
    windows = counted(summary.tokens // summary.context, "window")
    out.line(
        Styled(f"Scored {summary.scored:,} tokens in {windows} of {summary.context:,}.", "dim"),
        Styled(" A file is beaten if another is no larger and has a lower KL.", "dim")
        if any(_is_beaten(entry, candidates) for entry in candidates)
        else "",
    )
    if max_kl is not None:
        passed = sum(entry.ok for entry in candidates)
        verdict = Styled("PASSED", "bold green") if result.ok else Styled("FAILED", "bold red")
        out.line(verdict, f": {passed} of {len(candidates)} within --max-kl {max_kl:g}")


def _size(entry: "Record") -> list[str]:
    return [words.size(entry.bytes), words.number(entry.bits_per_value, ".2f")]


def _nats(value: float | None) -> str:
    return words.number(value, ".1e" if value and value < 0.0001 else ".4f")


def _is_beaten(entry: "Record", candidates: list["Record"]) -> bool:
    rivals = (other.kl for other in candidates if other.bytes <= entry.bytes)
    return entry.kl is not None and any(kl is not None and kl < entry.kl for kl in rivals)


def _verdict(entry: "Record", candidates: list["Record"]) -> Cell:
    if not entry.ok:
        return Styled("NaN" if entry.kl is None else "over", "bold red")
    return Styled("beaten", "yellow") if _is_beaten(entry, candidates) else ""
