"""GGUF: keys and values, a list of tensors, then their blocks; in one file or several.

qtool walks the header itself, because the `gguf` package builds an array for every word of the
vocabulary. The specification is docs/gguf.md in the ggml repository.
"""

import re
from contextlib import suppress
from math import prod

from qtool.arrays import Array, Stored, Unreadable
from qtool.errors import QtoolError, blame
from qtool.formats.base import TUNED_ENTRY, Contents, refuse_trailing, require_count, require_size
from qtool.formats.gguf.header import Header, TensorInfo, Walker
from qtool.formats.gguf.types import FORKED_TYPES, PLAIN_TYPES, UNREAD_TYPES
from qtool.formats.gguf.values import alignment_of, padded
from qtool.formats.gguf.writing import sink as sink
from qtool.kernels.dtypes import CARRIERS
from qtool.kernels.ggml import BLOCK_TYPES, BlockType
from qtool.kernels.operands import Shape
from qtool.storage.datafile import DataFile
from qtool.storage.opening import open_data_file

Types = dict[int, BlockType]

_PART = re.compile(r"(.*-)(\d{5})(-of-\d{5}\.gguf)", re.IGNORECASE)
#: ComfyUI takes a model's settings from this entry of a safetensors header, or this key of GGUF's.
SETTINGS_ENTRY = "config"


def read(file: DataFile) -> Contents:
    contents = _read_part(file)
    whole = _joined(contents) if contents.facts.count("split.count") > 1 else contents
    whole.keys = whole.facts.values
    entries = {key: whole.keys.get(key) for key in (SETTINGS_ENTRY, TUNED_ENTRY)}
    whole.metadata = {key: text for key, text in entries.items() if isinstance(text, str)}
    return whole


def _read_part(file: DataFile) -> Contents:
    walker = Walker(file)
    header, entries = walker.walk()
    alignment = alignment_of(header.values)
    start = padded(walker.position, alignment)
    blocks = _fitting_types(file, entries, start, alignment)
    arrays: dict[str, Array] = {}
    for entry in entries:
        if entry.name in arrays:
            raise QtoolError("damaged", f"the tensor '{entry.name}' is listed twice")
        arrays[entry.name] = _array(file, start, entry, blocks)
        if entry.type in blocks:
            header.types[entry.name] = blocks[entry.type]
    return Contents("gguf", file, arrays, facts=header)


def _fitting_types(file: DataFile, entries: list[TensorInfo], start: int, alignment: int) -> Types:
    """llama.cpp's block types, unless only a fork's account for the size of the data."""
    try:
        _check_extents(file, entries, start, alignment, BLOCK_TYPES)
    except QtoolError:
        with suppress(QtoolError):
            _check_extents(file, entries, start, alignment, BLOCK_TYPES | FORKED_TYPES)
            return BLOCK_TYPES | FORKED_TYPES
        raise
    return BLOCK_TYPES


def _stored_as(entry: TensorInfo, blocks: Types) -> tuple[Shape, str] | None:
    """The shape and dtype of a tensor's data, if its type is known."""
    if entry.type in PLAIN_TYPES:
        return entry.shape, PLAIN_TYPES[entry.type]
    if entry.type not in blocks:
        return None
    block = blocks[entry.type]
    if not entry.shape or entry.shape[-1] % block.values:
        raise QtoolError(
            "damaged",
            f"the rows of '{entry.name}', of shape {list(entry.shape)}, are not whole "
            f"{block.name} blocks of {block.values} values",
        )
    return (*entry.shape[:-1], entry.shape[-1] // block.values * block.nbytes), "uint8"


def _check_extents(
    file: DataFile, entries: list[TensorInfo], start: int, alignment: int, blocks: Types
) -> None:
    """The tensors must fill the file, as ggml demands: a wrong type or shape shows up here."""
    end, exact = 0, True
    for entry in sorted(entries, key=lambda entry: (entry.offset, prod(entry.shape))):
        expected = padded(end, alignment)
        if entry.offset < expected or (exact and entry.offset > expected):
            raise QtoolError(
                "damaged",
                f"the data of '{entry.name}' is said to start at offset {entry.offset:,}, but "
                f"the types and shapes of the tensors before it put it at {expected:,}",
            )
        stored = _stored_as(entry, blocks)
        end = entry.offset + (prod(stored[0]) * CARRIERS[stored[1]].itemsize if stored else 0)
        exact = stored is not None
    if entries:
        require_size(file, start + end, "its header describes")
    if exact:
        refuse_trailing(file, start + padded(end, alignment))


def _array(file: DataFile, start: int, entry: TensorInfo, blocks: Types) -> Array:
    if stored := _stored_as(entry, blocks):
        return Stored(file, start + entry.offset, *stored)
    name = UNREAD_TYPES.get(entry.type, f"type {entry.type}")
    error = QtoolError("unsupported", f"GGML's {name} is not supported")
    return Unreadable(entry.shape, name, error)


def _joined(given: Contents) -> Contents:
    """All the parts of a split file, from any one of them."""
    file, count = given.file, given.facts.count("split.count")
    own = given.facts.count("split.no")
    match = _PART.fullmatch(file.path.name)
    if not match or int(match[2]) != own + 1 or own >= count:
        raise QtoolError(
            "missing_shard",
            f"this is part {own + 1} of {count} of a split GGUF file, and the others are found "
            f"by name; keep the parts together, named as in model-{own + 1:05}-of-{count:05}.gguf",
        )
    whole = Contents("gguf", file, {}, facts=Header())
    for number in range(count):
        path = file.path.with_name(f"{match[1]}{number + 1:05}{match[3]}")
        with blame(str(path)):
            if not path.is_file():
                message = f"part {number + 1} of {count} is missing; download it"
                raise QtoolError("missing_shard", message)
            if number != own:
                whole.others.append(open_data_file(path))
            _add_part(whole, given if number == own else _read_part(whole.others[-1]), number)
    expected = whole.facts.count("split.tensors.count", len(whole.arrays))
    if expected != len(whole.arrays):
        message = f"its parts should hold {expected:,} tensors, but hold {len(whole.arrays):,}"
        raise QtoolError("damaged", message)
    return whole


def _add_part(whole: Contents, part: Contents, number: int) -> None:
    if not number:
        whole.facts.values, whole.facts.places = part.facts.values, part.facts.places
    if (
        part.facts.count("split.no") != number
        or part.facts.count("split.count") != whole.facts.count("split.count")
        or not whole.arrays.keys().isdisjoint(part.arrays)
    ):
        raise QtoolError("damaged", f"this is not part {number + 1} of the same split file")
    whole.arrays |= part.arrays
    whole.facts.types |= part.facts.types
    require_count(len(whole.arrays))
