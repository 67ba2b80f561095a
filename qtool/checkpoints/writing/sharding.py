"""Which tensors go into which file, what the files are called, and their index."""

import os
import re
from collections.abc import Iterator

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.listing import INDEX_SUFFIX
from qtool.jsontext import Json
from qtool.layouts.writer import Writer
from qtool.schemes.tensor import Tensor
from qtool.storage.location import relative


def split(
    tensors: list[Tensor], source: Checkpoint, max_size: int | None, writer: Writer
) -> dict[str, list[Tensor]]:
    """The tensors of each output shard. A tensor's codes and parameters stay together."""
    stem = _stem(source)
    if max_size is None and source.container == "pytorch" and source.index:
        max_size = max(contents.file.size for contents in source.files)
    if max_size is None and source.container == "safetensors" and source.folder:
        groups: dict[str, list[Tensor]] = {}
        for tensor in tensors:
            groups.setdefault(tensor.file, []).append(tensor)
        if (
            (len(source.files) > 1 or source.index)
            and groups
            and groups.keys() <= {c.file.label for c in source.files}
        ):
            return {relative(file, source.folder): group for file, group in groups.items()}
    return numbered(tensors, f"{stem}.safetensors", max_size, writer)


def numbered(
    tensors: list[Tensor], name: str, max_size: int | None, writer: Writer
) -> dict[str, list[Tensor]]:
    """The file `name`, or if that would be too large a series named after it."""
    parts = list(_by_size(tensors, max_size, writer)) if max_size else [list(tensors)]
    if len(parts) == 1:
        return {name: parts[0]}
    stem, suffix = os.path.splitext(name)
    return {f"{stem}-{n:05}-of-{len(parts):05}{suffix.lower()}": p for n, p in enumerate(parts, 1)}


def _by_size(tensors: list[Tensor], max_size: int, writer: Writer) -> Iterator[list[Tensor]]:
    part: list[Tensor] = []
    total = writer.header_overhead()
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
    if source.container == "pytorch":  # diffusers and PEFT look for their own names
        found = re.search(r"(diffusion_pytorch|adapter)_model[^/]*$", source.files[0].file.label)
        return f"{found[1]}_model" if found else "model"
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
