"""What goes into an output folder: which shards, the index, and which side files."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.listing import INDEX_SUFFIX
from qtool.jsontext import Json
from qtool.layouts.writer import Writer
from qtool.schemes.tensor import Tensor

_WEIGHTS = (
    *(".safetensors", ".npz", ".npy", ".raw", ".dat", ".gguf", ".onnx", ".tflite", INDEX_SUFFIX),
    *(".bin", ".pt", ".pth", ".ckpt", ".pkl", ".h5", ".msgpack", ".ot", ".pb", ".nemo", ".mlmodel"),
    *(".onnx_data", ".onnx.data", ".partial", ".keras", ".ggml", ".engine", ".distcp"),
)
_WEIGHTS_WITHIN = (".safetensors.", ".gguf.", ".ckpt.", ".bin.index.")
#: A lone file may lie among anything at all, so only these are taken to belong to it.
_MODEL_FILES = (
    *("*token*", "vocab*", "merges.txt", "*.model", "*.jinja", "*template*", "*.py"),
    *("config.json", "*_config.json", "*_qmap.json"),
)


def split(
    tensors: list[Tensor], source: Checkpoint, max_size: int | None, writer: Writer
) -> dict[str, list[Tensor]]:
    """The tensors of each output shard. A tensor's codes and parameters stay together."""
    stem = _stem(source)
    if max_size is None and source.container == "safetensors" and source.folder:
        groups: dict[str, list[Tensor]] = {}
        for tensor in tensors:
            groups.setdefault(tensor.file, []).append(tensor)
        if (
            (len(source.files) > 1 or source.index)
            and groups
            and groups.keys() <= {c.file.label for c in source.files}
        ):
            shards = {
                Path(file).relative_to(source.folder): group for file, group in groups.items()
            }
            return {path.as_posix(): group for path, group in shards.items()}
    parts = list(_by_size(tensors, max_size, writer)) if max_size else [list(tensors)]
    if len(parts) == 1:
        return {f"{stem}.safetensors": parts[0]}
    return {f"{stem}-{n:05}-of-{len(parts):05}.safetensors": p for n, p in enumerate(parts, 1)}


def _by_size(tensors: list[Tensor], max_size: int, writer: Writer) -> Iterator[list[Tensor]]:
    part: list[Tensor] = []
    total = 0
    for tensor in tensors:
        size = tensor.nbytes + writer.header_bytes(tensor)
        if part and total + size > max_size:
            yield part
            part, total = [], 0
        part.append(tensor)
        total += size
    yield part


def _stem(source: Checkpoint) -> str:
    """The source's name for its weights, except that transformers only looks for `model`."""
    if "model_type" in source.config or source.container != "safetensors" or not source.folder:
        return "model"
    named = [source.index] if source.index else [contents.file.path for contents in source.files]
    ending = rf"(-\d+-of-\d+)?(\.safetensors)?({re.escape(INDEX_SUFFIX)})?$"
    stems = {re.sub(ending, "", path.name, flags=re.IGNORECASE) for path in named}
    return stems.pop() if len(stems) == 1 else "model"


def index_of(shards: dict[str, list[Tensor]], source: Checkpoint) -> dict[str, Json]:
    """The index file by name, or nothing for one plainly named file that had none."""
    usual = f"{_stem(source)}.safetensors"
    if list(shards) == [usual] and source.index is None:
        return {}
    stored = [(s, n, a) for s, group in shards.items() for t in group for n, a in t.stored.items()]
    total = sum(array.nbytes for _, _, array in stored)
    metadata = source.index_metadata | {"total_size": total}
    if "total_parameters" in metadata:
        metadata["total_parameters"] = sum(t.size for group in shards.values() for t in group)
    weight_map = dict(sorted((name, shard) for shard, name, _ in stored))
    return {usual + INDEX_SUFFIX: {"metadata": metadata, "weight_map": weight_map}}


def side_files(
    source: Checkpoint, outdated: set[str], destination: Path
) -> tuple[dict[str, Path], list[str]]:
    """What else the model needs, by relative name, and what is left behind that might be missed.

    Hidden files and other weights are never copied.
    """
    folder = source.folder
    if folder is None or not (source.is_folder or source.config):
        return {}, []
    known = {source.index, *(file.path for file in source.opened)}
    target = os.path.realpath(destination)
    copies, others = {}, []
    for root, folders, names in os.walk(folder):
        here = Path(root)
        folders[:] = sorted(
            name
            for name in folders
            if source.is_folder
            and not name.startswith((".", "__"))
            and os.path.realpath(here / name) != target
        )
        paths = [here / name for name in sorted(names) if not name.startswith(".")]
        if here != folder and any(_is_weights(p.name) and p not in known for p in paths):
            # Another export of the model, whose own side files are no use here.
            others.append(f"{here.relative_to(folder).as_posix()}/")
            folders.clear()
            continue
        paths += [here / name for name in folders if (here / name).is_symlink()]
        for path in paths:
            relative = path.relative_to(folder).as_posix()
            wanted = source.is_folder or any(fnmatch(path.name, glob) for glob in _MODEL_FILES)
            if not wanted or path in known or relative in outdated:
                continue
            if _is_weights(path.name) or not path.is_file():
                others.append(relative)
            else:
                copies[relative] = path
    return copies, others


def _is_weights(name: str) -> bool:
    """Also by what comes before the last suffix, as in `model.safetensors.bak`."""
    name = name.lower()
    return name.endswith(_WEIGHTS) or any(part in name for part in _WEIGHTS_WITHIN)
