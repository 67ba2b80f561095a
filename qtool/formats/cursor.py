"""Walking through a header of unknown length, skipping what is not needed."""

from qtool.formats.base import require_size
from qtool.storage.datafile import DataFile


class Cursor:
    """A position in a file, and a window of the bytes around it."""

    def __init__(self, file: DataFile, window: int) -> None:
        self.file = file
        self.position = 0
        self._size = window
        self._start = 0
        self._window = b""

    def skip(self, count: int) -> None:
        self.position += count
        require_size(self.file, self.position, "its contents need at least")

    def peek(self, count: int) -> tuple[bytes, int]:
        """Bytes that include the next `count`, and where in them those begin."""
        at = self.position - self._start
        if at < 0 or at + count > len(self._window):
            require_size(self.file, self.position + count, "its contents need at least")
            self._start, at = self.position, 0
            self._window = self.file.read(self.position, max(count, self._size))
        return self._window, at

    def take(self, count: int) -> bytes:
        window, at = self.peek(count)
        self.position += count
        return window[at : at + count]

    def unsigned(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")
