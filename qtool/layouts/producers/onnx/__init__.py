"""ONNX: only the node that reads a constant tells whether it is codes, and what its scale is."""

from collections import defaultdict
from functools import partial

import numpy as np

from qtool.arrays import Array, Unreadable
from qtool.errors import QtoolError, listing
from qtool.formats.graphs import Constant, bit_width
from qtool.formats.onnx import Declared, Graph, Node
from qtool.formats.onnx.data import ELEMENTS
from qtool.kernels.dtypes import FLOAT4, FLOAT8, OUTPUT_FLOATS, integer_bits
from qtool.layouts.pool import Decoded, Pool
from qtool.layouts.producers.onnx.operators import INTEGER_PRODUCTS, Use, Wiring
from qtool.layouts.producers.onnx.weights import SCALE_ELEMENTS, is_code, read_as
from qtool.layouts.shared.graphs import add_activation, mark_ends
from qtool.schemes.scaled import Scaled
from qtool.schemes.tensor import Activation

_UNDECLARED = Declared(None, None)


def claim(pool: Pool) -> None:
    for contents in pool.files:
        if contents.container == "onnx":
            _claim_graph(pool, contents.facts)


def _claim_graph(pool: Pool, graph: Graph) -> None:
    wiring = Wiring(graph)
    weights: dict[str, list[Use]] = defaultdict(list)
    computed: dict[str, Use] = {}
    parameters: set[str] = set()
    for use in (use for node in graph.nodes for use in wiring.uses(node)):
        parameters.update(map(wiring.constant, (use.scale, use.zero_point, use.input_scale)))
        if source := wiring.source(use.codes)[0]:
            weights[source].append(use)
        elif use.codes:
            computed.setdefault(use.codes, use)

    for name, found in graph.constants.items():
        if isinstance(found.stored, Unreadable):
            continue
        if uses := weights.get(name):
            own = () if uses[0].input_scale else (uses[0].scale, uses[0].zero_point)
            parts = [name, *filter(None, map(wiring.constant, own))]
            pool.claim(name, "onnx", parts, partial(_build, wiring, uses))
        elif name not in parameters and (reader := _unknown_reader(wiring, name, found)):
            pool.claim(name, "onnx", [name], partial(_refused, found, reader))
        elif name in parameters or name in graph.literals or _is_whole_or_packed(found):
            pool.arrays.pop(name, None)  # part of the program, not of the weights

    for use in computed.values():
        _list_activation(pool, wiring, use)
    mark_ends(pool, graph.inputs, graph.outputs)


def _build(wiring: Wiring, uses: list[Use]) -> Decoded:
    first, *others = uses
    scaled = read_as(wiring, first)
    for other in others:
        if not _same_values(scaled, read_as(wiring, other)):
            scales = listing(use.input_scale or use.scale for use in (first, other))
            raise QtoolError(
                "ambiguous",
                f"{first.node.op} and {other.node.op} read it with different parameters "
                f"(the scales are {scales}), so it has no one set of values",
            )
    dtype = scaled.scale.dtype if scaled.scale.dtype in OUTPUT_FLOATS else None
    return Decoded(scaled, scaled.element, dtype=dtype)


def _same_values(a: Scaled, b: Scaled) -> bool:
    def same(x: Array, y: Array) -> bool:
        return x is y or all(np.array_equal(x.values(box), y.values(box)) for box in x.pieces())

    if (a.shape, a.block_shape, a.element) != (b.shape, b.block_shape, b.element):
        return False
    if a.zero_point and b.zero_point:
        return same(a.scale, b.scale) and same(a.zero_point, b.zero_point)
    return same(a.scale, b.scale) and a.zero_point is b.zero_point


def _is_whole_or_packed(found: Constant) -> bool:
    return bool(integer_bits(found.element)) or found.element in ("bool", FLOAT4)


def _unknown_reader(wiring: Wiring, name: str, found: Constant) -> Node | None:
    """A node that may take the constant for codes, though it is not known how."""
    if found.element in FLOAT8:
        return next((node for node in wiring.final_readers(name) if node.op != "Cast"), None)
    if not _is_whole_or_packed(found) or found.element == "bool" or found.size <= 1:
        return None
    narrow = bit_width(found.element) <= 16
    for node in wiring.final_readers(name):
        makers = {wiring.makers[value].op for value in node.inputs if value in wiring.makers}
        if narrow:
            is_mask = node.op == "Cast" and ELEMENTS.get(node.numbers.get("to", 0)) == "bool"
            if not is_mask and node.op != "Shape":
                return node
        elif found.element == "int32" and (
            node.op.startswith("QLinear")
            or "." in node.op
            or (node.op == "Add" and not makers.isdisjoint(INTEGER_PRODUCTS))
        ):
            return node
    return None


def _refused(found: Constant, reader: Node) -> Decoded:
    error = QtoolError(
        "unsupported",
        f"it is {found.element} that the operator {reader.op} reads, and qtool does not know "
        "that way of quantizing, so it cannot tell the real values",
    )
    return Decoded(Unreadable(found.shape, found.element, error), found.element, found.shape)


def _list_activation(pool: Pool, wiring: Wiring, use: Use) -> None:
    """Codes with constant parameters, named after the float value that they stand for."""
    graph, node = wiring.graph, use.node
    scale = graph.constants.get(wiring.constant(use.scale))
    zero_point = graph.constants.get(wiring.constant(use.zero_point))
    if not scale or (use.zero_point and not zero_point) or use.group:
        return
    name, maker = use.codes, wiring.makers.get(use.codes)
    element = zero_point.element if zero_point else graph.declared.get(name, _UNDECLARED).element
    if node.op == "QuantizeLinear":
        element = element or ELEMENTS.get(node.numbers.get("output_dtype") or 2)
    if maker and maker.op == "QuantizeLinear" and name not in graph.outputs:
        name = maker.input(0)
    if wiring.source(name)[0] or scale.element not in SCALE_ELEMENTS:
        return  # a float weight that the model quantizes as it runs
    if name not in graph.inputs:
        floats = (o for dq in wiring.readers(use.codes, "DequantizeLinear") for o in dq.outputs)
        name = next((value for value in floats if value in graph.outputs), name)
    if element and is_code(element):
        shape = graph.declared.get(name, _UNDECLARED).shape
        activation = Activation(name, element, shape, (), (), use.axis, "half_even")
        add_activation(
            pool, activation, scale.stored, zero_point.elements() if zero_point else None
        )
