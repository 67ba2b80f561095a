"""What an output never replaces: an input, an input's side file, or a file of another kind."""

import os
import re
import stat
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from qtool import formats
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.purposes import Purpose, purpose_of_file
from qtool.errors import QtoolError
from qtool.storage.atomic import written_path
from qtool.storage.location import Location, Url
from qtool.storage.opening import open_data_file

_HEAD_BYTES = 512
#: The files of a model's folder that an output could be mistaken for, or be linked to.
_SIDE_FILE = re.compile(
    r"readme\.md|(licen[cs]e|notice).*|.*\.(json|jinja|model|py|txt)|\d+_\w+/[^/]+", re.IGNORECASE
)
#: No new file is given a name that says that it holds tensors or settings, unless it does.
_TELLING_SUFFIXES = (
    *(".safetensors", ".gguf", ".onnx", ".tflite", ".npy", ".npz"),
    *(".bin", ".pt", ".pth", ".ckpt", ".json"),
)


class FileKind(NamedTuple):
    """What is to be written, and so what it may replace."""

    noun: str
    suffixes: tuple[str, ...]
    #: For text: a regular expression for how it begins, by which to know it under any name.
    beginning: bytes = b""
    #: For tensors: their container, and what a file that is replaced may have been for.
    container: str = ""
    purposes: tuple[Purpose, ...] = ()


HTML = FileKind("an HTML report", (".html", ".htm"), rb"(?i)\s*<!doctype html")
MARKDOWN = FileKind("a Markdown table", (".md", ".markdown"), rb"\s*\|")
SVG = FileKind("an SVG chart", (".svg",), rb"\s*(<\?xml[^>]*>\s*)?<svg")


def tensor_file(container: str, *purposes: Purpose) -> FileKind:
    """The first of the purposes is its own."""
    return FileKind(purposes[0].value, (f".{container}",), container=container, purposes=purposes)


STATISTICS = tensor_file("safetensors", Purpose.STATISTICS)


def refuse_to_replace(path: Location, kind: FileKind, inputs: Iterable[Checkpoint]) -> None:
    inputs = list(inputs)
    refuse_inputs(path, inputs)
    for source in inputs:
        if _is_side_file(path, source):
            message = f"the destination is one of the files of the source {source.label}"
            raise QtoolError("same_file", f"{message}; choose another name", str(path))
    advice = f"choose a name such as NAME{kind.suffixes[0]}"
    if found := _other_kind(path, kind):
        message = f"this file holds {found}, which {kind.noun} may not replace"
        raise QtoolError("other_kind", f"{message}; delete it first, or choose another", str(path))
    suffix = path.suffix.lower()
    if suffix in _TELLING_SUFFIXES and suffix not in kind.suffixes:
        raise QtoolError("usage", f"{kind.noun} is no {suffix} file; {advice}", str(path))


def refuse_inputs(path: Location | int, inputs: Iterable[Checkpoint], label: str = "") -> None:
    """Refuse a destination, or an open descriptor, that is an input by any name or link."""
    target = None
    if not isinstance(path, Url):
        with suppress(OSError):
            target = os.stat(path)
    for file in (file for source in inputs for file in source.opened):
        if target and isinstance(file.origin, os.stat_result):
            is_same = stat.S_ISREG(target.st_mode) and os.path.samestat(target, file.origin)
        else:
            is_same = isinstance(path, Url) and str(path) == str(file.path)
        if is_same:
            message = f"the destination is the same file as the source {file.label}"
            raise QtoolError("same_file", f"{message}; choose another name", label or str(path))


def _is_side_file(path: Location, source: Checkpoint) -> bool:
    if source.side_files is None or not (source.is_folder or source.config) or not path.is_file():
        return False
    folders = {source.folder, source.side_files.folder}  # which differ for an adapter
    return any(_is_side_file_in(path, folder) for folder in folders if folder)


def _is_side_file_in(path: Location, folder: Location) -> bool:
    if isinstance(path, Path) and isinstance(folder, Path):
        home = Path(os.path.realpath(folder))
        places = Path(os.path.realpath(path.parent), path.name), written_path(path)
        names = [place.relative_to(home).as_posix() for place in places if home in place.parents]
    else:
        names = [str(path).removeprefix(f"{folder}/")] if str(path).startswith(f"{folder}/") else []
    return any(map(_SIDE_FILE.fullmatch, names))


def _other_kind(path: Location, kind: FileKind) -> str | None:
    """What the file at `path` holds, unless that is nothing or may be of this kind."""
    if not path.is_file():
        return None
    with closing(open_data_file(path)) as file:
        try:
            head = file.read(0, _HEAD_BYTES)
        except QtoolError:
            if isinstance(path, Url):
                raise
            head = b"?"  # a file that may be replaced but not read is judged by its name
        container = formats.container_of(head)
        if container and container != kind.container:
            return f"tensors in the format {container}"
        if container:
            purpose = purpose_of_file(file)
            return purpose.value if purpose and purpose not in kind.purposes else None
    suffix = (written_path(path) if isinstance(path, Path) else path).suffix.lower()
    if not head or suffix in kind.suffixes or (kind.container and not suffix):
        return None
    return None if kind.beginning and re.match(kind.beginning, head) else "something else"
