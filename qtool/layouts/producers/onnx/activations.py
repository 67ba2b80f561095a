"""Codes that an ONNX model computes, and the names under which they are listed."""

from qtool.arrays import Array
from qtool.formats.onnx import ValueInfo
from qtool.formats.onnx.data import ELEMENTS
from qtool.layouts.producers.onnx.operators import Use, Wiring
from qtool.layouts.producers.onnx.weights import SCALE_ELEMENTS, is_code
from qtool.schemes.tensor import Activation

UNDECLARED = ValueInfo(None, None)


def listed_name(wiring: Wiring, codes: str) -> str:
    """Codes go by the float value that they are made from, or by the output that they become."""
    graph, name, maker = wiring.graph, codes, wiring.makers.get(codes)
    if maker and maker.op == "QuantizeLinear" and name not in graph.outputs:
        name = maker.input(0)
    if name in graph.inputs or wiring.source(name)[0]:
        return name
    floats = (value for node in wiring.readers(codes, "DequantizeLinear") for value in node.outputs)
    return next((value for value in floats if value in graph.outputs), name)


def activation_of(wiring: Wiring, use: Use) -> tuple[Activation, Array, Array | None] | None:
    """Computed codes with their scale and zero point, if those are constants."""
    graph, node = wiring.graph, use.node
    scale = graph.constants.get(wiring.constant(use.scale))
    zero_point = graph.constants.get(wiring.constant(use.zero_point))
    if not scale or (use.zero_point and not zero_point) or use.group:
        return None
    element = (
        zero_point.element if zero_point else graph.declared.get(use.codes, UNDECLARED).element
    )
    if node.op == "QuantizeLinear":
        element = element or ELEMENTS.get(node.numbers.get("output_dtype") or 2)
    name = listed_name(wiring, use.codes)
    is_weight = wiring.source(name)[0]  # a float one, which the model quantizes as it runs
    if is_weight or scale.element not in SCALE_ELEMENTS or not (element and is_code(element)):
        return None
    shape = graph.declared.get(name, UNDECLARED).shape
    activation = Activation(name, element, shape, (), (), use.axis, "half_even")
    return activation, scale.stored, zero_point.elements() if zero_point else None
