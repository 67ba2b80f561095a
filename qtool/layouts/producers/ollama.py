"""Ollama's MLX blobs: MLX's packing under other names, described by each file's header."""

from qtool.errors import QtoolError
from qtool.jsontext import Json
from qtool.layouts.inventory import Decoded, Inventory
from qtool.layouts.producers import mlx
from qtool.layouts.shared.declared import Declared
from qtool.layouts.shared.modules import Module

_PARTS = ("", ".scale", ".bias")
_KEYS = ("quant_type", "group_size")
_TYPES: dict[str, Json] = {
    **{f"int{bits}": {"mode": "affine", "bits": bits} for bits in (4, 8)},
    **{mode: {"mode": mode} for mode in mlx.FLOAT_MODES},
}


def claim(inventory: Inventory) -> None:
    blobs_differ = (
        len({tuple(map(contents.metadata.get, _KEYS)) for contents in inventory.files}) > 1
    )
    for name in [name for name, array in inventory.arrays.items() if array.dtype == "uint32"]:
        module, header = Module(inventory, name, ""), inventory.origin[name].metadata
        own = {key: header.get(f"{name}.{key}", header.get(key, "")) for key in _KEYS}
        scale, is_matrix = module.get(".scale"), len(inventory.arrays[name].shape) > 1
        if is_matrix and (own["quant_type"] or (scale and len(scale.shape) > 1)):
            module.claim("ollama", _PARTS, _build, Declared(own, "its file's header"))
            if blobs_differ:
                # Blobs that are gathered into one file share a header, so each speaks for itself.
                header.update({f"{name}.{key}": value for key, value in own.items()})


def _build(module: Module, header: Declared) -> Decoded:
    type, size = header.word("quant_type"), header.word("group_size")
    if type and type not in _TYPES:
        raise header.unsupported("quant_type", ", ".join(_TYPES))
    if size and not (size.isascii() and size.isdigit() and len(size) < 10):
        raise header.wrong("group_size", "a whole number above 0")
    if module.has(".global_scale"):
        raise QtoolError("unsupported", "it has a 'global_scale', which qtool cannot apply")
    settings = _TYPES.get(type, {}) | ({"group_size": int(size)} if size else {})
    return mlx.decode(module, Declared(settings, header.source), _PARTS)
