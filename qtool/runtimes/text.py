"""The text on which a model is run."""

import re

from qtool.checkpoints.reading.source import PathName
from qtool.checkpoints.side_input import open_file
from qtool.checkpoints.sources import Sources
from qtool.errors import QtoolError
from qtool.models.side_files import decoded_text

DEFAULT_CALIBRATION_TOKENS, LEAST_CALIBRATION_TOKENS = 16384, 16

_MAX_BYTES = 1_000_000_000
_BLANK_LINE = re.compile(r"\n\s*\n")


class Text:
    def __init__(self, label: str, contents: str) -> None:
        self.label, self.contents = label, contents

    def paragraphs(self) -> list[str]:
        """What lies between blank lines. In a text that has none, each line is a paragraph."""
        contents = self.contents.strip()
        parts = _BLANK_LINE.split(contents)
        return [part.strip() for part in (parts if len(parts) > 1 else contents.split("\n"))]


class TextFile(Text):
    """The file given for `--text`. Every line end becomes `\\n`."""

    def __init__(self, sources: Sources, path: PathName) -> None:
        file = open_file(sources, path, "--text", whole=lambda head: b"\0\0\0\0" not in head)
        if file.size > _MAX_BYTES:
            message = f"a text may have {_MAX_BYTES:,} bytes; only its start is used, so cut it"
            raise QtoolError("limit", message, file.label)
        super().__init__(file.label, decoded_text(file.read(0, file.size), file.label))
        if "\0" in self.contents:
            raise QtoolError("usage", "it is not UTF-8 text; save it as that", self.label)
        if not self.contents.strip():
            raise QtoolError("short_text", "the text is empty", self.label)
