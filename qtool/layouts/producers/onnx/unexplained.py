"""Telling plain integers from codes that are decoded in a way that qtool does not know.

Masks, signs, thresholds, indices and colour tables are narrow integers too. So a constant is
followed through the standard operators, and what becomes of it decides.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from qtool.formats.graphs import Constant, bit_width
from qtool.formats.onnx import Node
from qtool.formats.onnx.data import ELEMENTS
from qtool.kernels.dtypes import FLOAT4, FLOAT8, FLOATS, integer_bits
from qtool.layouts.producers.onnx.operators import INTEGER_PRODUCTS, MOVES, Wiring
from qtool.layouts.shared.graphs import is_mask

#: Operators whose result has elements of their first input. The others are indices or shapes.
_CARRY_FIRST = (
    *MOVES,
    *("Identity", "Cast", "CastLike", "Split", "Tile", "Pad", "Trilu", "Compress", "Resize"),
    *("GatherND", "GatherElements", "DepthToSpace", "SpaceToDepth", "ReverseSequence"),
)
_CARRY_ANY = ("Concat", "Where", "ScatterND", "ScatterElements")
#: These carry a constant on if they combine it with constants, as in unpacking or scaling it.
_ARITHMETIC = (
    *("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Max", "Min", "Clip", "Pow", "Relu"),
    *("BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot"),
)
_FACE_VALUE = (
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Sign", "NonZero", "OneHot"),
    *("Shape", "Size", "ArgMax", "ArgMin", "ReduceMax", "ReduceMin", "TopK", "Unique", "MaxPool"),
)
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "RNN", "GRU", "LSTM")
_COLOURS = 4


class _Way(NamedTuple):
    """A value that has a constant's elements, and what has happened to them."""

    value: str
    element: str
    scaled: bool = False
    looked_up: bool = False

    @property
    def is_float(self) -> bool:
        return self.element in FLOATS


class Suspicion:
    def __init__(self, wiring: Wiring) -> None:
        self.wiring = wiring

    def about(self, name: str, found: Constant) -> str:
        """Why a constant that no quantized operator reads is codes all the same, else ''."""
        is_small_float = found.element in (*FLOAT8, FLOAT4)
        if not is_small_float and (not integer_bits(found.element) or found.size <= 1):
            return ""
        if bit_width(found.element) > 32:
            return ""
        for way, node in self._ends(_Way(name, found.element)):
            if node and not way.is_float and self._takes_codes(node, bit_width(way.element)):
                return f"that the operator {node.op} reads"
            if way.is_float and self._is_weight(found, way, node):
                then = ", to be scaled by other operators" if way.scaled else ""
                return f"that the operator Cast turns into floats{then}"
        return ""

    def _takes_codes(self, node: Node, bits: int) -> bool:
        if bits <= 16:
            return node.op not in (*_ARITHMETIC, *_FACE_VALUE)
        if bits > 32:
            return False
        makers = {self.wiring.makers[v].op for v in node.inputs if v in self.wiring.makers}
        is_bias = node.op == "Add" and not makers.isdisjoint(INTEGER_PRODUCTS)
        return is_bias or "." in node.op or node.op.startswith(("QLinear", "Dequantize"))

    def _is_weight(self, found: Constant, way: _Way, node: Node | None) -> bool:
        if not integer_bits(found.element):
            return way.scaled or found.element == FLOAT4
        multiplied = (
            node is not None and node.op in _PRODUCTS and way.value in self._made_of_constants[0]
        )
        if multiplied and way.scaled:
            return True
        if len(found.shape) < 2 or bit_width(found.element) > 16:
            return False
        is_colour_table = way.looked_up and found.shape[-1] <= _COLOURS
        is_lost = node is None or "." in node.op
        return (multiplied or way.scaled or is_lost) and not is_colour_table and not is_mask(found)

    def _ends(self, start: _Way) -> Iterator[tuple[_Way, Node | None]]:
        """Each node that uses the constant's elements up; None where they leave the graph."""
        pending, seen = [start], set()
        while pending:
            way = pending.pop()
            readers = self.wiring.readers(way.value)
            if not readers:
                yield way, None
            for node in readers:
                if node.op in _CARRY_FIRST and node.input(0) != way.value:
                    continue
                if not self._carries(node):
                    yield way, node
                elif after := self._after(way, node):
                    ways = [after._replace(value=output) for output in node.outputs]
                    pending += [each for each in ways if each not in seen]
                    seen.update(ways)

    def _carries(self, node: Node) -> bool:
        if node.op in _ARITHMETIC:
            return all(self._is_stored(value) for value in node.inputs if value)
        return node.op in _CARRY_FIRST or node.op in _CARRY_ANY

    def _after(self, way: _Way, node: Node) -> _Way | None:
        if node.op in ("Cast", "CastLike"):
            element = ELEMENTS.get(node.numbers.get("to", 1))
            return way._replace(element=element) if element and element != "bool" else None
        if node.op in ("Mul", "Div") and way.is_float:
            return way._replace(scaled=True)
        return way._replace(looked_up=True) if node.op.startswith("Gather") else way

    def _is_stored(self, value: str) -> bool:
        return value in self._made_of_constants[1]

    @cached_property
    def _made_of_constants(self) -> tuple[set[str], set[str]]:
        """The values that no input affects, and those that inputs at most select from."""
        graph = self.wiring.graph
        fixed = {"", *graph.constants, *graph.literals}
        stored = set(fixed)
        for node in graph.nodes:
            if node.inputs and fixed.issuperset(node.inputs):
                fixed.update(node.outputs)
            sources = node.inputs[:1] if node.op in _CARRY_FIRST else node.inputs
            if sources and stored.issuperset(sources):
                stored.update(node.outputs)
        return fixed, stored
