"""The options of the commands that write, as far as they concern the output as a whole."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from qtool.errors import QtoolError
from qtool.schemes.settings import flag

#: `--set`: a text such as "KEY=VALUE", several of them, or a mapping.
Assignments = str | Iterable[str] | Mapping[str, Any]
#: `--unset`: a key, or several.
KeyNames = str | Iterable[str]


@dataclass(frozen=True, kw_only=True)
class LayoutFlags:
    """The flags that only some layouts take, as the user gave them."""

    activations: str | None = None
    pure: bool = False
    set: Assignments = ()
    unset: KeyNames = ()
    no_vision: bool = False

    def require_only(self, applicable: Collection[str], layout: str) -> None:
        for field in fields(self):
            if getattr(self, field.name) and field.name not in applicable:
                raise QtoolError("usage", f"{flag(field.name)} does not apply to layout {layout}")


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    layout: str | None = None
    flags: LayoutFlags = LayoutFlags()
    #: What `--type` says of a GGUF file: the name of one of llama-quantize's mixes.
    mix: str | None = None
    #: Whether quantized tensors are to keep their codes and scales, as in `convert`.
    keeps_codes: bool = False


def as_texts(given: Assignments | None) -> list[str]:
    """A repeatable option as the command line would give it."""
    if isinstance(given, Mapping):
        return [
            f"{key}={json.dumps(value) if isinstance(value, bool | list | tuple) else value}"
            for key, value in given.items()
        ]
    return [given] if isinstance(given, str) else [str(text) for text in given or ()]
