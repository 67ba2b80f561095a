"""Whatever looks like codes, and lies beside a tensor that nothing explains, is refused.

The rule knows no producer's names. It knows only what ordinary models keep beside a weight.
"""

import json
import re
from collections.abc import Iterator
from math import prod

import numpy as np

from qtool.arrays import Array
from qtool.errors import QtoolError, listing
from qtool.jsontext import Json
from qtool.kernels.dtypes import E8M0, FLOAT4, FLOAT8, FLOATS, integer_bits
from qtool.kernels.operands import Data, Shape
from qtool.layouts.guards.leftovers import SELF_DESCRIBED
from qtool.layouts.inventory import Inventory
from qtool.schemes.tensor import Tensor

_SMALL_FLOATS = (*FLOAT8, FLOAT4)
_REAL = (*FLOATS, *FLOAT8, E8M0)
#: Graphs say what each tensor is for, and a dump's name is no module's.
_WITHOUT_MODULES = ("gguf", "onnx", "tflite", "npy", "raw")


def _words(*words: str) -> str:
    """A pattern that is compiled only if it is needed, which spares start-up."""
    return rf"(?i)(?<![a-z])({'|'.join(words)})(?![a-z])"


#: Parameters of their own, the last few of weight and spectral normalization.
_ORDINARY = (
    r"(^|_)bias(es$|$|_)|^lora_|embedding$|^(inv_freq|weight(_g|_u|_v|_orig|_mask)?|original\d)$"
)
_ABOUT_ACTIVATIONS = _words("inputs?", "outputs?", "act", "activations?", "[qkv]", "kv", "cache")
_WEIGHT = _words("weights?", "kernel")
_NEVER_CODES = _words("masks?", "pos", "positions?", "counts?", "counters?", "bias")
_TABLE = _words("index", "indices", "id[sx]", "idxs", "tables?", "map", "perm", "buckets?")
_SAMPLE = 4096
#: Indices stay below this, and packed words hardly ever all do.
_LARGEST_INDEX = 1 << 24


def refuse_accompanied(inventory: Inventory) -> None:
    """Look at the codes that nobody claimed, and then at the weights that somebody did."""
    unclaimed = [name for name, array in inventory.arrays.items() if _may_be_codes(name, array)]
    claimed = [
        position
        for position, tensor in enumerate(inventory.tensors)
        if tensor.layout not in (None, *SELF_DESCRIBED) and not tensor.problem
    ]
    if not (unclaimed or claimed) or inventory.files[0].container in _WITHOUT_MODULES:
        return
    modules = _Modules(inventory)
    for name in unclaimed:
        is_float = inventory.arrays[name].dtype in _SMALL_FLOATS
        if error := (_about_floats if is_float else _about_integers)(modules, name):
            inventory.reject(name, error)
    for position in claimed:
        if error := _about_decoded(modules, inventory.tensors[position]):
            inventory.withdraw(position, error)


class _Modules:
    """The unexplained arrays of each module, and the modules that are more than one weight."""

    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self._strangers: dict[str, list[str]] = {}
        self._parents: set[str] = set()
        for name in inventory.origin:
            module = name.rpartition(".")[0]
            while (module := module.rpartition(".")[0]) and module not in self._parents:
                self._parents.add(module)
        for name, array in inventory.arrays.items():
            module, _, part = name.rpartition(".")
            owner, _, inner = module.rpartition(".")
            # As in `weight.step` and `weight_quantizer.step`.
            beneath = inner.startswith("weight") or module in inventory.origin
            if array.size and (beneath or not re.search(_ORDINARY, part)):
                self._strangers.setdefault(owner if beneath else module, []).append(name)

    def beside(self, name: str) -> Iterator[tuple[str, Array]]:
        for other in self._strangers.get(name.rpartition(".")[0], ()):
            if other != name:
                yield other, self.inventory.stored(other)

    def has_other_uses(self, name: str) -> bool:
        """Whether the module has layers within it, or a weight that is not this tensor."""
        module, _, part = name.rpartition(".")
        if part == "weight":
            return False
        return not module or module in self._parents or f"{module}.weight" in self.inventory.origin

    def scales(self, name: str, shape: Shape) -> list[str]:
        """What could be a tensor's scales. In a module with other uses, they bear its name."""
        among_peers = not re.search(_WEIGHT, _part(name)) and any(
            array.dtype in FLOATS and len(array.shape) > 1 and array.size >= prod(shape)
            for _, array in self.beside(name)
        )
        stem = name if among_peers or self.has_other_uses(name) else ""
        return [
            other
            for other, array in self.beside(name)
            if other.startswith(stem)
            and array.dtype in (*_REAL, "uint8")
            and _is_shaped_like_scale(array.shape, shape)
        ]


def _may_be_codes(name: str, array: Array) -> bool:
    """A matrix of narrow floats or of integers, or a weight flattened to bytes."""
    is_integer = array.dtype.startswith(("int", "uint")) and integer_bits(array.dtype) < 64
    if not (is_integer or array.dtype in _SMALL_FLOATS) or not array.size:
        return False
    if not is_integer:
        return len(array.shape) > 1
    is_weight = re.search(_WEIGHT, _part(name))
    if not is_weight and ("." not in name or "/" in name or ":" in name):
        return False  # loose arrays and a graph's activations, which share no module
    return sum(length > 1 for length in array.shape) > (0 if is_weight else 1)


def _is_shaped_like_scale(found: Shape, shape: Shape) -> bool:
    """One value, or one for each row, column, group or tile; perhaps flattened or transposed."""
    count, size = prod(found), prod(shape)
    if count == 1 or count > size // 4:
        return count == 1

    def divides(parts: int, length: int) -> bool:
        blocks = (-(-length // block) for block in (16, 32, 64, 128, 256))
        return length % parts == 0 or parts in blocks or parts == -(-length // 128) * 128

    return divides(count, size) or all(any(divides(n, length) for length in shape) for n in found)


def _about_floats(modules: _Modules, name: str) -> QtoolError | None:
    array = modules.inventory.arrays[name]
    # Where a whole model was cast, its other parameters are FP8 too.
    found = modules.scales(name, array.shape)
    found = [
        n for n in found if n.startswith(name) or modules.inventory.stored(n).dtype != array.dtype
    ]
    if not found:
        return None
    scale = found[0].removeprefix(name.removesuffix(_part(name)))
    return _error(
        name,
        f"is {array.dtype}",
        found,
        f"if it has no scale, say so with {_params({name: {'scale': 1}})}; if it is to be "
        f"multiplied by '{scale}', use {_params({name: {'scale': scale}})}",
    )


def _about_integers(modules: _Modules, name: str) -> QtoolError | None:
    array, part = modules.inventory.arrays[name], _part(name)
    found = [other for other, beside in modules.beside(name) if beside.dtype in _REAL]
    if not found or is_mask_or_positions(name, array):
        return None
    if not re.search(_WEIGHT, part):
        sample = _sample(array)
        is_small = array.itemsize == 4 and sample.min() >= -1 and sample.max() < _LARGEST_INDEX
        # Any one of these signs of an index table is true of some codes too.
        if sum(map(bool, (is_small, re.search(_TABLE, part), modules.has_other_uses(name)))) > 1:
            return None
    plain = _params({name: {"type": array.dtype}})
    advice = f"decode it with the tool that made it; if it is plain integers, say so with {plain}"
    return _error(name, f"is {array.dtype} that may be codes", found, advice)


def _about_decoded(modules: _Modules, tensor: Tensor) -> QtoolError | None:
    inventory, found = modules.inventory, {}
    for name in modules.scales(tensor.name, tensor.shape):
        array = inventory.stored(name)
        of_activations = array.size == 1 and re.search(_ABOUT_ACTIVATIONS, _part(name))
        if array.dtype in _REAL and not of_activations and not inventory.params.get(name).type:
            found[name] = {"type": "uint8" if array.dtype == E8M0 else array.dtype}
    is_given = tensor.layout == "handmade" and isinstance(
        inventory.params.get(tensor.name).scale, Array
    )
    if not found or is_given:
        return None
    advice = f"if that is a parameter of its own, say so with {_params(found)}"
    return _error(tensor.name, f"is quantized as {tensor.type}", list(found), advice)


def is_mask_or_positions(name: str, array: Array) -> bool:
    """Whether a module's matrix of integers plainly stands for itself, by name or by value."""
    if not _may_be_codes(name, array) or re.search(_WEIGHT, _part(name)):
        return False
    return bool(re.search(_NEVER_CODES, _part(name))) or set(_sample(array).flat) == {0, 1}


def holds_packed_words(array: Array) -> bool:
    """Whether a matrix of 32-bit integers uses bits that only packed codes are likely to."""
    if integer_bits(array.dtype) != 32 or len(array.shape) < 2 or not array.size:
        return False
    return bool(np.abs(_sample(array).astype(np.int64)).max() >= _LARGEST_INDEX << 4)


def _sample(array: Array) -> Data:
    """From the middle row, since the first are often padding."""
    box = [slice(length // 2, length // 2 + 1) for length in array.shape[:-1]]
    return array.read((*box, slice(0, min(array.shape[-1], _SAMPLE))))


def _error(name: str, what: str, found: list[str], advice: str) -> QtoolError:
    module = name.rpartition(".")[0]
    holder = f"module '{module}'" if module else "the file"
    parts = listing(other.removeprefix(f"{module}.") for other in found)
    message = f"it {what}, and {holder} also holds {parts}, which nothing explains"
    return QtoolError("unexplained", f"{message} and may change its values; {advice}")


def _params(entries: Json) -> str:
    """The option that says the same of every module's part of that name."""
    globs = {f"*.{_part(name)}" if "." in name else name: said for name, said in entries.items()}
    return f"--params '{json.dumps(globs)}'"


def _part(name: str) -> str:
    return name.rpartition(".")[2]
