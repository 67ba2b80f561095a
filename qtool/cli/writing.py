"""What the commands that write have in common: their options, and their closing line."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import click

from qtool.cli import common, output, words
from qtool.cli.folding import Row, fold
from qtool.cli.output import Cell, Column, Printer, Styled
from qtool.errors import counted

if TYPE_CHECKING:
    from qtool.results.records import Record, Result

destination_options = common.together(
    click.option(
        "--max-shard-size", metavar="SIZE", help="Split a folder or a GGUF file, as in 5GB."
    ),
    click.option("--dry-run", is_flag=True, help="Check and report, but write nothing."),
)

layout_option = click.option(
    "--layout",
    metavar="NAME",
    help="How codes are stored: qtool, compressed-tensors, block-fp8, mlx or comfyui.",
)

activations_option = click.option(
    "--activations",
    metavar="T",
    help="Have compressed-tensors' loaders quantize activations too: fp8, int8 or nvfp4.",
)

gguf_options = common.together(
    click.option(
        "--set",
        metavar="KEY=VALUE",
        multiple=True,
        help="Set a key of a GGUF file. Also KEY=TYPE:VALUE and KEY=@FILE.",
    ),
    click.option("--unset", metavar="KEY", multiple=True, help="Remove a key of a GGUF file."),
    click.option("--no-vision", is_flag=True, help="Leave out the vision tower's mmproj file."),
)


def code_options(type_help: str) -> common.Decorator[Any]:
    """The options that say what codes mean, whether they describe a source or an output."""
    return common.together(
        click.option("--type", metavar="T", help=type_help),
        click.option("--per-tensor", is_flag=True, default=None, help="One scale for the tensor."),
        click.option("--axis", metavar="N", type=int, help="One scale per index of this axis."),
        click.option(
            "--group-size",
            metavar="G",
            type=int,
            help="One scale per G values along --axis, by default the last.",
        ),
        click.option("--block-shape", metavar="R,C", help="One scale per tile."),
        click.option("--scale", metavar="S", help="The scale, or a list with commas."),
        click.option("--zero-point", metavar="Z", help="The zero point, or a list with commas."),
    )


fitting_options = common.together(
    click.option("--symmetric", is_flag=True, default=None, help="Fit no zero point."),
    click.option("--asymmetric", is_flag=True, default=None, help="Fit a zero point."),
    click.option("--rounding", metavar="MODE", help="half_even, half_away or to_zero."),
    click.option(
        "--method",
        metavar="NAME",
        help="How scales are fitted: minmax or mse.  [default: mse for integers below 8 bits]",
    ),
    click.option(
        "--scale-dtype",
        metavar="D",
        help="How fitted scales are stored.  [default: bfloat16 below 8 bits, else float32]",
    ),
    click.option(
        "--like", metavar="SRC::NAME", help="Take type and parameters from a tensor or activation."
    ),
)


def perform(
    function: Callable[..., "Result"],
    headline: Callable[["Result"], str],
    options: dict[str, Any],
    table: Callable[["Result", Printer], None] | None = None,
) -> int:
    """Run a command that writes. Without a `table` of its own, it lists tensors on a dry run."""
    from qtool.checkpoints.writing.destination import is_stdout

    output.stdout_is_data = is_stdout(options["dst"])
    name = "stdout" if output.stdout_is_data else options["dst"]

    def render(result: "Result", out: Printer) -> None:
        summary = result.summary
        if table or summary.dry_run:
            (table or list_tensors)(result, out)
        shards = f" in {counted(summary.files, 'shard')}" if summary.files > 1 else ""
        out.line(
            Styled("Would write " if summary.dry_run else "Wrote ", "bold"),
            f"{name}: {words.size(summary.total_bytes)}{shards}, {headline(result)}",
        )

    return common.perform(function, render, options)


TENSOR_COLUMNS = (
    Column("name", wrap=True),
    Column("type"),
    Column("shape", spare=1),
    Column("blocks", spare=2),
    Column("size", right=True),
)


def tensor_cells(entry: Any) -> list[str]:
    blocks = entry["block_shape"]
    sizes = _sizes(
        tuple(entry["shape"]), blocks if blocks is None else tuple(blocks), entry["bytes"]
    )
    return [entry["name"], entry["type"], *sizes]


@lru_cache(256)
def _sizes(shape: tuple[int, ...], blocks: tuple[int, ...] | None, nbytes: int) -> tuple[str, ...]:
    return words.shape(shape), words.shape(blocks), words.size(nbytes)


def list_tensors(
    result: "Result",
    out: Printer,
    more: Mapping[Column, Callable[[Sequence["Record"]], str]] | None = None,
) -> None:
    """Each tensor as it is written. A terminal gets like layers folded into one row.

    `more` has further columns, each with what it says of a row's tensors.
    """
    tensors, more = result.tensors, more or {}
    if not out.is_terminal:
        cells = ([*tensor_cells(t), *(cell([t]) for cell in more.values())] for t in tensors)
        out.table([*TENSOR_COLUMNS, *more], cells)
        return

    def folded_cells(row: Row) -> list[Cell]:
        if not row.tensors:
            return [Styled(row.label, "bold"), *[""] * (len(TENSOR_COLUMNS) + len(more) - 1)]
        shapes = row.shared_shape("shape"), row.shared_shape("block_shape")
        size = words.size(sum(tensor.bytes for tensor in row.tensors))
        extras = (cell(row.tensors) for cell in more.values())
        return [row.label, row.tensors[0].type, *shapes, size, *extras]

    rows = fold(tensors)
    out.table([*TENSOR_COLUMNS, *more], map(folded_cells, rows))
    if hidden := len(tensors) - sum(len(row.tensors) for row in rows):
        out.line(Styled(f"and {counted(hidden, 'smaller tensor')}; a pipe gets them all", "dim"))
