"""The real values of an ONNX constant, as one node reads it."""

from functools import partial
from math import prod

import numpy as np

from qtool.arrays import Array, Cast, Mapped, Unreadable, reshape
from qtool.errors import QtoolError
from qtool.formats.graphs import Constant
from qtool.formats.onnx import Node
from qtool.kernels.dtypes import E8M0, FLOAT4, FLOAT8, FLOATS, integer_bits
from qtool.kernels.operands import Data
from qtool.layouts.producers.onnx import packed
from qtool.layouts.producers.onnx.operators import INTEGER_PRODUCTS, Use, Wiring
from qtool.layouts.shared.graphs import scaled_along, scaled_in
from qtool.schemes.scaled import Scaled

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
    if node.op in packed.READERS and (
        node.op != "GatherBlockQuantized" or codes.element == "uint8"
    ):
        if any(move.op != "Reshape" or node.op != "GatherBlockQuantized" for move in moves):
            raise _moved(node, moves)
        if moves and len(codes.shape) > 2:  # a head's [N, blocks, bytes], as an embedding's rows
            rows = reshape(codes.stored, (codes.shape[0], prod(codes.shape[1:])))
            codes = Constant(rows, codes.element, rows.shape)
        return packed.READERS[node.op](use, codes, scale, zero_point)
    if zero_point and zero_point.element != codes.element:
        message = f"it is {codes.element}, but its zero point is {zero_point.element}"
        raise QtoolError("bad_zero_point", message)
    zeros = zero_point.elements() if zero_point else None
    if node.op == "QLinearMatMul" and len(scale.shape) > 1 and not moves:
        return _broadcast(codes, scale, zeros)
    several = scale.size != 1 or (zero_point is not None and zero_point.size != 1)
    axis = _axis(use, codes, scale, moves) if several else 0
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
    return Mapped(partial(_product, alpha=alpha), "float32", weights, factor)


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


def _broadcast(codes: Constant, scale: Array, zero_point: Array | None) -> Scaled:
    """Parameters that have each of the weight's last axes in full, or a length of 1 there."""
    shape = codes.shape
    grid = (1,) * (len(shape) - len(scale.shape)) + scale.shape
    if len(grid) != len(shape) or any(m not in (1, n) for m, n in zip(grid, shape, strict=True)):
        message = f"its scale of shape {list(scale.shape)} does not broadcast to {list(shape)}"
        raise QtoolError("bad_scale", message)
    if zero_point and zero_point.shape == scale.shape:
        zero_point = reshape(zero_point, grid)
    blocks = tuple(n or 1 if m == 1 else 1 for m, n in zip(grid, shape, strict=True))
    return scaled_in(codes.elements(), codes.element, reshape(scale, grid), zero_point, blocks)


def _product(weights: Data, factor: Data, alpha: float) -> Data:
    return np.asarray(weights * factor * np.float32(alpha))
