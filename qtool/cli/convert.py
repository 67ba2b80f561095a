"""`qtool convert`."""

from typing import Any

import click

from qtool.cli import common, writing
from qtool.errors import counted


@click.command("convert")
@common.path_argument("src")
@common.path_argument("dst")
@writing.layout_option
@writing.activations_option
@writing.gguf_options
@common.base_option
@common.params_option()
@writing.destination_options
@common.cluster_option
@common.everywhere
def command(**options: Any) -> int:
    """Change the container, layout or shard size.

    No value ever changes: what the target cannot hold exactly, and at about the same size, is
    refused. Without --layout the layout is kept, or becomes qtool if DST cannot describe it.

    \b
    Examples:
      qtool convert samples/int8.safetensors out/int8.npz
      qtool convert samples/float.safetensors out/shards/ --max-shard-size 50kB
    """
    from qtool.commands.convert import convert

    return writing.perform(convert, lambda r: counted(r.summary.tensors, "tensor"), options)
