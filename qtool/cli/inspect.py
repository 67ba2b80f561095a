"""`qtool inspect`."""

from typing import TYPE_CHECKING, Any

import click

from qtool.cli import common, words
from qtool.cli.output import Column, Printer, Styled
from qtool.errors import counted

if TYPE_CHECKING:
    from qtool.ops.result import Result


@click.command("inspect")
@common.path_argument("src")
@common.params_option()
@common.everywhere
def command(**options: Any) -> int:
    """List the tensors of a checkpoint, from its headers.

    \b
    Example:
      qtool inspect samples/int8.safetensors --include '*.weight'
    """
    from qtool.ops.inspect import inspect

    return common.perform(inspect, render, options, report_is_the_point=True)


def render(result: "Result", out: Printer) -> None:
    columns = [Column("name", wrap=True), Column("type"), Column("shape"), Column("blocks")]
    columns += [Column("bits", right=True), Column("size", right=True)]
    out.table(
        columns,
        (
            [
                t.name,
                t.type,
                words.shape(t.shape),
                words.shape(t.block_shape),
                words.number(t.bits_per_value),
                words.size(t.bytes),
            ]
            for t in result.tensors
        ),
    )
    summary = result.summary
    out.line(Styled(counted(summary.tensors, "tensor"), "bold"), f", {words.size(summary.bytes)}")
