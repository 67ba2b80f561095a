"""Files that a command reads beside its checkpoints, such as a text or statistics."""

from collections.abc import Callable
from pathlib import Path

from qtool.checkpoints.reading.source import PathName, path_text
from qtool.checkpoints.sources import Sources
from qtool.errors import QtoolError
from qtool.storage.datafile import DataFile
from qtool.storage.opening import locate, open_data_file
from qtool.storage.pipes import spooled


def open_file(
    sources: Sources, path: PathName, option: str, whole: Callable[[bytes], bool]
) -> DataFile:
    """It is guarded as a source is: never overwritten, checked for change, and closed.

    A pipe is read beyond its first megabyte only if `whole` says so of that.
    """
    name = path_text(path, f"file for {option}")
    place = locate(name)
    if name == "-" or (isinstance(place, Path) and (place.is_fifo() or place.is_char_device())):
        file = spooled(name, "stdin" if name == "-" else name, whole)
    elif not place.is_file() and place.is_dir():
        raise QtoolError("usage", f"{option} takes a file, not a folder", str(place))
    else:
        file = open_data_file(place)
    sources.keep(file)
    return file
