"""After the layouts have claimed what they know: refusing what would be read wrongly."""

import json
import re
from dataclasses import replace

from qtool.arrays import Unreadable
from qtool.errors import QtoolError
from qtool.kernels.dtypes import FLOAT4, FLOAT8, FLOATS
from qtool.layouts.inventory import Inventory
from qtool.layouts.shared.scale_names import SCALE_ENDINGS, SCALE_NAME
from qtool.schemes.tensor import Tensor

#: How the names of packed codes end, in layouts that qtool reads and in some that it does not.
_PACKED_NAME = re.compile(r"_packed(_\d+)?$|(^|\.)(qweight|W_q|q_weight|weight_compressed)$")
#: The part that holds the codes, and another that tells whose they are.
_FOREIGN = {
    ("q_weight", "q_scale_max"): "EXL2",
    ("trellis", "suh"): "EXL3",
    ("qweight", "wscales"): "Nunchaku's SVDQuant",
}
_FOREIGN_CODES = tuple(codes for codes, _ in _FOREIGN)
#: What people call a zero point, beyond the names that are read as one.
_ZERO_WORDS = ("zero_points", "zero_point", "zeropoint", "zeros", "zero", "zp")
_SHARD_NAME = re.compile(r"-\d+-of-(?!0*1\.)\d+\.safetensors$")


def refuse_unknown_method(inventory: Inventory, known: list[str]) -> None:
    if inventory.method and inventory.method not in known:
        inventory.refuse(
            "unsupported",
            f"{inventory.declarer} has quant_method {inventory.method!r:.60}, "
            f"which qtool does not read; it reads {', '.join(sorted(set(known)))}",
        )


def refuse_foreign(inventory: Inventory) -> None:
    """The codes of layouts that qtool knows only well enough to name."""
    for name in [name for name in inventory.arrays if name.endswith(_FOREIGN_CODES)]:
        prefix = name[: name.rfind(".") + 1]
        for (codes, telling), layout in _FOREIGN.items():
            if name == prefix + codes and prefix + telling in inventory.origin:
                message = (
                    f"it holds codes of {layout}, which qtool does not decode; "
                    "go back to the model that it was made from"
                )
                _refuse(inventory, name, "unsupported", message)


def refuse_unexplained(inventory: Inventory) -> None:
    """Packed codes that nobody claimed, and FP8 weights whose scales have gone missing."""
    scales = [
        name for name in (*inventory.arrays, *inventory.absent) if name.endswith(SCALE_ENDINGS)
    ]
    strays = dict.fromkeys(name for name in scales if _is_stray_scale(inventory, name))
    stray_of = {_module(name): name for name in strays}
    declarer = inventory.declarer if inventory.quantization else ""
    for name, array in list(inventory.arrays.items()):
        if array.dtype in (*FLOAT8, FLOAT4) and name not in strays:
            stray = stray_of.get(_module(name)) or next(iter(strays), None)
            implied = (
                f"the scale tensor '{stray}'" if stray else declarer or inventory.implies_scales
            )
            if implied:
                kind = "FP4" if array.dtype == FLOAT4 else "FP8"
                message = _NO_SCALE.format(kind=kind, implied=implied, name=name)
                _refuse(inventory, name, "missing_scale", message)
        elif array.dtype not in FLOATS and _PACKED_NAME.search(name):
            _refuse(inventory, name, "unsupported", _PACKED)
        elif declarer and inventory.method != "qtool" and _holds_codes(inventory, name):
            _refuse(inventory, name, "missing_scale", _SCALE_GONE.format(array.dtype, declarer))


_NO_SCALE = (
    "it is {kind} with no scale, though {implied} implies that it has one; find the file or shard "
    """with its scale, or say that it has none: --params '{{"{name}": {{"scale": 1}}}}'"""
)
_SCALE_GONE = (
    "it is {}, and {} says that the model is quantized, but its scale is missing; "
    "find the file or shard that has it"
)
_PACKED = (
    "it holds packed codes, and nothing here says how to read them: the layout is unknown, or "
    "the header, config or scale that described them was lost; go back to the original files"
)


def _holds_codes(inventory: Inventory, name: str) -> bool:
    """A weight that is not real numbers. bitsandbytes may label a column of bytes as floats."""
    array = inventory.arrays[name]
    if name.rpartition(".")[2] != "weight" or len(array.shape) < 2:
        return False
    if array.dtype in FLOATS:
        return array.shape[1:] == (1,) and (
            inventory.quantization.get("bnb_4bit_quant_storage") == array.dtype
        )
    return array.dtype in ("int8", "uint8", "int32", "uint32")


def _is_stray_scale(inventory: Inventory, name: str) -> bool:
    """A scale that nobody claimed. A norm's `scale` is a real parameter, and is not one."""
    if not SCALE_NAME.search(name):
        return False
    module = _module(name)
    beside = inventory.arrays.get(f"{module}.weight") or inventory.arrays.get(module)
    if beside and beside.dtype in FLOAT8:
        return True
    return bool(re.search(r"^scales?$|weight_scale$|scale_weight$|_scale_inv$", name))


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _refuse(inventory: Inventory, name: str, code: str, message: str) -> None:
    inventory.reject(name, QtoolError(code, message))


def warn_of_stray_zero_points(inventory: Inventory) -> None:
    """An array named much like the zero point of a tensor that is being read without one."""
    strays = {
        name.removesuffix(word).rstrip("_./"): name
        for name in inventory.arrays
        if name.endswith(_ZERO_WORDS)
        for word in _ZERO_WORDS
        if name.endswith(word)
    }
    for tensor in inventory.tensors if strays else ():
        owners = (tensor.name, _module(tensor.name), "")
        stray = next((strays[owner] for owner in owners if owner in strays), None)
        scaled = tensor.scaled if tensor.layout == "handmade" else None
        if (
            stray
            and scaled
            and not scaled.zero_point
            and not inventory.params.get(tensor.name).zero_point
        ):
            params = json.dumps({tensor.name: {"zero_point": stray}})
            message = f"'{stray}' is not applied to '{tensor.name}'; if it is its zero point, say"
            inventory.report("unused_zero_point", "warning", f"{message} so: --params '{params}'")
            return


def warn_of_lone_shard(inventory: Inventory) -> None:
    """With no index and no config, nothing says whether an optional part lies in another shard."""
    if len(inventory.files) > 1 or inventory.absent or inventory.quantization:
        return
    has_optional_parts = ("compressed-tensors", "gptq", "handmade")
    is_shard = any(_SHARD_NAME.search(contents.file.label) for contents in inventory.files)
    if is_shard and any(tensor.layout in has_optional_parts for tensor in inventory.tensors):
        inventory.report(
            "lone_shard",
            "warning",
            "this is one shard of several, with no index or config beside it; any zero point or "
            "g_idx in another shard is not applied, so prefer the model's folder",
        )


def refuse_incomplete(inventory: Inventory, tensors: dict[str, Tensor]) -> None:
    """Codes whose module has a part in a shard that is not here, which may be a zero point."""
    unneeded = (".bias", "_bias", ".input_scale")
    lacking = {_module(name): name for name in inventory.absent if not name.endswith(unneeded)}
    lacking.pop("", None)
    for name, tensor in tensors.items() if inventory.absent else ():
        companions = (f"{name}_{part}" for part in ("scale", "zero_point"))
        part = next((c for c in companions if c in inventory.absent), None) or lacking.get(
            _module(name)
        )
        if part and (tensor.quantized or tensor.type not in FLOATS) and tensor.layout != "qtool":
            message = f"it needs '{part}', which the index places in {inventory.absent[part]}"
            error = QtoolError("missing_scale", f"{message}, and that is missing")
            tensors[name] = replace(tensor, data=Unreadable(tensor.shape, tensor.type, error))
