"""What the terminal's table, the Markdown table and the chart all say of an `evaluate` result."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from qtool.errors import counted
from qtool.results.records import Record, Result

_SIZE_UNITS = ((10**9, "GB"), (10**6, "MB"), (10**3, "kB"))


class FigureColumn(NamedTuple):
    title: str
    key: str
    format: Callable[[float], str]

    def cell(self, entry: Record) -> str:
        value = entry.get(self.key)
        return "-" if value is None else self.format(value)


def _nats(value: float) -> str:
    return f"{value:.1e}" if 0 < value < 0.0001 else f"{value:.4f}"


_LANGUAGE_COLUMNS = (
    FigureColumn("KL", "kl", _nats),
    FigureColumn("error", "kl_error", _nats),
    FigureColumn("KL p99", "kl_p99", _nats),
    FigureColumn("same top", "same_top", "{:.1%}".format),
    FigureColumn("perplexity", "perplexity", "{:.3f}".format),
)
_EMBEDDER_COLUMNS = (
    FigureColumn("cosine", "cosine", "{:.5f}".format),
    FigureColumn("lowest", "cosine_min", "{:.5f}".format),
)


def figure_columns(entry: Record) -> tuple[FigureColumn, ...]:
    """The figures that a candidate has. The first is the one to choose by."""
    return _EMBEDDER_COLUMNS if "cosine" in entry else _LANGUAGE_COLUMNS


def loss(entry: Record) -> float | None:
    """KL, or one minus the cosine: 0 for the same model."""
    value: float | None = entry.get("kl") if entry.get("cosine") is None else 1 - entry.cosine
    return value


def has_errors(entry: Record) -> bool:
    return any(finding.severity == "error" for finding in entry.findings)


def is_beaten(entry: Record, candidates: Sequence[Record]) -> bool:
    """Whether a sound candidate is no larger and loses less."""
    rivals = (
        loss(each) for each in candidates if each.bytes <= entry.bytes and not has_errors(each)
    )
    own = loss(entry)
    return own is not None and any(rival is not None and rival < own for rival in rivals)


def largest_first(result: Result) -> list[Record]:
    return sorted(result.candidates, key=lambda entry: entry.bytes, reverse=True)


def what_was_scored(summary: Record) -> str:
    if "paragraphs" in summary:
        return f"Embedded {counted(summary.paragraphs, 'paragraph')}, {summary.tokens:,} tokens."
    windows = counted(summary.tokens // summary.context, "window")
    return f"Scored {summary.scored:,} tokens in {windows} of {summary.context:,}."


def short_names(sources: Sequence[str]) -> dict[str, str]:
    """For a page that is published: each source less its folders, unless that is ambiguous."""
    names = {source: re.split(r"[/\\]", source.rstrip("/\\"))[-1] for source in sources}
    counts = Counter(names.values())
    return {
        source: name if name and counts[name] == 1 else source for source, name in names.items()
    }


def size_unit(result: Result) -> tuple[int, str]:
    """The bytes in, and the name of, one unit that suits all the candidates."""
    smallest = min(entry.bytes for entry in result.candidates)
    return next((unit for unit in _SIZE_UNITS if smallest >= unit[0]), _SIZE_UNITS[-1])
