"""The real values of an ONNX constant, as one node reads it."""

from math import prod

import numpy as np

from qtool.arrays import Array, Cast, Mapped, Unreadable, crop, reshape, unpack
from qtool.arrays.boxes import checked_shape, whole
from qtool.errors import QtoolError
from qtool.formats.graphs import Constant
from qtool.formats.onnx import Node
from qtool.kernels.dtypes import E8M0, FLOAT4, FLOAT8, FLOATS, integer_bits
from qtool.layouts.producers.onnx.operators import INTEGER_PRODUCTS, Use, Wiring
from qtool.layouts.shared.graphs import scaled_along
from qtool.schemes.scaled import Scaled, constant

SCALE_ELEMENTS = (*FLOATS, *FLOAT8, E8M0)


def is_code(element: str | None) -> bool:
    return element in (*FLOAT8, FLOAT4) or 0 < integer_bits(element or "") <= 32


def read_as(wiring: Wiring, use: Use) -> Scaled:
    """The constant behind `use.codes`."""
    name, moves = wiring.source(use.codes)
    codes, node = wiring.graph.constants[name], use.node
    if not is_code(codes.element):
        raise QtoolError("undecodable", f"{node.op} reads it as codes, but it is {codes.element}")
    scale = _scale(wiring, use, use.scale)
    if use.input_scale:
        scale = _bias_scale(scale, _scale(wiring, use, use.input_scale), node.alpha)
    zero_point = _parameter(wiring, use, use.zero_point, "zero point") if use.zero_point else None
    if node.op == "MatMulNBits" or (node.op, codes.element) == ("GatherBlockQuantized", "uint8"):
        if moves:
            raise _moved(node, moves)
        build = _matmul_nbits if node.op == "MatMulNBits" else _packed_table
        return build(use, codes, scale, zero_point)
    if zero_point and zero_point.element != codes.element:
        message = f"it is {codes.element}, but its zero point is {zero_point.element}"
        raise QtoolError("bad_zero_point", message)
    several = scale.size != 1 or (zero_point is not None and zero_point.size != 1)
    axis = _axis(use, codes, scale, moves) if several else 0
    zeros = zero_point.elements() if zero_point else None
    return scaled_along(codes.elements(), codes.element, scale, zeros, axis, use.group)


def _parameter(wiring: Wiring, use: Use, value: str, role: str) -> Constant:
    name = wiring.constant(value)
    if not name:
        fault = f"'{value}' is not a constant" if value else "cannot be found in the graph"
        raise QtoolError(
            "missing_scale", f"{use.node.op} reads it as codes, but its {role} {fault}"
        )
    found = wiring.graph.constants[name]
    if isinstance(found.stored, Unreadable):
        raise found.stored.error
    return found


def _scale(wiring: Wiring, use: Use, value: str) -> Array:
    scale = _parameter(wiring, use, value, "scale")
    if scale.element not in SCALE_ELEMENTS:
        raise QtoolError("bad_scale", f"its scale '{value}' is {scale.element}, not a float")
    return scale.stored


def _bias_scale(weight_scale: Array, input_scale: Array, alpha: float) -> Array:
    if input_scale.size != 1:
        raise QtoolError("bad_scale", f"its layer's input has {input_scale.size} scales, not 1")
    factor = reshape(Cast(input_scale, overflow="inf"), ())
    weights = Cast(weight_scale, overflow="inf")
    return Mapped(
        np.multiply, "float32", Mapped(np.multiply, "float32", weights, factor), constant(alpha)
    )


def _axis(use: Use, codes: Constant, scale: Array, moves: list[Node]) -> int:
    """The axis of the constant along which the node's several scales lie."""
    axis, rank, op = use.axis, len(codes.shape), use.node.op
    if op in INTEGER_PRODUCTS and scale.size != 1:
        # The scales multiply the node's result, so they must line up with its channels.
        trailing = 1 if op == "MatMulInteger" else max(rank - 1, 1)
        if scale.shape[-trailing:] != (scale.size, *[1] * (trailing - 1)):
            axis = None
    if axis is None:
        message = f"{op} reads it with parameters of shape {list(scale.shape)}, on no known axis"
        raise QtoolError("bad_scale", message)
    if [move.op for move in moves] == ["Gather"] and not use.group:
        gathered = moves[0].numbers.get("axis", 0)
        if gathered % max(rank, 1) - rank < axis < 0 or 0 <= axis < gathered:
            return axis  # counted from an end that gathering leaves as it is
    for move in moves:
        order = move.perm or range(rank)[::-1]
        if move.op != "Transpose" or use.group or sorted(order) != list(range(rank)):
            raise _moved(use.node, moves)
        axis = order[axis] if -rank <= axis < rank else axis
    return axis


def _moved(node: Node, moves: list[Node]) -> QtoolError:
    route = " and ".join(move.op for move in reversed(moves))
    message = f"it passes through {route} before {node.op} applies several scales"
    return QtoolError("unsupported", f"{message}, which is not supported")


def _matmul_nbits(use: Use, codes: Constant, scale: Array, zero_point: Constant | None) -> Scaled:
    """Stored as N rows of K codes, padded to whole blocks; given as [K, N], like the original."""
    numbers = use.node.numbers
    if use.node.input(4) or numbers.get("weight_prepacked"):
        feature = "g_idx" if use.node.input(4) else "weight_prepacked"
        raise QtoolError("unsupported", f"MatMulNBits with {feature} is not supported")
    rows, count = checked_shape([numbers.get("N", 0), numbers.get("K", 0)])
    bits = _bits(use)
    row_bytes = -(-count // use.group) * use.group * bits // 8
    if codes.element != "uint8" or codes.size != rows * row_bytes:
        raise QtoolError(
            "shape",
            f"MatMulNBits with K={count} and N={rows} needs {rows * row_bytes} bytes of uint8, "
            f"but it is {codes.element} {list(codes.shape)}",
        )
    data = reshape(codes.stored, (rows, row_bytes))
    return _packed_rows(data, count, bits, use.group, scale, zero_point).transposed((1, 0))


def _packed_table(use: Use, codes: Constant, scale: Array, zero_point: Constant | None) -> Scaled:
    """GatherBlockQuantized's embeddings in bytes, which are rows as MatMulNBits has them."""
    if not codes.shape or use.axis not in (-1, len(codes.shape) - 1):
        message = f"GatherBlockQuantized on bytes with quantize_axis={use.axis} is not supported"
        raise QtoolError("unsupported", message)
    bits = _bits(use)
    count = codes.shape[-1] * 8 // bits
    return _packed_rows(codes.stored, count, bits, use.group, scale, zero_point)


def _bits(use: Use) -> int:
    bits = use.node.numbers.get("bits", 4)
    if bits not in (2, 4, 8) or use.group <= 0 or use.group % 4:
        message = f"{use.node.op} with bits={bits} and block_size={use.group} is not supported"
        raise QtoolError("unsupported", message)
    return bits


def _packed_rows(
    data: Array, count: int, bits: int, group: int, scale: Array, zero_point: Constant | None
) -> Scaled:
    """Rows of unsigned codes. Zero points are packed likewise, are floats, or are the midpoint."""
    rows, blocks = data.shape[:-1], -(-count // group)

    def fields(array: Array, length: int) -> Array:
        return crop(array, whole((*rows, length))) if bits == 8 else unpack(array, bits, length)

    if zero_point is None:
        zeros = constant(1 << (bits - 1), "uint8")
    elif zero_point.element == "uint8":
        zeros = fields(_arranged(zero_point.stored, (*rows, -(-blocks * bits // 8))), blocks)
    else:
        zeros = _arranged(zero_point.elements(), (*rows, blocks))
    block_shape = (*[1] * len(rows), group)
    scales = _arranged(scale, (*rows, blocks))
    return Scaled(fields(data, count), f"uint{bits}", scales, block_shape, zeros)


def _arranged(parameter: Array, shape: tuple[int, ...]) -> Array:
    """Older quantizers store the parameters flat."""
    if parameter.dtype.startswith("complex") or parameter.size != prod(shape):
        found = f"{parameter.dtype} {list(parameter.shape)}"
        raise QtoolError("bad_scale", f"its blocks need parameters of {list(shape)}, not {found}")
    return reshape(parameter, shape)
