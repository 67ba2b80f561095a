"""Numbers and shapes as people read them. None of these has a space, so `awk` can split rows."""

from collections.abc import Sequence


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


def decibels(sqnr_db: float | None) -> str:
    return "exact" if sqnr_db == 999 else number(sqnr_db, ".1f")
