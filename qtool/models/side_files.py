"""The small files beside a model's weights, read as people save them."""

import math
import re

from qtool.errors import QtoolError, from_os_error, located
from qtool.jsontext import MAX_JSON_BYTES, Json, parse_object, served_instead
from qtool.storage.datafile import DataFile
from qtool.storage.location import Location


class SideFiles:
    def __init__(self, folder: Location) -> None:
        self.folder = folder

    def data(self, name: str) -> bytes | None:
        """A file's bytes; None if it is not there."""
        if not (self.folder / name).is_file():
            return None
        file = DataFile(self.folder / name)
        if file.size > MAX_JSON_BYTES:
            raise QtoolError(
                "limit", f"it is over the limit of {MAX_JSON_BYTES:,} bytes", file.label
            )
        data = file.read(0, file.size)
        file.close()
        if not name.endswith((".md", ".jinja")) and (stand_in := served_instead(data[:512])):
            raise located(stand_in, file.label)
        return data

    def json(self, name: str) -> Json:
        data = self.data(name)
        return {} if data is None else parse_object(data, str(self.folder / name))

    def text(self, name: str) -> str | None:
        data = self.data(name)
        return None if data is None else decoded_text(data, str(self.folder / name))

    def names_in(self, folder: str) -> list[str]:
        try:
            inner = self.folder / folder
            return sorted(path.name for path in inner.iterdir()) if inner.is_dir() else []
        except OSError as error:
            raise from_os_error(error) from None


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
