"""From what the user typed as DST to the kind of thing that will be written."""

import os
import re
import stat
import sys
from typing import NamedTuple

from qtool.checkpoints.reading.source import PathName, path_text
from qtool.checkpoints.writing.side_files import WEIGHT_SUFFIXES
from qtool.errors import QtoolError
from qtool.formats import FORMATS, Format
from qtool.storage.location import Location, Url, shown
from qtool.storage.opening import locate
from qtool.storage.pipes import is_terminal, terminal_error

#: A folder's name may have a dot, as in `Qwen2.5` or `model.int4`, but not these endings.
_OTHER_FILES = (
    *(".c", ".cc", ".cpp", ".h", ".hpp", ".csv", ".html", ".json", ".txt", ".py", ".hdf5", ".mat"),
    *(".7z", ".bz2", ".gz", ".tar", ".tgz", ".xz", ".zip", ".zst", ".pickle", ".pte", ".ort"),
    *(".safetensor", ".sft", ".st"),
)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


class Destination(NamedTuple):
    label: str
    kind: str  # "file", "parts" of one, "folder" or "stream"
    container: str = "safetensors"
    max_shard_size: int | None = None

    @property
    def path(self) -> Location:
        return locate(self.label)

    def within(self, prefix: str) -> "Destination":
        return self._replace(label=str(self.path / prefix)) if prefix else self

    @property
    def format(self) -> Format:
        return FORMATS[self.container]

    @property
    def is_gguf(self) -> bool:
        return self.container == "gguf"


def is_stdout(dst: PathName) -> bool:
    """Whether DST is standard output, as `-` or under a name such as /dev/stdout."""
    return os.fspath(dst) in ("-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")


def parse_destination(
    dst: PathName, source_is_folder: bool = False, max_shard_size: int | str | None = None
) -> Destination:
    label = path_text(dst, "destination")
    destination = _classify(label, source_is_folder)
    if max_shard_size is None:
        return destination
    if destination.kind == "file" and destination.is_gguf:
        destination = destination._replace(kind="parts")
    elif destination.kind != "folder":
        raise QtoolError("usage", "--max-shard-size needs a folder; end DST with /", label)
    return destination._replace(max_shard_size=parse_size(max_shard_size, "--max-shard-size"))


def writable_location(label: str) -> Location:
    """A path, or a URL in a store that can be written."""
    path = locate(label)
    if isinstance(path, Url):
        from qtool.storage.remote.bucket import bucket_of

        bucket_of(path)
    return path


def _classify(label: str, source_is_folder: bool) -> Destination:
    if is_stdout(label):
        if sys.__stdout__ is None:
            raise QtoolError("usage", "standard output is closed")
        if is_terminal(sys.stdout):
            raise terminal_error("stdout")
        return Destination("-", "stream")
    path = writable_location(label)
    if isinstance(path, Url):
        label, mode = shown(label), stat.S_IFREG if path.key else stat.S_IFDIR
    else:
        mode = path.stat().st_mode if path.exists() else stat.S_IFREG
    if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
        return Destination(label, "stream")
    if stat.S_ISDIR(mode) or label.endswith(("/", os.sep)):
        return Destination(label, "folder")
    suffix = path.suffix.lower()
    if suffix[1:] in FORMATS and FORMATS[suffix[1:]].layout:
        return Destination(label, "file", suffix[1:])
    written = ", ".join(f".{name}" for name, format in FORMATS.items() if format.layout)
    if suffix in (*WEIGHT_SUFFIXES, *_OTHER_FILES):
        message = f"qtool does not write {suffix} files; it writes {written}"
        raise QtoolError("unsupported", f"{message}, or a folder if the name ends with /", label)
    if source_is_folder:
        return Destination(label, "folder")
    raise QtoolError(
        "usage",
        f"the destination's name does not say what to write: end it with one of {written}, "
        "or with / for a folder",
        label,
    )


def parse_size(size: int | str, option: str) -> int:
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d+)?)\s*([kmgt]i?|)b?\s*", str(size).lower())
    if not match or (nbytes := int(float(match[1]) * _UNITS[match[2]])) < 1:
        raise QtoolError("usage", f"{option} takes a size such as 5GB or 512MiB: '{size}'")
    return nbytes
