"""The small files beside a model's weights, read as people save them."""

import math
import re
from collections.abc import Mapping
from contextlib import closing
from pathlib import PurePosixPath

from qtool.errors import QtoolError, from_os_error, located
from qtool.jsontext import MAX_JSON_BYTES, Json, parse_object, served_instead
from qtool.storage.location import Location
from qtool.storage.opening import open_data_file

#: What stands in a file's place: another file, the bytes themselves, or None if it is hidden.
Replacement = Location | bytes | None


class SideFiles:
    """A model's config, tokenizer, template and card, by their names within its folder.

    Read them through these methods and never from `folder`: for an adapter, most are its base's.
    """

    def __init__(self, folder: Location) -> None:
        #: The folder that the model is named after.
        self.folder = folder
        self.replacements: Mapping[str, Replacement] = {}
        self._home = folder

    def overlaid(self, folder: Location, replacements: Mapping[str, Replacement]) -> "SideFiles":
        """The files of a model in `folder` that are these, but for the `replacements`."""
        overlaid = SideFiles(folder)
        overlaid._home, overlaid.replacements = self._home, {**self.replacements, **replacements}
        return overlaid

    def has(self, name: str) -> bool:
        if name in self.replacements:
            return self.replacements[name] is not None
        return (self._home / name).is_file()

    def label(self, name: str) -> str:
        """What messages call a file."""
        source = self.replacements.get(name, self._home / name)
        return str(self.folder / name if isinstance(source, bytes | None) else source)

    def data(self, name: str) -> bytes | None:
        """A file's bytes; None if it is not there."""
        source = self.replacements.get(name, self._home / name)
        if isinstance(source, bytes | None):
            return source
        if not source.is_file():
            return None
        with closing(open_data_file(source)) as file:
            if file.size > MAX_JSON_BYTES:
                message = f"it is over the limit of {MAX_JSON_BYTES:,} bytes"
                raise QtoolError("limit", message, file.label)
            data = file.read(0, file.size)
        is_prose = name.lower().endswith((".md", ".jinja"))
        if not is_prose and (stand_in := served_instead(data[:512])):
            raise located(stand_in, file.label)
        return data

    def json(self, name: str) -> Json:
        data = self.data(name)
        return {} if data is None else parse_object(data, self.label(name))

    def text(self, name: str) -> str | None:
        data = self.data(name)
        return None if data is None else decoded_text(data, self.label(name))

    def names_in(self, folder: str = "") -> list[str]:
        """The files and folders in one of the model's folders, or at its top."""
        try:
            inner = self._home / folder
            names = {path.name for path in inner.iterdir()} if inner.is_dir() else set()
        except OSError as error:
            raise from_os_error(error) from None
        for name, source in self.replacements.items():
            if (path := PurePosixPath(name)).is_relative_to(folder):
                first, *deeper = path.relative_to(folder).parts
                if source is not None:
                    names.add(first)
                elif not deeper:
                    names.discard(first)
        return sorted(names)


def decoded_text(data: bytes, label: str) -> str:
    """A text file's contents, with `\\n` for every line end.

    It is UTF-8, or UTF-16 or UTF-32 with a byte-order mark. No legacy encoding is ever guessed.
    """
    from charset_normalizer import from_bytes

    # The threshold is for text that looks garbled, as a vocabulary or a template may.
    text = from_bytes(
        data,
        cp_isolation=["utf_8", "utf_16", "utf_32"],
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    if text is None:
        raise QtoolError("damaged", "it is not UTF-8 text; save it as that", label)
    return re.sub(r"\r\n?", "\n", str(text))
