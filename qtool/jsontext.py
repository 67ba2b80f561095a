"""JSON objects from headers, configs and options, with failures that name their source."""

import json
from collections.abc import Callable
from typing import IO, Any, Literal, Protocol

from qtool.errors import QtoolError, from_os_error, located

Json = dict[str, Any]

#: The most bytes of JSON that are read from one place; safetensors' own limit for a header.
MAX_JSON_BYTES = 100_000_000
#: Far deeper than any real file, and shallow enough to be copied and written out again.
MAX_DEPTH = 64
#: The most lists and objects. Each takes two bytes of text but sixty of memory, and a header has
#: three for every tensor.
MAX_BRACKETS = 4_000_000
_NESTED = (dict, list, tuple)


def parse_object(
    text: str | bytes,
    what: str,
    code: str = "damaged",
    condense: Callable[[Json], Any] = lambda found: found,
) -> Json:
    """Parse `text`, which `what` names in errors. A key given twice is ambiguous, so refused.

    `condense` may replace each object, as soon as it is parsed, by something smaller.
    """

    def unique(pairs: list[tuple[str, Any]]) -> Any:
        found = dict(pairs)
        for key, value in pairs if len(found) < len(pairs) else ():
            if found[key] is not value and found[key] != value:
                raise QtoolError(code, f"{what} gives the key '{key}' twice")
        return condense(found)

    brackets = (
        sum(map(text.count, b"[{")) if isinstance(text, bytes) else sum(map(text.count, "[{"))
    )
    if brackets > MAX_BRACKETS:
        raise QtoolError("limit", f"{what} is over the limit of {MAX_BRACKETS:,} lists and objects")
    try:
        value = json.loads(text, object_pairs_hook=unique)
        too_deep = _is_too_deep(value)
    except RecursionError:
        too_deep = True
    except ValueError as error:
        raise QtoolError(code, f"{what} is not valid JSON: {error}{_culprit(error)}") from None
    if too_deep:
        raise QtoolError(code, f"{what} is JSON that is nested too deeply (over {MAX_DEPTH})")
    if not isinstance(value, dict):
        raise QtoolError(code, f"{what} must be a JSON object, not {type(value).__name__}")
    return value


def _culprit(error: ValueError) -> str:
    """The text at which parsing stopped, which shows a comment or a code fence for what it is."""
    if not isinstance(error, json.JSONDecodeError):
        return ""
    if not error.doc.strip():
        return "; it is empty"
    start = max(error.pos - 20, 0)
    return f", near {' '.join(error.doc[start : error.pos + 20].split())!a}"


def _is_too_deep(value: Any) -> bool:
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        groups = (held.values() if isinstance(held, dict) else held for held in level)
        level = [item for group in groups for item in group if isinstance(item, _NESTED)]
    return bool(level)


class Openable(Protocol):
    """A path or a URL."""

    def open(self, mode: Literal["rb"], /) -> IO[bytes]: ...


def read_object(path: Openable, code: str = "damaged") -> Json:
    """The JSON object in a file."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_JSON_BYTES + 1)
    except OSError as error:
        raise from_os_error(error, str(path)) from None
    if len(text) > MAX_JSON_BYTES:
        raise QtoolError(code, f"{path} is over the limit of {MAX_JSON_BYTES:,} bytes of JSON")
    if stand_in := served_instead(text[:512]):
        raise located(stand_in, str(path))
    return parse_object(text, str(path), code)


def served_instead(head: bytes) -> QtoolError | None:
    """The error for text that a download gives in place of the file that was wanted."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return QtoolError(
            "lfs_pointer", "this is a Git LFS pointer, not the data; fetch it with `git lfs pull`"
        )
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<body", b"<?xml")):
        return QtoolError(
            "web_page",
            "this is a web page (HTML), not the data; the download may need a login, "
            "or a link to the raw file",
        )
    return None
