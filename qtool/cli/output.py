"""Printing: JSON, tables and messages, for a terminal or for a pipe."""

import json
import os
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO, TypeVar

from qtool.errors import QtoolError, reader_has_gone

if TYPE_CHECKING:
    from rich.console import Console

COLOURS = {"error": "red", "warning": "yellow", "note": "cyan", "ok": "green"}

_LEAST_NAME, _USUAL_NAME = 24, 50


class Styled(NamedTuple):
    """Text with a rich style such as 'bold red', which only a terminal shows."""

    text: str
    style: str


Cell = str | Styled
Item = TypeVar("Item")


class Column(NamedTuple):
    title: str
    right: bool = False  # aligned as numbers are
    wrap: bool = False  # may be folded onto more lines in a narrow terminal
    spare: int = 0  # above 0: left out, the highest first, of a table too wide for the terminal
    elide: bool = False  # loses its middle in a narrow terminal, rather than being folded


def printable(text: str) -> str:
    """Text that cannot move the cursor, end the line or reorder it: such characters are escaped."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def elided(text: str, limit: int) -> str:
    """Text without its middle, if it is longer than the limit."""
    if len(text) <= limit:
        return text
    head = limit // 3
    return f"{text[:head]}\N{HORIZONTAL ELLIPSIS}{text[head + 1 - limit :]}"


def _wrapped(text: str, width: int, hanging: int = 0) -> list[str]:
    """Lines, of which all but the first leave room for an indent. A path or a name stays whole."""
    if len(text) <= width:
        return [text]
    first, *others = textwrap.wrap(
        text, width, subsequent_indent=" " * hanging, break_long_words=False, break_on_hyphens=False
    ) or [""]
    return [first, *(line[hanging:] for line in others)]


class Printer:
    """Writes to one stream. Whatever it is given is shown as text, never obeyed as markup."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.is_terminal = stream.isatty()
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")

    @cached_property
    def console(self) -> "Console":
        from rich.console import Console

        return Console(file=self.stream, markup=False, emoji=False, highlight=False)

    @property
    def width(self) -> int:
        """Characters that fit on a line. A pipe has no limit."""
        return self.console.width if self.is_terminal else sys.maxsize

    def line(self, *cells: Cell) -> None:
        """A terminal gets it broken between words, and a pipe as one line."""
        text = "".join(map(_plain, cells))
        if not self.is_terminal:
            self._write(text + "\n")
            return
        from rich.text import Text

        styled, start = Text.assemble(*map(_rich, cells)), 0
        for number, part in enumerate(_wrapped(text, self.width, hanging=2)):
            start = text.index(part, start)
            margin, words = "  " * bool(number), styled[start : start + len(part)]
            self.console.print(margin, words, sep="", soft_wrap=True)
            start += len(part)

    def indented(self, text: str, indent: int = 2) -> None:
        """A sentence under a heading, which a terminal breaks between words."""
        margin, width = " " * indent, max(self.width, indent + 20)
        lines = _wrapped(printable(text), width - indent)
        self._write("".join(f"{margin}{line}\n" for line in lines))

    def table(self, columns: Sequence[Column], rows: Iterable[Sequence[Cell]]) -> None:
        """Aligned columns. In a pipe each row is one line, however long."""
        rows = iter(rows)
        # rich takes a millisecond a row, so a long list goes out plain, as it does in a pipe.
        first = list(islice(rows, 1001))
        titles = [column.title for column in columns]
        # Rows are kept as one string each, which takes a third of the memory.
        lines: list[str] = []
        widths = [0] * len(columns)
        for batch in _batched(chain([titles], first, rows)):
            texts = [
                [cell if isinstance(cell, str) else cell.text for cell in row] for row in batch
            ]
            if not "".join(chain(*texts)).isprintable():
                texts = [list(map(printable, row)) for row in texts]
            longest = (max(map(len, cells)) for cells in zip(*texts, strict=True))
            widths = list(map(max, widths, longest))
            lines += map("\n".join, texts)
        if self.is_terminal and len(first) <= 1000:
            self._rich_table(columns, first, widths)
            return
        pads = (
            f"{{:{'>' if c.right else '<'}{n or ''}}}" for c, n in zip(columns, widths, strict=True)
        )
        padded = "  ".join(pads).format
        for part in _batched(lines):
            self._write("".join([padded(*line.split("\n")).rstrip() + "\n" for line in part]))

    def _rich_table(
        self, columns: Sequence[Column], rows: list[Sequence[Cell]], widths: list[int]
    ) -> None:
        from rich.table import Table

        kept, excess = _fitting(columns, widths, self.width)
        limits = {at: max(_LEAST_NAME, widths[at] - excess) for at in kept if columns[at].elide}
        table = Table(box=None, pad_edge=False, header_style="bold")
        for column, width in ((columns[at], widths[at]) for at in kept):
            table.add_column(
                _rich(column.title),
                justify="right" if column.right else "left",
                overflow="fold",
                no_wrap=not column.wrap,
                min_width=None if column.wrap else width,
            )
        for row in rows:
            table.add_row(*(_rich(row[at], limits.get(at)) for at in kept))
        self.console.print(table)
        if titles := [column.title for at, column in enumerate(columns) if at not in kept]:
            self.line(Styled(f"No room for {', '.join(titles)}; a pipe gets every column", "dim"))

    def json(self, document: dict[str, Any]) -> None:
        if self.is_terminal and len(document.get("tensors", ())) <= 1000:
            self._write(json.dumps(document, allow_nan=False, indent=2) + "\n")
            return
        # Long lists go out bit by bit, since their text would double the memory in use.
        dumps = json.JSONEncoder(allow_nan=False).encode
        for position, (key, value) in enumerate(document.items()):
            opening = f"{', ' if position else '{'}{dumps(key)}: "
            if isinstance(value, list) and value:
                for number, part in enumerate(_batched(value)):
                    self._write((", " if number else f"{opening}[") + dumps(part)[1:-1])
                self._write("]")
            else:
                self._write(opening + dumps(value))
        self._write("}\n")

    def message(self, severity: str, text: str) -> None:
        label, style = f"{severity}:", f"bold {COLOURS[severity]}"
        plain = os.environ.get("NO_COLOR")
        self.line("qtool: ", label if plain else Styled(label, style), f" {text}")

    def _write(self, text: str) -> None:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError as error:
            if not reader_has_gone(error):
                raise
            silence(self.stream)  # it has seen enough, as `head` has


def silence(stream: TextIO) -> None:
    """Send the rest of a closed pipe's output nowhere, so that the exit does not complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _batched(items: Iterable[Item]) -> Iterator[list[Item]]:
    items = iter(items)
    return iter(lambda: list(islice(items, 1000)), [])


def _plain(cell: Cell) -> str:
    return printable(cell if isinstance(cell, str) else cell.text)


def _fitting(columns: Sequence[Column], widths: list[int], room: int) -> tuple[list[int], int]:
    """The columns to keep, and by how much they are still too wide."""
    kept = list(range(len(columns)))
    # No column gives way to a name so long that it would not fit anyway.
    needs = [min(n, _USUAL_NAME) if c.wrap else n for c, n in zip(columns, widths, strict=True)]
    for at in sorted(kept, key=lambda at: (-columns[at].spare, -at)):
        if columns[at].spare and sum(needs[each] + 2 for each in kept) - 2 > room:
            kept.remove(at)
    return kept, sum(widths[at] + 2 for at in kept) - 2 - room


def _rich(cell: Cell, limit: int | None = None) -> Any:
    from rich.text import Text

    text = elided(_plain(cell), limit) if limit else _plain(cell)
    return Text(text, style=cell.style if isinstance(cell, Styled) else "")


#: Set once a command knows that standard output carries its data.
stdout_is_data = False


def results() -> Printer:
    return Printer(sys.stderr if stdout_is_data else sys.stdout)


def print_failure(error: QtoolError, as_json: bool) -> None:
    if as_json:
        results().json({"ok": False, "error": {"code": error.code, "message": error.message}})
    if not (as_json and stdout_is_data):
        Printer(sys.stderr).message("error", error.message)
