"""TFLite: `(q - zero_point) * scale`, with one scale, or one for each channel or block."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from math import prod

from qtool.arrays import Array, Unreadable, grid_shape, reshape
from qtool.errors import QtoolError, listing
from qtool.formats.graphs import Constant
from qtool.formats.tflite.model import Operator, Quantization, Subgraph, TfliteModel
from qtool.kernels.dtypes import FLOATS, integer_bits
from qtool.kernels.operands import Shape
from qtool.layouts.inventory import Decoded, Inventory
from qtool.layouts.shared import graphs
from qtool.schemes.tensor import Activation, Tensor

#: Accelerators' compilers replace layers and their weights with one such operator.
COMPILED = {"edgetpu-custom-op": "Edge TPU", "ethos-u": "Ethos-U"}
#: Narrow integers with no scale are worth a word if there are more of them than this.
_FEW = 256

#: The inputs that are weights, of the operators that have any.
_WEIGHTS: dict[str, Shape] = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "CONV_3D"), (1,)),
    **dict.fromkeys(("FULLY_CONNECTED", "BATCH_MATMUL", "EMBEDDING_LOOKUP"), (1,)),
    **dict.fromkeys(("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "SVDF"), (1, 2)),
    **dict.fromkeys(("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"), (*range(1, 9), 16)),
    "BIDIRECTIONAL_SEQUENCE_RNN": (1, 2, 5, 6),
    "BIDIRECTIONAL_SEQUENCE_LSTM": (*range(1, 9), 16, *range(18, 26), 33),
}

#: An operator that reads a constant, and as which of its inputs.
_Reader = tuple[Operator, int]


def claim(inventory: Inventory) -> None:
    for contents in inventory.files:
        if contents.container == "tflite":
            _claim_weights(inventory, contents.facts)
            _list_activations(inventory, contents.facts)


def _claim_weights(inventory: Inventory, model: TfliteModel) -> None:
    readers, unexplained = _readers(model), []
    for name, (constant, quantization, parts) in model.weights.items():
        bits = integer_bits(constant.element)
        for parameter in parts[1:]:
            del inventory.arrays[parameter]
        if isinstance(constant.stored, Unreadable):
            continue
        if bits and quantization:
            inventory.claim(name, "tflite", parts, partial(_build, constant, quantization))
        elif name in model.parameters:
            del inventory.arrays[name]
        elif 0 < bits <= 16 and (op := _takes_codes(constant, readers[name])):
            why = f"with no scale that the operator {op} reads"
            graphs.refuse_codes(inventory, "tflite", name, constant, why)
        elif bits or constant.element == "bool":
            del inventory.arrays[
                name
            ]  # shapes, axes, masks: part of the program, not of the weights
            if 0 < bits <= 16 and _may_be_codes(constant, readers[name]):
                unexplained.append(name)
    graphs.place_tensors(inventory, list(model.weights), partial(_placed, readers))
    _mention_compiled(inventory, model, readers)
    if unexplained:
        message = f"integer constants with no scale are left out: {listing(unexplained)}"
        inventory.report("unscaled_constants", "warning", message)


def _readers(model: TfliteModel) -> dict[str, list[_Reader]]:
    """By constant. What reads the result of a DEQUANTIZE counts as reading its input too."""
    readers: dict[str, list[_Reader]] = defaultdict(list)
    for graph in model.subgraphs:
        names = {index: value.name for index, value in graph.values.items() if value.is_constant}
        for operator in graph.operators:
            for position, index in enumerate(operator.inputs):
                if index in names:
                    readers[names[index]].append((operator, position))
                    if operator.op == "DEQUANTIZE":
                        names |= dict.fromkeys(operator.outputs, names[index])
    return readers


def _takes_codes(constant: Constant, readers: list[_Reader]) -> str:
    """An operator that takes integers with no scale for weights; '' if there is none."""
    for operator, position in readers:
        if operator.op == "DEQUANTIZE" or position in _WEIGHTS.get(operator.op, ()):
            return operator.op
        is_unknown = operator.is_custom and operator.op not in COMPILED
        if is_unknown and len(constant.shape) > 1 and not graphs.is_mask(constant):
            return operator.op
    return ""


def _may_be_codes(constant: Constant, readers: list[_Reader]) -> bool:
    is_compiled = any(operator.op in COMPILED for operator, _ in readers)
    return constant.size > _FEW and not is_compiled and not graphs.is_mask(constant)


def _placed(readers: dict[str, list[_Reader]], tensor: Tensor) -> Tensor:
    def is_weight(operator: Operator, position: int) -> bool:
        is_table = operator.op == "GATHER"
        return operator.is_custom or is_table or position in _WEIGHTS.get(operator.op, ())

    own = readers[tensor.name]
    return replace(tensor, is_operand=bool(own) and not any(is_weight(*each) for each in own))


def _mention_compiled(
    inventory: Inventory, model: TfliteModel, readers: dict[str, list[_Reader]]
) -> None:
    ops = {operator.op for graph in model.subgraphs for operator in graph.operators}
    for op in filter(ops.__contains__, COMPILED):
        own = [name for name in model.weights if any(each.op == op for each, _ in readers[name])]
        message = (
            f"the model is compiled for {COMPILED[op]}, so the weights of its operator '{op}' "
            f"{f'({listing(own)}) ' if own else ''}are not among the tensors; the model from "
            "before compiling has them"
        )
        inventory.report("compiled", "note", message)


def _build(constant: Constant, quantization: Quantization) -> Decoded:
    scale, zero_point, axis, blocks = quantization
    codes, zeros = constant.elements(), zero_point if zero_point.size else None
    if blocks is None:
        if len(constant.shape) == 1:
            axis = 0  # old converters gave a depthwise layer's bias the axis of its weights
        scaled = graphs.scaled_along(codes, constant.element, scale, zeros, axis)
    else:
        if scale.dtype not in FLOATS or (zeros and not integer_bits(zeros.dtype)):
            found = f"{scale.dtype} scales and {zero_point.dtype} zero points"
            raise QtoolError("bad_scale", f"its blocks have {found}")
        scale, zeros = _on_grid(scale, codes, blocks), zeros and _on_grid(zeros, codes, blocks)
        scaled = graphs.scaled_in(codes, constant.element, scale, zeros, blocks)
    return Decoded(scaled, constant.element, rounding="half_away")


def _on_grid(parameter: Array, codes: Array, blocks: Shape) -> Array:
    """Parameters that are stored flat, in the shape that they are for."""
    fits = len(blocks) == len(codes.shape) and min(blocks, default=1) > 0
    if fits and parameter.shape == (prod(grid := grid_shape(codes.shape, blocks)),):
        return reshape(parameter, grid)
    return parameter


def _list_activations(inventory: Inventory, model: TfliteModel) -> None:
    for graph in model.subgraphs:
        for name, element, _, shape, _, quantization in graph.values.values():
            if quantization and integer_bits(element):
                activation = Activation(
                    name, element, shape, (), (), quantization.axis, "half_away"
                )
                graphs.add_activation(inventory, activation, *quantization[:2])
    main = model.subgraphs[0]
    codes = codes_at_ends(main)
    inputs, outputs = (
        [main.values[at].name if (at := codes[index]) in main.values else "" for index in end]
        for end in (main.inputs, main.outputs)
    )
    graphs.mark_ends(inventory, inputs, outputs)


def codes_at_ends(graph: Subgraph) -> dict[int, int]:
    """For each input and output, itself or, if it is float, the codes that it becomes or was."""
    codes = {index: index for index in (*graph.inputs, *graph.outputs)}
    for op, _, inputs, outputs in graph.operators:
        if op in ("QUANTIZE", "DEQUANTIZE") and inputs and outputs:
            floats, coded = (inputs[0], outputs[0])[:: 1 if op == "QUANTIZE" else -1]
            if floats in codes and floats in graph.values and not graph.values[floats].quantization:
                codes[floats] = coded
    return codes
