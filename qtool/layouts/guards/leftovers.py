"""What lies beside a quantized weight once it is claimed: harmless, or a sign of a misreading."""

from qtool.errors import QtoolError, listing
from qtool.kernels.dtypes import FLOATS
from qtool.layouts.inventory import Inventory
from qtool.layouts.shared.scale_names import ACTIVATIONS, CACHES, FACTORS

_PARTS = frozenset((*ACTIVATIONS, *CACHES, *FACTORS))
#: The layouts whose files may hold anything beside a weight, which is then the user's own.
SELF_DESCRIBED = ("qtool", "pytorch", "gguf", "onnx", "tflite")


def settle(inventory: Inventory) -> None:
    """Drop the scales of activations and caches, and refuse weights with a factor left over."""
    # A stack of experts has no `.weight`, so what goes with it follows its name.
    stacks = [t.name for t in inventory.tensors if t.layout not in (None, *SELF_DESCRIBED)]
    stacks = [name for name in stacks if not name.endswith(".weight")]
    inventory.drop(*[f"{name}_{part}" for name in stacks for part in ACTIVATIONS])
    found = [name for name in inventory.arrays if name.rpartition(".")[2] in _PARTS]
    if not found:
        return
    weights = {
        tensor.name.removesuffix(".weight"): position
        for position, tensor in enumerate(inventory.tensors)
        if tensor.layout not in (None, *SELF_DESCRIBED) and tensor.name.endswith(".weight")
    }
    blocks = {layer.rpartition(".")[0] for layer in weights}
    declares_cache = any(
        inventory.quantization.get(f"kv_cache_{k}") for k in ("scheme", "quant_algo")
    )
    unapplied = []
    for name in found:
        layer, _, part = name.rpartition(".")
        if part in CACHES:
            # Some models have a real `k_scale`, with a value for each channel.
            beside = (layer in weights or layer in blocks) and inventory.arrays[name].size == 1
            if beside or (declares_cache and layer.endswith(("attn", "attention", "_proj"))):
                inventory.drop(name)
        elif layer in weights and part in ACTIVATIONS:
            inventory.drop(name)
        elif layer in weights:
            _refuse(inventory, weights[layer], part)
        elif part.startswith("weight_scale") and _lacks_codes(inventory, layer):
            unapplied.append(name)
    if unapplied and inventory.quantization:
        message = f"{listing(unapplied)} has no quantized weight beside it, so scales nothing"
        inventory.report("unused_scale", "warning", message)


def _lacks_codes(inventory: Inventory, layer: str) -> bool:
    weight = inventory.arrays.get(f"{layer}.weight")
    return weight is None or weight.dtype in FLOATS


def _refuse(inventory: Inventory, position: int, part: str) -> None:
    message = (
        f"it has a '{part}' beside it, which qtool cannot apply to such a weight; "
        "without it the model would be wrong"
    )
    inventory.withdraw(position, QtoolError("unsupported", message))
