"""onnxruntime's weight-only operators, whose codes are packed into bytes."""

from collections.abc import Callable
from math import prod

import numpy as np

from qtool.arrays import Array, Cast, Mapped, crop, reshape, unpack
from qtool.arrays.boxes import checked_shape, whole
from qtool.errors import QtoolError
from qtool.formats.graphs import Constant
from qtool.kernels.dtypes import FLOAT4, NF4
from qtool.kernels.operands import Data, Shape
from qtool.layouts.producers.onnx.operators import Use
from qtool.layouts.shared.assembly import flat_blocks
from qtool.schemes.scaled import Scaled, constant

#: bitsandbytes' FP4, which is not E2M1.
_FP4 = np.outer([1, -1], np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12).astype(np.float32).ravel()
_GLOBAL_SCALES = (15, 16)


def _matmul_nbits(use: Use, codes: Constant, scale: Array, zero_point: Constant | None) -> Scaled:
    """Stored as N rows of K codes, padded to whole blocks; given as [K, N], like the original."""
    numbers = use.node.numbers
    if use.node.input(4) or numbers.get("weight_prepacked"):
        raise _unsupported(use, "g_idx" if use.node.input(4) else "weight_prepacked")
    rows, count = checked_shape([numbers.get("N", 0), numbers.get("K", 0)])
    _require_blocks(use)
    data = _bytes(use, codes, (rows, -(-count // use.group) * use.group * use.bits // 8))
    return _packed_rows(use, data, count, scale, zero_point).transposed((1, 0))


def _embedding(use: Use, codes: Constant, scale: Array, zero_point: Constant | None) -> Scaled:
    """GatherBlockQuantized's embeddings in bytes, which are rows as MatMulNBits has them."""
    if not codes.shape or use.axis not in (-1, len(codes.shape) - 1):
        raise _unsupported(use, f"bytes and quantize_axis={use.axis}")
    _require_blocks(use)
    return _packed_rows(use, codes.stored, codes.shape[-1] * 8 // use.bits, scale, zero_point)


def _experts(use: Use, codes: Constant, scale: Array, zero_point: Constant | None) -> Scaled:
    """QMoE's [E, N, K], with a scale for each row or for each block of a row."""
    node = use.node
    if node.mode not in ("", "int") or any(map(node.input, _GLOBAL_SCALES)):
        raise _unsupported(use, f"quant_type '{node.mode}'" if node.mode else "global scales")
    if (order := node.numbers.get("weights_prepacked", -1)) != 0:
        raise _unsupported(use, f"weights_prepacked={order}, which lets a GPU choose the order,")
    if codes.element != "uint8" or len(codes.shape) != 3:
        raise _unsupported(use, f"{codes.element} weights of shape {list(codes.shape)}")
    _require_blocks(use._replace(group=use.group or 4))
    count = codes.shape[-1] * 8 // use.bits
    if use.group and len(scale.shape) == 3:
        return _packed_rows(use, codes.stored, count, scale, zero_point)
    if zero_point and len(zero_point.shape) == 2 and zero_point.element == "uint8":
        # With one for each row, it is an expert's zero points that are packed together.
        zeros = _fields(zero_point.stored, use.bits, codes.shape[:2])
        zero_point = Constant(reshape(zeros, (*zeros.shape, 1)), "uint8", (*zeros.shape, 1))
    return _packed_rows(use._replace(group=count or 1), codes.stored, count, scale, zero_point)


def _bnb4(use: Use, codes: Constant, scale: Array, zero_point: Constant | None) -> Scaled:
    """[N, K] flattened, high nibble first, in blocks that run across rows; given as [K, N]."""
    numbers = use.node.numbers
    kind = numbers.get("quant_type")
    if kind not in (0, 1) or use.group <= 0:
        raise _unsupported(use, f"quant_type={kind} and block_size={use.group}")
    shape = checked_shape([numbers.get("N", 0), numbers.get("K", 0)])
    flat = unpack(_bytes(use, codes, (-(-prod(shape) // 2),)), 4, prod(shape), high_first=True)
    scale, blocks = flat_blocks(_arranged(scale, (-(-flat.size // use.group),)), shape, use.group)
    element, table = (NF4, None) if kind else (FLOAT4, _FP4)
    return Scaled(reshape(flat, shape), element, scale, blocks, table=table).transposed((1, 0))


READERS: dict[str, Callable[[Use, Constant, Array, Constant | None], Scaled]] = {
    "MatMulNBits": _matmul_nbits,
    "GatherBlockQuantized": _embedding,
    "QMoE": _experts,
    "MatMulBnb4": _bnb4,
}


def _unsupported(use: Use, feature: str) -> QtoolError:
    return QtoolError("unsupported", f"{use.node.op} with {feature} is not supported")


def _require_blocks(use: Use) -> None:
    if use.bits not in (2, 4, 8) or use.group <= 0 or use.group % 4:
        raise _unsupported(use, f"bits={use.bits} and block_size={use.group}")


def _bytes(use: Use, codes: Constant, shape: Shape) -> Array:
    if codes.element != "uint8" or codes.size != prod(shape):
        numbers = use.node.numbers
        raise QtoolError(
            "shape",
            f"{use.node.op} with K={numbers.get('K')} and N={numbers.get('N')} needs "
            f"{prod(shape)} bytes of uint8, but it is {codes.element} {list(codes.shape)}",
        )
    return reshape(codes.stored, shape)


def _packed_rows(
    use: Use, data: Array, count: int, scale: Array, zero_point: Constant | None
) -> Scaled:
    """Rows of unsigned codes. Zero points are packed likewise, are floats, or are the midpoint."""
    rows, bits = data.shape[:-1], use.bits
    grid = (*rows, -(-count // use.group))
    scale, bias = _arranged(scale, grid), None
    if zero_point is None:
        zeros = constant(1 << (bits - 1), "uint8")
    elif zero_point.element == "uint8":
        zeros = _fields(zero_point.stored, bits, grid)
    else:
        zeros, bias = _in_two_parts(_arranged(zero_point.elements(), grid), scale, bits)
    codes = crop(data, whole((*rows, count))) if bits == 8 else unpack(data, bits, count)
    return Scaled(codes, f"uint{bits}", scale, (*[1] * len(rows), use.group), zeros, bias)


def _fields(packed: Array, bits: int, shape: Shape) -> Array:
    """Rows of narrow fields, each padded to a byte."""
    return unpack(_arranged(packed, (*shape[:-1], -(-shape[-1] * bits // 8))), bits, shape[-1])


def _in_two_parts(zero_point: Array, scale: Array, bits: int) -> tuple[Array, Array | None]:
    """Float zero points as the nearest codes, and a bias for what remains, if anything does."""
    given = Cast(zero_point, overflow="inf")
    nearest = Mapped(_nearest_code, "uint8", given, constant((1 << bits) - 1))
    if all(np.array_equal(nearest.read(box), given.read(box)) for box in given.pieces()):
        return nearest, None
    return nearest, Mapped(_remainder, "float32", given, nearest, Cast(scale, overflow="inf"))


def _nearest_code(zero_point: Data, highest: Data) -> Data:
    return np.asarray(np.clip(np.rint(np.nan_to_num(zero_point)), 0, highest))


def _remainder(zero_point: Data, nearest: Data, scale: Data) -> Data:
    return np.asarray((nearest - zero_point) * scale)


def _arranged(parameter: Array, shape: Shape) -> Array:
    """Older quantizers store the parameters flat."""
    if parameter.dtype.startswith("complex") or parameter.size != prod(shape):
        found = f"{parameter.dtype} {list(parameter.shape)}"
        raise QtoolError("bad_scale", f"its blocks need parameters of {list(shape)}, not {found}")
    return reshape(parameter, shape)
