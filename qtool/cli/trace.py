"""`qtool trace`, and what `compare` has to say of a trace."""

from typing import TYPE_CHECKING, Any

import click

from qtool.cli import common, words, writing
from qtool.cli.output import Column, Printer, Styled
from qtool.errors import counted

if TYPE_CHECKING:
    from qtool.results.records import Record, Result


@click.command("trace")
@common.path_argument("model")
@common.path_argument("input")
@common.path_argument("dst")
@common.params_option(of="INPUT")
@common.everywhere
def command(**options: Any) -> int:
    """Run a TFLite or ONNX model, and write each operator's output.

    The tensors of INPUT pair with the model's inputs by name, or one with one. Floats are encoded
    for a quantized input, and integers are taken as its codes. `compare` pairs the result with a
    device's dumps or with another trace, and a DST that ends in .h is a C header.

    \b
    Example:
      qtool trace samples/device/model.tflite samples/device/input.npy out/golden.safetensors
    """
    from qtool.commands.trace import trace

    return writing.perform(trace, _headline, options)


def _headline(result: "Result") -> str:
    summary = result.summary
    counts = f"{counted(summary.tensors, 'tensor')} from {counted(summary.operators, 'operator')}"
    return f"{counts}, run by {summary.runtime}"


def render_flow(result: "Result", out: Printer) -> None:
    """Where in the model a comparison's error arises, if one side is a trace."""
    summary = result.summary
    if not (first := summary.get("first_difference")):
        return
    if len(summary.losses) > 1:
        columns = [Column("loses most", wrap=True), Column("operator")]
        columns += [Column(title, right=True) for title in ("SQNR in", "out")]
        rows = (
            [loss.name, _operator(loss), _input_sqnr(loss), words.decibels(loss.sqnr_db)]
            for loss in summary.losses
        )
        out.table(columns, rows)
    jump = summary.first_jump
    if not jump or jump.name != first.name:
        out.line(Styled("first difference:", "bold"), f" {_place(first)}")
    out.line(Styled("first jump:", "bold"), f" {_place(jump) if jump else 'none'}")
    if summary.output_sqnr_db is not None:
        out.line(Styled("at the output:", "bold"), f" SQNR {_decibels(summary.output_sqnr_db)}")


def _operator(loss: "Record") -> str:
    return "input" if loss.operator is None else f"{loss.operator} {loss.op}"


def _input_sqnr(loss: "Record") -> str:
    return "-" if loss.input_sqnr_db is None else words.decibels(loss.input_sqnr_db)


def _decibels(sqnr_db: float) -> str:
    text = words.decibels(sqnr_db)
    return text if text.isalpha() else f"{text} dB"


def _place(loss: "Record") -> str:
    if loss.operator is None:
        return f"{loss.name} (an input), SQNR {_decibels(loss.sqnr_db)}"
    before = "" if loss.input_sqnr_db is None else f" from {_input_sqnr(loss)} to"
    return f"{loss.name} (operator {_operator(loss)}), SQNR{before} {_decibels(loss.sqnr_db)}"
