"""qtool's own layout, as docs/format.md specifies it. Version 1 must stay readable for good."""

from functools import partial
from typing import Any

from qtool.arrays import Array, grid_shape, reshape, unpack
from qtool.arrays.boxes import checked_shape
from qtool.errors import QtoolError, blame
from qtool.formats.base import Contents
from qtool.jsontext import Json, parse_object
from qtool.kernels.dtypes import CARRIERS, FLOATS
from qtool.kernels.operands import Shape
from qtool.layouts.inventory import Decoded, Inventory
from qtool.schemes.scaled import Scaled, code_dtype, one_block
from qtool.schemes.types import SCALED_TYPES, QType, float_name

VERSION = 1
HEADER_KEY = "qtool"
#: The keys of a tensor's description that name stored arrays.
PARTS = ("codes", "scale", "zero_point", "tensor_scale")


def claim(inventory: Inventory) -> None:
    for contents in inventory.files:
        with blame(contents.file.label):
            descriptions = _descriptions(contents)
        for name in list(descriptions):
            description = descriptions.pop(name)  # so that the tensor can have its memory
            stored = [description.get(part) for part in PARTS]
            present = [
                part for part in stored if isinstance(part, str) and part in inventory.arrays
            ]
            if present:
                name = present[0] if present[0] == name else name
                inventory.claim(name, "qtool", present, partial(_build, inventory, description))
            else:
                inventory.refuse(
                    "damaged", f"the qtool header describes '{name}', which is not stored"
                )


def _descriptions(contents: Contents) -> dict[str, Json]:
    if HEADER_KEY not in contents.metadata:
        return {}
    # The text can take tens of megabytes, and no output copies it.
    text, contents.metadata[HEADER_KEY] = contents.metadata[HEADER_KEY], ""
    shared = partial(_shared, {}, {name: name for name in contents.arrays})
    header = parse_object(text, "the header entry 'qtool'", condense=shared)
    version, tensors = header.get("version"), header.get("tensors")
    if type(version) is int and version > VERSION:
        raise QtoolError(
            "newer_version",
            f"it is in qtool's format version {version}, newer than the version {VERSION} "
            "that this release reads; upgrade qtool",
        )
    if type(version) is not int or version < 1 or not isinstance(tensors, dict):
        raise QtoolError("damaged", "the header entry 'qtool' needs a `version` and `tensors`")
    for name, description in tensors.items():
        if not isinstance(description, dict):
            raise QtoolError("damaged", f"the qtool header's entry for '{name}' is not an object")
    return tensors


def _shared(seen: dict[str, Any], names: dict[str, str], description: Json) -> Json:
    """Descriptions repeat stored names, and a few types and shapes. One copy of each will do."""
    for key in PARTS:
        if isinstance(name := description.get(key), str):
            description[key] = names.get(name, name)
    for key in ("type", "dtype", "shape", "block_shape"):
        if isinstance(value := description.get(key), str | list):
            description[key] = seen.setdefault(repr(value), value)
    return description


def _build(inventory: Inventory, description: Json) -> Decoded:
    unknown = description.keys() - {"type", "shape", "block_shape", "dtype", *PARTS}
    qtype = SCALED_TYPES.get(str(description.get("type")))
    if qtype is None or unknown:
        what = f"key '{min(unknown)}'" if unknown else f"type {description.get('type')!r:.60}"
        raise QtoolError("damaged", f"the qtool header gives it the unknown {what}")
    shape, blocks = (checked_shape(description.get(key)) for key in ("shape", "block_shape"))
    if len(blocks) != len(shape) or 0 in blocks:
        raise QtoolError("damaged", f"blocks of {list(blocks)} do not fit shape {list(shape)}")
    part = partial(_part, inventory, description)
    grid = grid_shape(shape, blocks)
    scale = part("scale", grid, (qtype.scale_format,) if qtype.scale_format else FLOATS)
    if qtype.name == "nvfp4":
        factor = part("tensor_scale", (1,) * len(shape), ("float32",))
        scale = Scaled(scale, scale.dtype, factor, one_block(grid))
    zero_point = None
    if description.get("zero_point") is not None:
        zero_point = part("zero_point", grid, (CARRIERS[qtype.element].name,))
    scaled = Scaled(_codes(part, qtype, shape), qtype.element, scale, blocks, zero_point)
    return Decoded(scaled, qtype.name, dtype=float_name(description.get("dtype")))


def _codes(part: "partial[Array]", qtype: QType, shape: Shape) -> Array:
    if qtype.bits >= 8:
        return part("codes", shape, (code_dtype(qtype.element),))
    count = shape[-1] if shape else 1
    packed = part("codes", (*shape[:-1], -(-count * qtype.bits // 8)), ("uint8",))
    return reshape(unpack(packed, qtype.bits, count, signed=qtype.element.startswith("int")), shape)


def _part(
    inventory: Inventory, description: Json, role: str, shape: Shape, dtypes: tuple[Any, ...]
) -> Array:
    name = description.get(role)
    if not isinstance(name, str):
        raise QtoolError("damaged", f"the qtool header names no {role} for it")
    array = inventory.stored(name)
    if array.shape != shape or array.dtype not in dtypes:
        raise QtoolError(
            "damaged",
            f"'{name}' is {array.dtype} {list(array.shape)}, but the qtool header implies "
            f"{dtypes[0]} {list(shape)}",
        )
    return array
