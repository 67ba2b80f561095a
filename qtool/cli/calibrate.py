"""`qtool calibrate`."""

import sys
from typing import TYPE_CHECKING, Any

import click

from qtool.cli import common, output, words
from qtool.cli.evaluate import device_option
from qtool.cli.output import Printer, Styled
from qtool.errors import counted

if TYPE_CHECKING:
    from qtool.results.records import Result


@click.command("calibrate")
@common.path_argument("src")
@common.path_argument("dst")
@click.option("--text", metavar="FILE", help="A text in UTF-8.  [default: see above]")
@click.option("--tokens", metavar="N", type=int, help="How many to run.  [default: 16384]")
@click.option("--seed", metavar="N", type=int, help="For all that is sampled.  [default: 0]")
@common.base_option
@device_option
@common.running
def command(**options: Any) -> int:
    """Measure what errors in each of a model's matrices cost.

    SRC is the folder of a language model or an embedder, and DST a small .safetensors file for
    `quantize --calibration` and `compare --calibration`. The model runs a layer at a time, so it
    may be larger than memory. Without --text, a text that comes with qtool serves, and the
    model writes half of the tokens if it can do so quickly. This needs the extra `models`.

    \b
    Example, for a model of your own:
      $ qtool calibrate model/ stats.safetensors
      $ qtool quantize model/ model.gguf --max-size 4GB --calibration stats.safetensors
    """
    from qtool.checkpoints.writing.destination import is_stdout
    from qtool.commands.calibrate import announce, calibrate

    output.stdout_is_data = is_stdout(options["dst"])

    def render(result: "Result", out: Printer) -> None:
        size = words.size(result.summary.bytes)
        out.line(Styled("Wrote ", "bold"), f"{options['dst']}: {size}, {_headline(result)}")

    token = announce.set(None if options["quiet"] else _announce)
    try:
        return common.perform(calibrate, render, options)
    finally:
        announce.reset(token)


def _announce(nbytes: int) -> None:
    Printer(sys.stderr).message("note", f"the statistics will take about {words.size(nbytes)}")


def _headline(result: "Result") -> str:
    summary = result.summary
    kinds = ["its own writing"] * summary.own_text + ["the bundled text"] * summary.bundled_text
    text = " and ".join(kinds) or "the text"
    tensors = counted(summary.tensors, "tensor")
    return f"statistics of {tensors}, from {summary.tokens:,} tokens of {text}"
