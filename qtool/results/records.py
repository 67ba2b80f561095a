"""What commands return: the object that `--json` prints."""

import math
from collections.abc import Iterable
from typing import Any

from qtool.errors import Finding, NoSuchTensor, suggest

SQNR_LIMIT = 999.0


class Record(dict[str, Any]):
    """A JSON object whose keys are attributes too: `result.summary.sqnr_db`."""

    __slots__ = ()

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(f"no '{key}' here; the keys are {', '.join(self)}")
        return self[key]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]


class Rows(list[Record]):
    """A list of records, which also finds one by its name: `result.tensors["lm_head.weight"]`."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        if found := next((row for row in self if row.get("name") == key), None):
            return found
        names = (row.get("name", "") for row in self)
        raise NoSuchTensor("no_match", f"there is no tensor '{key}'{suggest(key, names)}")

    def __contains__(self, key: object) -> bool:
        return any(row is key or key in (row, row.get("name", row)) for row in self)

    def _repr_html_(self) -> str:
        from qtool.results.notebook import table

        return table(self)


class Result(Record):
    """The outcome of a command, with at least `ok`, `summary` and `tensors`. True when `ok`."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return bool(self["ok"])

    def _repr_html_(self) -> str:
        from qtool.results.notebook import page

        return page(self)

    def __repr__(self) -> str:
        facts = [
            f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}"
            for key, value in self["summary"].items()
            if isinstance(value, str | int | float)
        ]
        faults = [
            f"\n  {entry.get('name', 'file')!r}: {finding['message']}"
            for entry in (self, *self["tensors"])
            for finding in entry.get("findings", ())
            if finding["severity"] == "error"
        ]
        more = f"\n  and {len(faults) - 5:,} more" if len(faults) > 5 else ""
        return (
            f"<Result {'ok' if self else 'FAILED'}: {', '.join(facts)}{''.join(faults[:5])}{more}>"
        )


def records(findings: Iterable[Finding]) -> list[Record]:
    return [Record(finding._asdict()) for finding in findings]


def finite(value: float | None) -> float | None:
    """A number as strict JSON allows it: null if it is not finite."""
    return float(value) if value is not None and math.isfinite(value) else None


def sqnr_db(signal: float, noise: float) -> float:
    """`10 log10(signal / noise)`, limited so that equal tensors still give a number."""
    if noise == 0:
        return SQNR_LIMIT
    if signal == 0 or not math.isfinite(noise):
        return -SQNR_LIMIT
    return max(-SQNR_LIMIT, min(SQNR_LIMIT, 10 * (math.log10(signal) - math.log10(noise))))


def bits_per_value(nbytes: int, values: int) -> float | None:
    return 8 * nbytes / values if values else None
