"""Numbers and shapes as people read them. None of these has a space, so `awk` can split rows."""

from collections.abc import Mapping, Sequence
from typing import Any


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.0f}B" if unit == "B" else f"{nbytes:.3g}{unit}"
        nbytes /= 1000
    return f"{nbytes:.3g}TB"


def shape(sizes: Sequence[int | None] | None) -> str:
    if sizes is None:
        return "-"
    return "x".join("?" if n is None else str(n) for n in sizes) or "scalar"


def number(value: float | None, spec: str = ".4g") -> str:
    return "-" if value is None else format(value, spec)


def label(entry: Mapping[str, Any]) -> str:
    """A tensor's name, and its node's where that tells more."""
    return f"{entry['name']} ({entry['node']})" if entry.get("node") else str(entry["name"])


def decibels(sqnr_db: float | None) -> str:
    return "exact" if sqnr_db == 999 else number(sqnr_db, ".1f")


def count(values: float) -> str:
    """'576', '135M'."""
    for unit in ("", "k", "M", "B"):
        if values < 999.5:
            return f"{values:.3g}{unit}"
        values /= 1000
    return f"{values:.3g}T"


def value(number: float | None, digits: int = 4) -> str:
    """An element of a tensor. Integers are never rounded."""
    if number is None:
        return "-"
    return str(number) if isinstance(number, int) else f"{number:.{digits}g}"


def share(part: int | None, whole: int) -> str:
    """A percentage that says 0% and 100% only when they are exact."""
    if part is None or not whole:
        return "-"
    if part in (0, whole):
        return "100%" if part else "0%"
    percent = 100 * part / whole
    return "<0.1%" if percent < 0.1 else ">99.9%" if percent > 99.9 else f"{percent:.1f}%"
