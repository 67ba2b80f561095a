"""The options that describe quantization, whether from flags, keywords or JSON."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, TypeVar, get_args

import numpy as np

from qtool.arrays import Array, InMemory
from qtool.arrays.boxes import checked_shape
from qtool.errors import QtoolError, blame, suggest
from qtool.jsontext import parse_object, read_object
from qtool.kernels.dtypes import INTEGERS, OUTPUT_FLOATS
from qtool.kernels.operands import Rounding, Shape
from qtool.schemes.types import PLAIN_TYPES, SCALED_TYPES, TYPES, type_name
from qtool.storage.opening import locate

#: JSON as users give it: a file name, the text itself, or the parsed object.
JsonSource = str | os.PathLike[str] | Mapping[str, Mapping[str, Any]]

METHODS = ("minmax", "mse")

_BLOCK_KEYS = ("per_tensor", "axis", "group_size", "block_shape")
#: Keys that describe codes, keys that describe a source, and keys that describe an output.
CODE_KEYS = ("type", *_BLOCK_KEYS, "scale", "zero_point")
SOURCE_KEYS = (*CODE_KEYS, "like", "shape", "permute")
OUTPUT_KEYS = (*CODE_KEYS, "like", "symmetric", "asymmetric", "rounding", "method", "scale_dtype")


@dataclass(frozen=True, eq=False)
class Settings:
    """What was said about a tensor; None is "not said"."""

    type: str | None = None
    per_tensor: bool | None = None
    axis: int | None = None
    group_size: int | None = None
    block_shape: Shape | None = None
    scale: Array | str | None = None  # text names a stored tensor
    zero_point: Array | str | None = None
    symmetric: bool | None = None
    rounding: Rounding | None = None
    method: str | None = None
    scale_dtype: str | None = None
    like: Any = None
    shape: Shape | None = None
    permute: Shape | None = None

    @classmethod
    def parse(cls, options: Mapping[str, Any], keys: tuple[str, ...]) -> "Settings":
        """Check and normalise options, of which only `keys` are allowed."""
        given = {}
        for key, value in options.items():
            if key not in keys:
                known = f"the options here are {', '.join(keys)}"
                raise QtoolError(
                    "usage", f"unknown option '{key}'{suggest(str(key), keys)}; {known}"
                )
            if value is not None:
                given[key] = _parse_value(key, value, of_source="shape" in keys)
        if "asymmetric" in given:
            asymmetric = given.pop("asymmetric")
            if given.setdefault("symmetric", not asymmetric) == asymmetric:
                raise QtoolError("usage", "--symmetric and --asymmetric contradict each other")
        if given.get("per_tensor") is False:
            del given["per_tensor"]
        blocks = [key for key in _BLOCK_KEYS if key in given]
        if len(blocks) > 1 and blocks != ["axis", "group_size"]:
            raise QtoolError("usage", f"{' and '.join(map(flag, blocks))} cannot be combined")
        return cls(**given)

    @property
    def has_blocks(self) -> bool:
        return any(getattr(self, key) is not None for key in _BLOCK_KEYS)

    def said(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    def over(self, base: "Settings") -> "Settings":
        """These settings, with `base` filling the gaps. The block options count as one."""
        if self is NO_SETTINGS:
            return base
        cleared: dict[str, Any] = dict.fromkeys(_BLOCK_KEYS if self.has_blocks else ())
        return replace(base, **cleared | self.said())


NO_SETTINGS = Settings()
#: The rule `{"type": "keep"}`, which leaves a tensor as the source has it.
KEEP = Settings(type="keep")


class Rules:
    """Settings by glob, as in `--rules` and `--params`. The first match wins."""

    def __init__(self, entries: Mapping[str, Settings] | None = None, option: str = "") -> None:
        self.entries = dict(entries or {})
        self.option = option
        self._order = {glob: position for position, glob in enumerate(self.entries)}
        self._patterns = [glob for glob in self.entries if is_pattern(glob)]

    @classmethod
    def parse(cls, document: Mapping[str, Any], option: str, keys: tuple[str, ...]) -> "Rules":
        entries = {}
        for glob, options in document.items():
            with blame(f"{option}, at '{glob}'"):
                if not isinstance(glob, str) or not isinstance(options, Mapping):
                    example = '{"*.weight": {"type": "int8"}}'
                    raise QtoolError("usage", f"expected globs with settings, as in {example}")
                keeps = option == "--rules" and options == KEEP.said()
                entries[glob] = KEEP if keeps else Settings.parse(options, keys)
        return cls(entries, option)

    def glob_for(self, *names: str) -> str | None:
        """The first glob that matches any of one tensor's names."""
        found = [name for name in names if name in self.entries]
        found += [glob for glob in self._patterns for name in names if fnmatchcase(name, glob)]
        return min(found, key=self._order.__getitem__, default=None)

    def get(self, *names: str) -> Settings:
        glob = self.glob_for(*names) if self.entries else None
        return NO_SETTINGS if glob is None else self.entries[glob]

    def require_matches(self, names: Iterable[str]) -> None:
        known = dict.fromkeys(names) if self.entries else {}
        for glob in self.entries:
            if glob not in known:
                matching(glob, known, self.option)


def is_pattern(glob: str) -> bool:
    return any(character in glob for character in "*?[")


def matching(glob: str, names: Collection[str], option: str) -> list[str]:
    """The names that a glob matches, or that it spells out. None at all is an error."""
    if not is_pattern(glob) and glob in names:
        return [glob]
    found = [name for name in names if name == glob or fnmatchcase(name, glob)]
    if not found:
        inside = any(fnmatchcase(name, f"*{glob}*") for name in names)
        hint = f" (globs match whole names: try '*{glob}*')" if inside else suggest(glob, names)
        raise QtoolError("no_match", f"{option} '{glob}' matches no tensor{hint}")
    return found


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


Choice = TypeVar("Choice", bound=str)


def choice(key: str, value: object, choices: Iterable[Choice]) -> Choice:
    """One of a few words, in any letter case and with either dashes or underscores."""
    spellings = {word.replace("-", "_"): word for word in choices}
    text = str(value).strip().lower().replace("-", "_")
    if text not in spellings:
        words = list(spellings.values())
        raise QtoolError(
            "usage",
            f"{key} cannot be '{value}'{suggest(text, words)}; choose from {', '.join(words)}",
        )
    return spellings[text]


def load_json(source: JsonSource | None, option: str) -> Mapping[str, Any]:
    if source is None or isinstance(source, Mapping):
        return source or {}
    if isinstance(source, str) and source.lstrip()[:1] in "{[" and not os.path.exists(source):
        return parse_object(source, option, "usage")
    if not isinstance(source, str | os.PathLike):
        raise QtoolError("usage", f"{option} must be JSON text, a file name or a mapping")
    return read_object(locate(source), "usage")


def _parse_value(key: str, value: Any, of_source: bool) -> Any:
    if key == "type":
        stored_only = tuple(t for t in (*INTEGERS, "float64") if of_source and t not in TYPES)
        return type_name(
            value, (*(SCALED_TYPES if of_source else TYPES), *PLAIN_TYPES, *stored_only)
        )
    if key in ("scale", "zero_point"):
        return _numbers(key, value, may_name=of_source)
    return _PARSERS[key](key, value)


def _numbers(key: str, value: Any, may_name: bool) -> Array | str:
    try:
        items = value.split(",") if isinstance(value, str) and "," in value else value
        numbers = np.asarray(items, np.float64)
    except (TypeError, ValueError, OverflowError):
        if may_name and isinstance(value, str):
            return value
        numbers = None
    if numbers is None or isinstance(value, bool):
        raise QtoolError(
            "usage", f"{flag(key)} takes a number or a list of them, not {value!r:.60}"
        )
    if key == "zero_point":
        return InMemory(numbers)
    # Fitted scales can be negative, so arrays of them pass. A typed minus is a slip.
    if not isinstance(value, np.ndarray) and not may_name and (numbers < 0).any():
        raise QtoolError("bad_scale", f"a scale must be positive, not {numbers.min():g}")
    with np.errstate(over="ignore", under="ignore"):
        scale = numbers.astype(np.float32)
    if (unusable := ~np.isfinite(scale) | ((scale == 0) & (numbers != 0))).any():
        raise QtoolError(
            "bad_scale", f"scale {numbers[unusable].flat[0]:g} is not a usable float32"
        )
    return InMemory(scale)


def _boolean(key: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise QtoolError("usage", f"{key} must be true or false, not {value!r:.60}")
    return bool(value)


def whole_number(key: str, value: Any, lowest: int | None = None) -> int:
    try:
        number = int(value)
        exact = not isinstance(value, bool) and (isinstance(value, str) or number == value)
    except (TypeError, ValueError, OverflowError):
        number, exact = 0, False
    if not exact or (lowest is not None and number < lowest):
        least = "" if lowest is None else f" from {lowest} up"
        raise QtoolError("usage", f"{key} takes whole numbers{least}, not {value!r:.60}")
    return number


def _whole_numbers(key: str, value: Any, lowest: int | None) -> Shape:
    if isinstance(value, str):
        value = value.replace("x", ",").split(",")
    items = value if isinstance(value, Iterable) else [value]
    return tuple(whole_number(key, item, lowest) for item in items)


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "per_tensor": _boolean,
    "symmetric": _boolean,
    "asymmetric": _boolean,
    "axis": lambda key, value: whole_number(flag(key), value),
    "group_size": lambda key, value: whole_number(flag(key), value, 1),
    "block_shape": lambda key, value: _whole_numbers(flag(key), value, 1),
    "rounding": lambda key, value: choice(flag(key), value, get_args(Rounding)),
    "method": lambda key, value: choice(flag(key), value, METHODS),
    "scale_dtype": lambda key, value: type_name(value, OUTPUT_FLOATS, flag(key)),
    "like": lambda key, value: value,
    "shape": lambda key, value: checked_shape(_whole_numbers(key, value, 0)),
    "permute": lambda key, value: _whole_numbers(key, value, None),
}
