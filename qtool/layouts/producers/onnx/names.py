"""The names that weights had before onnxruntime's quantizers added suffixes to them."""

import re
from collections import Counter

from qtool.errors import Finding, counted, listing
from qtool.formats.base import Contents
from qtool.formats.onnx import Node
from qtool.layouts.producers.onnx.operators import Wiring
from qtool.schemes.tensor import Tensor

_SUFFIXED = re.compile(r"(.+?)(_Transposed)?(_quantized|(_DQ)?_Q[248]|_Bnb4)?", re.DOTALL)
_GEMMS = ("Gemm", "QGemm")
_MATMULS = ("MatMul", "MatMulInteger", "MatMulNBits")


def undo(
    own: Contents | None,
    tensors: dict[str, Tensor],
    other: Contents | None,
    others: dict[str, Tensor],
) -> tuple[dict[str, Tensor], list[Finding]]:
    if own is None:
        return tensors, []
    ours = _originals(tensors, others)
    theirs = _originals(others, tensors) if other else {}
    partners = {theirs.get(name, name): tensor for name, tensor in others.items()}
    wiring, other_wiring = Wiring(own.facts), Wiring(other.facts) if other else None
    paired: dict[str, Tensor] = {}
    renamed, transposed = [], []
    for name, tensor in tensors.items():
        original = ours.get(name, name)
        if original == name or original not in partners:
            paired[name] = tensor
            continue
        renamed.append(name)
        partner = partners[original]
        flipped = "_Transposed" in name[len(original) :] or (
            other_wiring is not None
            and "_Transposed" not in partner.name
            and _was_gemm(wiring, tensor.name, other_wiring, partner.name)
        )
        if flipped and len(tensor.shape) == 2 and not tensor.problem:
            tensor = tensor.permuted((1, 0))
            transposed.append(name)
        paired[original] = tensor
    if not renamed:
        return tensors, []
    message = f"paired {counted(len(renamed), 'tensor')} without the ONNX quantizer's suffixes"
    if transposed:
        message += f", and undid its transposing of {listing(transposed)}"
    return paired, [Finding("renamed", "note", f"{own.file.label}: {message}")]


def _originals(tensors: dict[str, Tensor], others: dict[str, Tensor]) -> dict[str, str]:
    """The original of each name that has no partner, unless two would then be alike."""
    stems = {name: match[1] for name in tensors if (match := _SUFFIXED.fullmatch(name))}
    counts = Counter(stems.values())
    return {name: stem for name, stem in stems.items() if counts[stem] == 1 and name not in others}


def _was_gemm(wiring: Wiring, name: str, other: Wiring, other_name: str) -> bool:
    """Older quantizers turn Gemm with transB into MatMul, and transpose under the same name."""
    gemms = [node for node in _readers(other, other_name) if node.op in _GEMMS]
    is_matmul = any(node.op in _MATMULS for node in _readers(wiring, name))
    return is_matmul and any(node.numbers.get("transB") for node in gemms)


def _readers(wiring: Wiring, name: str) -> list[Node]:
    floats = (value for node in wiring.readers(name, "DequantizeLinear") for value in node.outputs)
    return [node for value in (name, *floats) for node in wiring.readers(value)]
