"""ONNX's quantized operators: which of a node's inputs are codes, and which are their parameters.

From the operator specifications of ONNX and of onnxruntime's `com.microsoft` domain.
"""

from collections import defaultdict
from collections.abc import Container, Iterator
from typing import NamedTuple

from qtool.formats.onnx import Graph, Node
from qtool.formats.onnx.data import ELEMENTS


class Use(NamedTuple):
    """A value that a node takes for codes. Names are '' where there is none, or none was found."""

    node: Node
    codes: str
    scale: str
    zero_point: str = ""
    axis: int | None = None  # None: the operator takes one scale only
    group: int = 0
    input_scale: str = ""  # for a bias, whose scale is this times that of the weights
    bits: int = 0  # for codes that are packed into bytes


#: Positions among the inputs of codes, scale and zero point, then the axis of several scales.
_Operand = tuple[int, int, int, int | None]
_FIRST: _Operand = (0, 1, 2, None)
_ONE_INPUT = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool", "ReduceMean")

_OPERANDS: dict[str, tuple[_Operand, ...]] = {
    "QLinearConv": (_FIRST, (3, 4, 5, 0)),
    "QLinearMatMul": ((0, 1, 2, -2), (3, 4, 5, -1)),
    "QLinearAdd": (_FIRST, (3, 4, 5, None)),
    "QLinearMul": (_FIRST, (3, 4, 5, None)),
    "QLinearWhere": ((1, 2, 3, None), (4, 5, 6, None)),
    "DynamicQuantizeMatMul": ((1, 2, 3, -1),),
    "MatMulIntegerToFloat": ((0, 2, 4, None), (1, 3, 5, -1)),
    "QAttention": ((0, 3, 6, None), (1, 4, 7, -1)),
    "QEmbedLayerNormalization": tuple((at, at + 6, at + 11, None) for at in range(2, 7)),
    "MatMulNBits": ((1, 2, 3, 0),),
    "MatMulBnb4": ((1, 2, 3, 0),),
    "QMoE": ((2, 3, 11, -1), (5, 6, 12, -1), (8, 9, 13, -1)),
    **{f"QLinear{op}": (_FIRST,) for op in _ONE_INPUT},
}
#: The position of the scale of a node's result. Its zero point comes next.
_RESULT_SCALE = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6),
    **{f"QLinear{op}": 3 for op in _ONE_INPUT},
    "QuantizeLinear": 1,
    "QLinearConcat": 0,
    "QLinearWhere": 7,
    "QGemm": 7,
}
_BIAS = {"QLinearConv": 8, "QGemm": 6}
INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger")
#: Operators for which only the order of the parameters counts, and not their shape.
_FLAT = ("MatMulNBits", "GatherBlockQuantized")

#: Operators that only select or move the elements of their first input.
MOVES = ("Gather", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Expand")
_MAX_STEPS = 16


class Wiring:
    """A graph, with the nodes that make and read each value."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.makers = {name: node for node in graph.nodes for name in node.outputs if name}
        self._readers: dict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for name in filter(None, dict.fromkeys(node.inputs)):
                self._readers[name].append(node)

    def readers(self, name: str, op: str = "") -> list[Node]:
        return [node for node in self._readers.get(name, ()) if node.op == op or not op]

    def source(self, name: str) -> tuple[str, list[Node]]:
        """The constant whose elements a value has, or '', and the moves on the way back to it."""
        moves: list[Node] = []
        casts: set[str | None] = set()
        for _ in range(_MAX_STEPS):
            if name in self.graph.constants:
                changed = casts - {self.graph.constants[name].element}
                return ("", []) if changed else (name, moves)
            node = self.makers.get(name)
            if node is None or node.op not in (*MOVES, "Identity", "Cast"):
                break
            if node.op == "Cast":
                casts.add(ELEMENTS.get(node.numbers.get("to", 0)))
            elif node.op != "Identity":
                moves.append(node)
            name = node.input(0)
        return "", []

    def constant(self, name: str) -> str:
        """The constant that a value is, unchanged; '' if it is computed."""
        source, moves = self.source(name)
        return "" if moves else source

    def _unshaped(self, name: str) -> str:
        """The constant that a value is a reshaping of, else the value."""
        source, moves = self.source(name)
        return source if source and all(move.op == "Reshape" for move in moves) else name

    def final_readers(self, name: str, through: Container[str] = ()) -> Iterator[tuple[Node, str]]:
        """The nodes that do more with a value's elements than move them, and what they read."""
        pending, seen = [name], {name}
        while pending:
            value = pending.pop()
            for node in self.readers(value):
                if node.op not in (*MOVES, "Identity") and node.op not in through:
                    yield node, value
                elif node.input(0) == value or node.op == "Concat":
                    pending += [output for output in node.outputs if output not in seen]
                    seen.update(node.outputs)

    def uses(self, node: Node) -> Iterator[Use]:
        """The codes that a node reads, and those that it makes."""
        if node.op in INTEGER_PRODUCTS:
            yield from self._integer_uses(node)
            return
        group = node.numbers.get("block_size", 128 if node.op == "GatherBlockQuantized" else 0)
        for position, (codes, *places, axis) in enumerate(_operands(node)):
            scale, zero = (node.input(at) for at in places)
            if node.op in _FLAT:
                scale, zero = self._unshaped(scale), self._unshaped(zero)
            yield Use(node, node.input(codes), scale, zero, axis, group, bits=_bits(node, position))
        if node.op in _BIAS:
            bias = node.input(_BIAS[node.op])
            yield Use(node, bias, node.input(4), axis=-1, input_scale=node.input(1))
        if node.op in _RESULT_SCALE and node.outputs:
            at = _RESULT_SCALE[node.op]
            axis = node.numbers.get("axis", 1) if node.op == "QuantizeLinear" else None
            yield Use(node, node.outputs[0], node.input(at), node.input(at + 1), axis, group)

    def _integer_uses(self, node: Node) -> Iterator[Use]:
        """Its result is cast, then multiplied by the product of the two operands' scales."""
        factors = {
            self.constant(factor)
            for cast in self.readers(node.outputs[0] if node.outputs else "", "Cast")
            for value in cast.outputs
            for scaling in self.readers(value, "Mul")
            for product in map(self.makers.get, scaling.inputs)
            if product and product.op == "Mul"
            for factor in product.inputs
        } - {""}
        for position, axis in enumerate((None, 0 if node.op == "ConvInteger" else -1)):
            codes = node.input(position)
            own = factors & {f"{codes.removesuffix('_quantized')}_scale"}
            if not own and self.source(codes)[0] and not self.source(node.input(1 - position))[0]:
                own = factors
            scale = next(iter(own)) if len(own) == 1 else ""
            yield Use(node, codes, scale, node.input(position + 2), axis)


def _bits(node: Node, position: int) -> int:
    if node.op != "QMoE":
        return node.numbers.get("bits", 4)
    shared = node.numbers.get("expert_weight_bits", 4)
    return node.numbers.get(f"fc{position + 1}_expert_weight_bits", shared)


def _operands(node: Node) -> tuple[_Operand, ...]:
    if node.op == "DequantizeLinear":
        return ((0, 1, 2, node.numbers.get("axis", 1)),)
    if node.op == "GatherBlockQuantized":
        return ((0, 2, 3, node.numbers.get("quantize_axis", 1)),)
    if node.op == "QGemm":
        return _FIRST, (3, 4, 5, 0 if node.numbers.get("transB") else 1)
    if node.op == "QLinearConcat":
        return tuple((at, at + 1, at + 2, None) for at in range(2, len(node.inputs), 3))
    return _OPERANDS.get(node.op, ())
