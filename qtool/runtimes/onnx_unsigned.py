"""Rewriting an ONNX model so that every product of 8-bit codes is one of unsigned codes.

On x86 processors without VNNI, onnxruntime multiplies uint8 by int8 with an instruction that adds
pairs of products in 16 bits and saturates. Its uint8 by uint8 kernels are exact everywhere. Adding
128 to both an int8 operand and its zero point changes no result, and selects those kernels.

The types of values are not known before the runtime infers them, so the added nodes work for
either type: they subtract the type's lowest code, which is 0 for uint8.
"""

import uuid
from typing import Any, NamedTuple

import onnx
from onnx import TensorProto, helper


class IntegerProduct(NamedTuple):
    """Positions among an operator's inputs."""

    operands: tuple[tuple[int, int], ...]  # of each operand's codes, and of its zero point
    output_zero_point: int | None = None


_QLINEAR = IntegerProduct(operands=((0, 2), (3, 5)), output_zero_point=7)
_PRODUCTS = {
    "MatMulInteger": IntegerProduct(operands=((0, 2), (1, 3))),
    "ConvInteger": IntegerProduct(operands=((0, 2), (1, 3))),
    "QLinearMatMul": _QLINEAR,
    "QLinearConv": _QLINEAR,
    "QGemm": IntegerProduct(operands=((0, 2), (3, 5)), output_zero_point=8),
    "MatMulIntegerToFloat": IntegerProduct(operands=((0, 4), (1, 5))),
    "DynamicQuantizeMatMul": IntegerProduct(operands=((1, 3),)),
    "QAttention": IntegerProduct(operands=((0, 6), (1, 7))),
    "DynamicQuantizeLSTM": IntegerProduct(operands=((1, 9), (2, 11))),
}
_DOMAINS = ("", "ai.onnx", "com.microsoft")


def make_products_unsigned(path: str) -> None:
    """Rewrite the model in this file, if it has such products. External data stays where it is."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    if sum(_rewrite(graph) for graph in (model.graph, *model.functions)):
        with open(path, "wb") as file:
            file.write(model.SerializeToString())


def _rewrite(graph: Any) -> int:
    """Rewrite a graph or a function, with its subgraphs, and count the products."""
    builder, count = _NodeList(), 0
    for node in graph.node:
        count += sum(_rewrite(each.g) for each in node.attribute if each.HasField("g"))
        if node.op_type in _PRODUCTS and node.domain in _DOMAINS and node.output:
            builder.add_unsigned(node, _PRODUCTS[node.op_type])
            count += 1
        else:
            builder.nodes.append(node)
    if count:
        del graph.node[:]
        graph.node.extend(builder.nodes)
    return count


class _NodeList:
    """Nodes in the order of execution. Methods take and return the names of values."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []

    def add_unsigned(self, node: Any, product: IntegerProduct) -> None:
        last_zero_point = max(zero_point for _, zero_point in product.operands)
        node.input.extend([""] * (last_zero_point + 1 - len(node.input)))
        for codes, zero_point in product.operands:
            lowest = self._lowest_code(like=node.input[zero_point] or node.input[codes])
            given = node.input[zero_point] or self._constant(TensorProto.INT32, 0)
            node.input[codes] = self._unsigned(node.input[codes], lowest)
            node.input[zero_point] = self._unsigned(given, lowest)
        position = product.output_zero_point
        if position is None or position >= len(node.input) or not node.input[position]:
            self.nodes.append(node)
            return
        # The output's type must be the input's, so it is computed unsigned and then shifted back.
        lowest = self._lowest_code(like=node.input[position])
        node.input[position] = self._unsigned(node.input[position], lowest)
        output, node.output[0] = node.output[0], uuid.uuid4().hex
        self.nodes.append(node)
        floats = self._add("Cast", node.output[0], to=TensorProto.FLOAT)
        one = self._constant(TensorProto.FLOAT, 1)
        self.nodes.append(helper.make_node("QuantizeLinear", [floats, one, lowest], [output]))

    def _lowest_code(self, like: str) -> str:
        """A scalar of the same type, found by quantizing a number that must saturate."""
        flat = self._add("Reshape", like, self._constant(TensorProto.INT64, -1, shape=(1,)))
        first = self._add("Gather", flat, self._constant(TensorProto.INT64, 0))
        far_below, one = (self._constant(TensorProto.FLOAT, value) for value in (-1000, 1))
        return self._add("QuantizeLinear", far_below, one, first)

    def _unsigned(self, codes: str, lowest: str) -> str:
        wide = (self._add("Cast", value, to=TensorProto.INT32) for value in (codes, lowest))
        return self._add("Cast", self._add("Sub", *wide), to=TensorProto.UINT8)

    def _constant(self, data_type: int, value: int, shape: tuple[int, ...] = ()) -> str:
        return self._add("Constant", value=helper.make_tensor("", data_type, shape, [value]))

    def _add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = uuid.uuid4().hex
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output
