"""`qtool quantize`."""

from typing import TYPE_CHECKING, Any

import click

from qtool.cli import budget, common, words, writing
from qtool.cli.evaluate import device_option
from qtool.cli.output import Column, Printer, Styled
from qtool.errors import counted

if TYPE_CHECKING:
    from qtool.results.records import Result

_SCREEN_ROWS = 40
_WORST_ROWS = 12


@click.command("quantize")
@common.path_argument("src")
@common.path_argument("dst")
@writing.code_options(
    "Such as int4, qasymm8, fp8, nf4, or for GGUF Q4_K_M.  [default: int8 or Q8_0]"
)
@writing.fitting_options
@click.option(
    "--rules", metavar="JSON", help="These options per tensor, by glob; first match wins."
)
@budget.options
@click.option(
    "--tune", is_flag=True, help="Run the model, and refit each matrix. Slower, and better."
)
@click.option("--text", metavar="FILE", help="With --tune, a text.  [default: as for calibrate]")
@click.option("--tokens", metavar="N", type=int, help="With --tune, how many.  [default: 16384]")
@device_option
@click.option(
    "--min-rank", metavar="N", type=int, help="Leave tensors of lower rank alone.  [default: 2]"
)
@writing.layout_option
@writing.activations_option
@click.option("--pure", is_flag=True, help="In GGUF, give every matrix the one type, not a mix.")
@writing.gguf_options
@common.base_option
@common.params_option()
@writing.destination_options
@common.cluster_option
@common.everywhere
def command(**options: Any) -> int:
    """Encode float tensors, and report what that loses.

    A quantized source is decoded and encoded again. Without --scale, scales are fitted.

    \b
    Examples:
      qtool quantize samples/float.safetensors out/int4.safetensors --type int4 --group-size 64
      qtool quantize samples/float.safetensors out/mixed.safetensors \\
          --rules '{"*.down_proj.*": {"type": "int8"}, "*": {"type": "int4"}}'
    """
    from qtool.commands.quantize import quantize

    return writing.perform(quantize, _headline, options, _table)


def _table(result: "Result", out: Printer) -> None:
    if "rules" in result:
        budget.table(result, out)
        return
    if out.is_terminal and result.summary.dry_run:
        writing.list_tensors(result, out)
        return
    entries = result.tensors
    if out.is_terminal and len(entries) > _SCREEN_ROWS:
        measured = (entry for entry in entries if entry.sqnr_db is not None)
        entries = sorted(measured, key=lambda entry: entry.sqnr_db)[:_WORST_ROWS]
        out.line(
            Styled(f"The {len(entries)} tensors with the lowest SQNR (a pipe gets all):", "dim")
        )
    out.table(
        [*writing.TENSOR_COLUMNS, Column("SQNR dB", right=True)],
        ([*writing.tensor_cells(entry), words.decibels(entry["sqnr_db"])] for entry in entries),
    )


def _headline(result: "Result") -> str:
    summary = result.summary
    saved = 1 - summary.bytes / summary.source_bytes if summary.source_bytes else 0
    size = f"{abs(saved):.0%} {'larger' if saved < 0 else 'smaller'}"
    bits = f" at {summary.bits_per_value:.3g} bits" if summary.bits_per_value else ""
    sqnr = "" if summary.sqnr_db is None else f", SQNR {summary.sqnr_db:.1f} dB"
    tensors = f"{summary.quantized:,} of {counted(summary.tensors, 'tensor')}"
    tuned = " and tuned" if summary.get("tuned") else ""
    return f"{size}; {tensors} quantized{tuned}{bits}{sqnr}{budget.outcome(result)}"
