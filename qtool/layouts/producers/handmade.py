"""Codes with their parameters stored beside them under obvious names, or given by the user."""

import json
from collections.abc import Container
from dataclasses import replace
from functools import cached_property, partial

from qtool.arrays import Array, Unreadable
from qtool.errors import QtoolError, listing, suggest
from qtool.kernels.dtypes import FLOAT4, FLOAT8, INTEGERS, integer_bits
from qtool.layouts.guards.companions import holds_packed_words
from qtool.layouts.inventory import Decoded, Inventory
from qtool.layouts.shared.retyping import can_hold, retyped
from qtool.schemes.blocking import overrules
from qtool.schemes.given import with_parameters
from qtool.schemes.settings import NO_SETTINGS, Settings
from qtool.schemes.types import TYPES, QType

_WORDS = {"scale": ("scale", "scales"), "zero_point": ("zero_point", "zero_points", "zp", "offset")}
_SUFFIXES = {
    role: [sep + word for sep in "_./" for word in words] for role, words in _WORDS.items()
}
_ANY_SUFFIX = tuple(suffix for suffixes in _SUFFIXES.values() for suffix in suffixes)


def companions(name: str, names: Container[str]) -> dict[str, list[str]]:
    """The names among `names` that would be read as the scale or zero point of `name`."""
    return {
        role: [name + suffix for suffix in suffixes if name + suffix in names]
        for role, suffixes in _SUFFIXES.items()
    }


def owners_of(name: str) -> list[str]:
    """The names whose scale or zero point this one would be read as."""
    if not name.endswith(_ANY_SUFFIX):
        return []
    return [name.removesuffix(suffix) for suffix in _ANY_SUFFIX if name.endswith(suffix)]


def claim(inventory: Inventory) -> None:
    _Reader(inventory).claim_all()


class _Reader:
    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.any_companions = any(name.endswith(_ANY_SUFFIX) for name in inventory.arrays)
        # With no type given, a pattern means the narrow integers, not the int32 biases or ids.
        self.narrow_globs = {
            inventory.params.glob_for(name)
            for name, array in inventory.arrays.items()
            if inventory.params.entries
            and _is_codes(array.dtype)
            and integer_bits(array.dtype) < 32
        }

    def claim_all(self) -> None:
        """Owners of stored parameters go first, so that no pattern takes those for codes."""
        if (
            not self.inventory.params.entries
            and not self.any_companions
            and "scale" not in self.inventory.arrays
        ):
            return
        for stored_first in (True, False):
            for name in sorted(self.inventory.arrays, key=len):
                if name in self.inventory.arrays:
                    facts = self.facts(name)
                    parts = self.parts(name, facts)
                    if isinstance(facts.scale, str) and not parts.get("scale"):
                        facts = replace(facts, scale=None)  # a part that only other modules have
                    if any(parts.values()) or (not stored_first and _says_what_it_is(facts)):
                        self.claim(name, facts, parts)

    def facts(self, name: str) -> Settings:
        """What the user said of an array, unless a pattern caught an array it cannot mean."""
        glob = self.inventory.params.glob_for(name)
        if glob is None:
            return NO_SETTINGS
        facts, array = self.inventory.params.entries[glob], self.inventory.stored(name)
        if glob == name or isinstance(array, Unreadable):
            return facts
        if facts.type:
            return facts if can_hold(array, facts) else NO_SETTINGS
        bits = integer_bits(array.dtype)
        alone = len(self.inventory.origin) == 1  # NumPy saves a list of Python's integers as int64
        if _is_codes(array.dtype) and (alone or bits < (32 if glob in self.narrow_globs else 64)):
            return facts
        return Settings(shape=facts.shape)

    def parts(self, name: str, facts: Settings) -> dict[str, list[str]]:
        """The stored arrays that are, or might be, this one's scale and zero point."""
        arrays = self.inventory.arrays
        if not (facts.type in TYPES if facts.type else _is_codes(arrays[name].dtype)):
            return {}
        found = companions(name, arrays)
        if not found["scale"] and len(self.inventory.origin) <= 3 and name not in _WORDS:
            bare = {role: [role] for role in _WORDS if role in arrays}
            if len(self.inventory.origin) == len(bare) + 1:
                found |= bare
        for role in _WORDS:
            if isinstance(named := getattr(facts, role), str):
                found[role] = self.named(name, named, found[role])
        wide = integer_bits(arrays[name].dtype) > 16
        return {} if wide and not found["scale"] and facts.scale is None else found

    def named(self, name: str, part: str, otherwise: list[str]) -> list[str]:
        """A parameter by its whole name, or as a part of the tensor's own module."""
        sibling = f"{name.rpartition('.')[0]}.{part}"
        if part in self.inventory.origin or part not in self.last_parts:
            return [part]
        return [sibling] if sibling in self.inventory.origin else otherwise

    @cached_property
    def last_parts(self) -> set[str]:
        return {name.rpartition(".")[2] for name in self.inventory.origin}

    def claim(self, name: str, facts: Settings, parts: dict[str, list[str]]) -> None:
        stored = [name, *(part for names in parts.values() for part in names)]
        lacks_it = not parts.get("scale") or name in self.inventory.params.entries
        overridden = facts.scale is not None and not isinstance(facts.scale, str) and not lacks_it
        if _says_something(facts) and not overridden:
            self.inventory.consulted.add(name)
        self.inventory.claim(name, "handmade", stored, partial(self.build, name, facts, parts))

    def build(self, name: str, facts: Settings, parts: dict[str, list[str]]) -> Decoded:
        codes = retyped(self.inventory.stored(name), facts)
        type = facts.type or codes.dtype
        scale, zero_point = (self.parameter(name, role, facts, parts) for role in _WORDS)
        if scale is None:
            if zero_point is not None or (type in TYPES and _needs_scale(TYPES[type])):
                what = "has a zero point" if zero_point else f"is {type}"
                raise QtoolError("missing_scale", f"it {what} but has no scale; give --scale")
            return Decoded(codes, codes.dtype)
        if type not in TYPES and type not in INTEGERS:
            raise QtoolError(
                "usage", f"it is {type}, and only integers and small floats take a scale"
            )
        if facts.type is None and name.endswith("weight") and holds_packed_words(codes):
            params = json.dumps({name: {"type": type}})
            raise QtoolError(
                "unexplained",
                f"it is {type} with a scale, but its words look like packed codes, and no config "
                f"says how to read them; if each is one code, say so with --params '{params}'",
            )
        qtype = TYPES.get(type) or QType(type, type, "tensor")
        # Block options that came by a pattern are for the tensors whose file leaves them open.
        by_pattern = (
            facts.has_blocks and parts.get("scale") and name not in self.inventory.params.entries
        )
        if by_pattern and overrules(codes.shape, facts, [scale, *filter(None, [zero_point])]):
            facts = Settings(rounding=facts.rounding)
        scaled = with_parameters(codes, qtype, scale, zero_point, facts)
        return Decoded(scaled, type, rounding=facts.rounding)

    def parameter(
        self, name: str, role: str, facts: Settings, parts: dict[str, list[str]]
    ) -> Array | None:
        """The file's own, unless the user gave one for this very tensor."""
        given, names = getattr(facts, role), parts.get(role, [])
        if isinstance(given, Array) and (not names or name in self.inventory.params.entries):
            return given
        if len(names) > 1:
            raise QtoolError(
                "ambiguous",
                f"its {role} could be {listing(names)}; name one as `{role}` in --params",
            )
        for part in names:
            if part not in self.inventory.origin:
                hint = suggest(part, self.inventory.origin)
                raise QtoolError("usage", f"its {role} '{part}' is not a stored tensor{hint}")
            array = self.inventory.stored(part)
            return retyped(array, self.facts(part)) if isinstance(array, Unreadable) else array
        return None


def _is_codes(dtype: str) -> bool:
    return dtype in INTEGERS or dtype in (*FLOAT8, FLOAT4)


def _needs_scale(qtype: QType) -> bool:
    """Whether the name only makes sense with a scale, as `qasymm8` does and `uint8` does not."""
    return qtype.name != qtype.element or (not qtype.is_integer and qtype.bits < 8)


def _says_what_it_is(facts: Settings) -> bool:
    """Blocks alone, which a pattern may give for other tensors, explain no array."""
    return any(
        said is not None for said in (facts.type, facts.shape, facts.scale, facts.zero_point)
    )


def _says_something(facts: Settings) -> bool:
    return bool(facts.said().keys() - {"permute"})
