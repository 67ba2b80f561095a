"""`qtool dequantize`."""

from typing import TYPE_CHECKING, Any

import click

from qtool.cli import common, writing
from qtool.errors import counted

if TYPE_CHECKING:
    from qtool.results.records import Result


@click.command("dequantize")
@common.path_argument("src")
@common.path_argument("dst")
@click.option(
    "--dtype",
    metavar="D",
    help="float32, float16, bfloat16, or auto for the model's own.  [default: auto]",
)
@click.option(
    "--cast", metavar="floats|all", help="Convert float tensors too; all: also integers and bools."
)
@click.option(
    "--overflow",
    metavar="MODE",
    help="For values that the dtype cannot hold: error, saturate or inf.  [default: error]",
)
@writing.code_options("The type of source tensors that do not record theirs.")
@writing.gguf_options
@common.base_option
@common.params_option()
@writing.destination_options
@common.cluster_option
@common.everywhere
def command(**options: Any) -> int:
    """Decode every quantized tensor to floats.

    Other tensors pass through byte for byte. --type, --scale, --zero-point and the block options
    describe source tensors that lack those facts.

    \b
    Examples:
      qtool dequantize samples/int8.safetensors out/float.safetensors
      qtool dequantize samples/codes.npy out/real.npy --scale 0.05 --zero-point 128
    """
    from qtool.commands.dequantize import dequantize

    return writing.perform(dequantize, _headline, options)


def _headline(result: "Result") -> str:
    return f"{result.summary.decoded:,} of {counted(result.summary.tensors, 'tensor')} decoded"
