"""What the graph says of a constant besides its values: whose it is, and whether it is a weight."""

import re
from dataclasses import replace

from qtool.formats.onnx import Node
from qtool.layouts.producers.onnx.operators import Wiring
from qtool.schemes.tensor import Tensor

#: Exporters number what has lost its name: `onnx::MatMul_825`, `825`, `val_12`, `_v_12`.
_MADE_UP = re.compile(r"onnx::|_*(v_|val_|initializer_|const_fold_opt__|permute_|t_)?\d+(_|$)")
_ON_THE_WAY = ("DequantizeLinear", "QuantizeLinear", "Cast", "Concat", "Tile")

_ELEMENTWISE = ("Add", "Sub", "Mul", "Where", "Max", "Min", "QLinearAdd", "QLinearMul")
_CONTAINING = ("Loop", "Scan", "ScatterND", "ScatterElements", "Shape")
#: The inputs of a recurrent layer that are weights. The others are its bias and first states.
_RECURRENT = dict.fromkeys(("RNN", "GRU", "LSTM", "DynamicQuantizeLSTM"), (1, 2))


def placed(wiring: Wiring, tensor: Tensor) -> Tensor:
    readers = list(wiring.final_readers(tensor.name, _ON_THE_WAY))
    node = ""
    if _MADE_UP.match(tensor.name):
        named = [reader for reader, _ in readers] + wiring.readers(tensor.name)
        node = next((reader.name for reader in named if reader.name), "")
    is_operand = bool(readers) and all(_is_operand(*reader) for reader in readers)
    return replace(tensor, node=node, is_operand=is_operand)


def _is_operand(node: Node, value: str) -> bool:
    if node.op in _RECURRENT:
        return value not in map(node.input, _RECURRENT[node.op])
    if node.op in ("MatMul", "Gemm"):  # an unrolled recurrent layer multiplies its state
        return value != node.input(1)
    return node.op in _ELEMENTWISE or node.op in _CONTAINING
