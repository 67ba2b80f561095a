"""JSON objects from headers, configs and options, with failures that name their source."""

import json
from pathlib import Path
from typing import Any

from qtool.errors import QtoolError, from_os_error

Json = dict[str, Any]

#: The most bytes of JSON that are read from one place; safetensors' own limit for a header.
MAX_JSON_BYTES = 100_000_000


def parse_object(text: str | bytes, what: str, code: str = "damaged") -> Json:
    """Parse `text`, which `what` names in errors. A key given twice is ambiguous, so refused."""

    def unique(pairs: list[tuple[str, Any]]) -> Json:
        found: Json = {}
        for key, value in pairs:
            if found.setdefault(key, value) is not value and found[key] != value:
                raise QtoolError(code, f"{what} gives the key '{key}' twice")
        return found

    try:
        value = json.loads(text, object_pairs_hook=unique)
    except RecursionError:
        raise QtoolError(code, f"{what} is JSON that is nested too deeply") from None
    except ValueError as error:
        raise QtoolError(code, f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise QtoolError(code, f"{what} must be a JSON object, not {type(value).__name__}")
    return value


def read_object(path: Path, code: str = "damaged") -> Json:
    """The JSON object in a file."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_JSON_BYTES + 1)
    except OSError as error:
        raise from_os_error(error, str(path)) from None
    if len(text) > MAX_JSON_BYTES:
        raise QtoolError(code, f"{path} is over the limit of {MAX_JSON_BYTES:,} bytes of JSON")
    return parse_object(text, str(path), code)
