"""`qtool show`."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from qtool.cli import common, words
from qtool.cli.output import Cell, Printer, Styled
from qtool.errors import counted

if TYPE_CHECKING:
    from qtool.inspection.slices import Selection
    from qtool.results.records import Record, Result

_PARAMETERS = ("scale", "zero_point", "bias")
_HEIGHT = 6
_EIGHTHS = " ▁▂▃▄▅▆▇█"
_ASCII_EIGHTHS = " ....::##"


@click.command("show")
@common.path_argument("src")
@click.option(
    "--slice", metavar="SLICE", help="The part to print, as in Python.  [default: 0:4,0:6]"
)
@common.base_option
@common.params_option()
@common.everywhere
def command(**options: Any) -> int:
    """Look at one tensor: codes, scales, values, histogram.

    SRC is FILE::NAME, or just FILE if that holds one tensor. The statistics and the histogram
    are of the whole tensor, whatever the slice.

    \b
    Example:
      qtool show samples/int8.safetensors::embed.weight --slice 0:2,-4:
    """
    from qtool.commands.show import show

    return common.perform(show, render, options, report_is_the_point=True)


def render(result: "Result", out: Printer) -> None:
    from qtool.inspection.slices import parse_slice

    [tensor] = result.tensors
    out.line(Styled(tensor.name, "bold"))
    out.line(Styled(tensor.type, "cyan"), ", ", ", ".join(_facts(tensor)))
    if tensor.block_shape is not None and tensor.codes is None:
        out.line(
            Styled("This type packs its codes and scales together, so only values follow.", "dim")
        )
    shape = (*tensor.shape, 2) if tensor.type.startswith("complex") else tuple(tensor.shape)
    selection, singly = parse_slice(tensor.slice, shape), [1] * len(shape)
    sections: list[tuple[str, list[int], Callable[[Any], str]]] = [
        ("codes", singly, "{:#04x}".format if "f" in tensor.type else str),
        *((key, tensor.scale_block_shape, partial(words.value, digits=7)) for key in _PARAMETERS),
        ("values", singly, words.value),
    ]
    for key, block_shape, spell in sections:
        is_nan = key == "values" or (key == "scale" and block_shape is not None)
        if tensor[key] is not None or is_nan:
            out.line()
            grid = _Grid(selection, shape, block_shape, spell)
            grid.print(out, key.replace("_", " "), tensor[key])
    if tensor.min != tensor.max:
        out.line()
        _print_histogram(out, tensor.histogram)
    out.line()
    _print_statistics(out, tensor, math.prod(shape))


def _facts(tensor: "Record") -> Iterator[str]:
    yield words.shape(tensor.shape)
    if tensor.block_shape == tensor.shape:
        yield "one scale"
    elif tensor.block_shape is not None:
        yield f"blocks of {words.shape(tensor.block_shape)}"
    if tensor.layout:
        yield f"layout {tensor.layout}"
    yield words.size(tensor.bytes)
    if tensor.block_shape is not None and tensor.bits_per_value:
        yield f"{tensor.bits_per_value:.3g} bits per value"


class _Grid:
    """Prints nested lists with one entry per block, labelled with the positions they cover."""

    def __init__(
        self,
        selection: "Selection",
        shape: tuple[int, ...],
        block_shape: list[int],
        spell: Callable[[Any], str],
    ) -> None:
        from qtool.inspection.slices import blocks_of

        self.spell = spell
        self.kept = [isinstance(part, range) for part in selection]
        self.labels = [
            [f"{at * b}:{min(at * b + b, n)}" if b > 1 else str(at) for at in blocks_of(part, b)]
            for part, n, b in zip(selection, shape, block_shape, strict=True)
        ]

    def print(self, out: Printer, title: str, nested: Any) -> None:
        flat = [nested]
        for _ in range(sum(self.kept)):
            flat = list(itertools.chain.from_iterable(flat))
        cells = [self._cell(item) for item in flat]
        if len(cells) <= 1:
            out.line(Styled(title, "bold"), "  ", cells[0] if cells else "none in this slice")
            return
        *outer, columns = self.labels
        # A column of entries, such as one scale for each row, takes less room lying down.
        if len(columns) == 1 and len(outer[-1]) == len(cells):
            titles = [",".join(at) for at in itertools.product(*self.labels)]
            self._print_rows(out, title, titles, [""], cells)
        else:
            rows = [",".join(at) for at in itertools.product(*outer)]
            self._print_rows(out, title, columns, rows, cells)

    def _cell(self, item: Any) -> Styled:
        if item is None or isinstance(item, str):
            return Styled(item or "nan", "bold red")
        return Styled(self.spell(item), "")

    def _print_rows(
        self, out: Printer, title: str, columns: list[str], rows: list[str], cells: list[Styled]
    ) -> None:
        """Columns that do not fit the terminal continue below."""
        margin = max(map(len, [title, *rows]))
        width = 1 + max(map(len, [*columns, *(cell.text for cell in cells)]))
        width += margin + (width + 1) * len(columns) <= out.width
        fitting = max(1, (out.width - margin) // width)
        for start in range(0, len(columns), fitting):
            shown = columns[start : start + fitting]
            heading = "".join(label.rjust(width) for label in shown)
            out.line(Styled(("" if start else title).ljust(margin), "bold"), Styled(heading, "dim"))
            for row, label in enumerate(rows):
                first = row * len(columns) + start
                line = [Styled(t.rjust(width), s) for t, s in cells[first : first + len(shown)]]
                out.line(Styled(label.rjust(margin), "dim"), *line)


def _print_histogram(out: Printer, histogram: "Record") -> None:
    """Columns of blocks. A bin that holds anything shows, however little, so outliers do."""
    counts, peak = histogram.counts, max(histogram.counts)
    is_unicode = (out.stream.encoding or "utf").lower().startswith("utf")
    marks, thick = _EIGHTHS if is_unicode else _ASCII_EIGHTHS, min(8, 64 // len(counts))
    heights = [math.ceil(8 * _HEIGHT * count / peak) for count in counts]
    top = words.share(peak, sum(counts))
    for level in reversed(range(_HEIGHT)):
        bars = "".join(marks[max(0, min(8, height - 8 * level))] * thick for height in heights)
        label = top if level == _HEIGHT - 1 else ""
        out.line(Styled(label.rjust(6), "dim"), "  ", Styled(bars.rstrip(), "cyan"))
    low, high, width = words.value(histogram.low), words.value(histogram.high), thick * len(counts)
    axis = low.ljust(width - len(high) - 1)
    if histogram.low < 0 < histogram.high:
        zero = int(width / (1 - histogram.high / histogram.low))
        if len(low) < zero < len(axis):
            axis = f"{axis[:zero]}0{axis[zero + 1 :]}"
    out.line(" " * 8, Styled(f"{axis} {high}", "dim"))


def _print_statistics(out: Printer, tensor: "Record", size: int) -> None:
    cells: list[Cell] = []
    for key in ("min", "max", "mean", "std"):
        cells += [Styled(f"{key} ", "dim"), words.value(tensor[key]), "  "]
    out.line(*cells, Styled("zeros ", "dim"), words.share(tensor.zeros, size))
    for count, what, colour in (
        (tensor.nans, "NaN", "red"),
        (tensor.infinities, "infinite", "yellow"),
    ):
        if count:
            out.line(Styled(counted(count, f"{what} value"), f"bold {colour}"))
