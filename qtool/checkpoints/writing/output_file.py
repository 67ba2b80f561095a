"""The plain way to write any one file: whole or not at all, and over nothing that matters."""

import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

from qtool.checkpoints.reading.source import PathName, path_text
from qtool.checkpoints.sources import Sources
from qtool.checkpoints.writing.destination import Destination, writable_location
from qtool.checkpoints.writing.guards import FileKind, refuse_inputs, refuse_to_replace
from qtool.errors import QtoolError
from qtool.storage.atomic import replacing, require_replaceable, require_room, written_path
from qtool.storage.pipes import streaming


class OutputFile:
    """A file that a command will write. Make it before the work: it refuses a bad place at once.

    `place` is what was given for `option`, or a parsed DST, which may also be a stream. It is held
    against the `sources` again just before writing, when more of them may be open.
    """

    def __init__(
        self,
        place: PathName | Destination,
        kind: FileKind,
        sources: Sources,
        option: str = "DST",
    ) -> None:
        self._kind, self._sources = kind, sources
        self._is_stream = isinstance(place, Destination) and place.kind == "stream"
        self.label = place.label if isinstance(place, Destination) else path_text(place, option)
        self.path = writable_location(self.label)
        if not isinstance(place, Destination) and not self._names_a_file():
            message = f"{option} needs the name of a file, such as NAME{kind.suffixes[0]}"
            raise QtoolError("usage", message, "-" if self.label == "-" else str(self.path))
        self.check()

    def _names_a_file(self) -> bool:
        if self.label == "-" or self.label.endswith(("/", os.sep)):
            return False
        return self.path.is_file() or not self.path.exists()

    def check(self, nbytes: int = 0) -> None:
        """Refuse the place if it holds what must be kept, or has no room for `nbytes`."""
        if self._is_stream:
            if self.label == "-":
                refuse_inputs(1, self._sources.inputs, "stdout")
            return
        refuse_to_replace(self.path, self._kind, self._sources.inputs)
        if isinstance(self.path, Path):
            target = written_path(self.path)
            require_room(target, nbytes, self.label)
            require_replaceable(target)

    def writing(self, size: int = 0) -> AbstractContextManager[IO[bytes]]:
        """A stream whose contents become the file if the block succeeds. `size` is a forecast."""
        self.check(size)
        return streaming(self.label) if self._is_stream else replacing(self.path, size)

    def write(self, data: bytes | str) -> None:
        """Write all of it at once. Text is written as UTF-8."""
        encoded = data.encode("utf-8", "backslashreplace") if isinstance(data, str) else data
        with self.writing(len(encoded)) as stream:
            stream.write(encoded)
