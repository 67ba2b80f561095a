"""Values from configs and JSON markers, which strangers wrote, so may be anything at all."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from qtool.arrays.boxes import MAX_RANK, MAX_VALUES
from qtool.errors import QtoolError
from qtool.jsontext import Json
from qtool.kernels.operands import Shape

Value = TypeVar("Value")

_KINDS = {bool: "true or false", str: "text", dict: "an object", list: "a list"}


@dataclass(frozen=True)
class Declared:
    """A JSON object, and what errors call it. A key that is null counts as missing."""

    values: Json
    source: str

    def get(self, key: str, kind: type[Value]) -> Value | None:
        value = self.values.get(key)
        if value is None or type(value) is kind:
            return value
        raise self.wrong(key, _KINDS[kind])

    def word(self, key: str) -> str:
        """Text in lower case; '' if it is missing."""
        return (self.get(key, str) or "").lower()

    def section(self, key: str) -> "Declared":
        return Declared(self.get(key, dict) or {}, self.source)

    def count(self, key: str) -> int | None:
        value = self.values.get(key)
        if value is None or _is_count(value):
            return value
        raise self.wrong(key, "a whole number above 0")

    def group_size(self, key: str = "group_size") -> int | None:
        """As `count`, where -1 stands for a group as long as any row."""
        return MAX_VALUES if self.values.get(key) == -1 else self.count(key)

    def counts(self, key: str, length: int | None = None) -> Shape | None:
        value = self.get(key, list)
        if value is None:
            return None
        if (
            not all(map(_is_count, value))
            or len(value) > MAX_RANK
            or length not in (None, len(value))
        ):
            raise self.wrong(key, f"{length or 'a few'} whole numbers above 0")
        return tuple(value)

    def texts(self, key: str) -> list[str]:
        value = self.get(key, list) or []
        if not all(isinstance(item, str) for item in value):
            raise self.wrong(key, "a list of names")
        return value

    def wrong(self, key: str, expected: str) -> QtoolError:
        found = f"{self.values.get(key)!r:.60}"
        return QtoolError("damaged", f"`{key}` in {self.source} must be {expected}, not {found}")

    def unsupported(self, key: str, readable: str) -> QtoolError:
        return QtoolError(
            "unsupported",
            f"{self.source} has {key} {self.values.get(key)!r:.60}, which qtool does not read; "
            f"it reads {readable}",
        )


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 < value <= MAX_VALUES


class Patterns:
    """Regular expressions, any of which may match the start of a layer's name."""

    #: Matching cannot be interrupted, so repeats that nest or pile up are not tried at all.
    _SLOW = re.compile(r"\([^()]*[*+|})][^()]*\)[*+{]|(?:[*+}][^*+}|]*){8}")

    def __init__(self, patterns: Iterable[str], source: str) -> None:
        self._compiled, joinable = [], []
        for pattern in patterns:
            try:
                if len(pattern) > 1 << 16 or self._SLOW.search(pattern):
                    raise re.error("it could take hours to match")
                self._compiled.append(re.compile(pattern))
            except (re.error, RecursionError, OverflowError, Warning) as error:
                message = f"the pattern {pattern!r:.80} in {source} is unusable: {error}"
                raise QtoolError("damaged", message) from None
            # One search is far quicker than many, but flags and references do not survive joining.
            if not re.search(r"\(\?|\\\d", pattern):
                joinable.append(self._compiled.pop().pattern)
        if joinable:
            self._compiled.append(re.compile("|".join(joinable)))

    def match(self, name: str) -> bool:
        return any(pattern.match(name) for pattern in self._compiled)
