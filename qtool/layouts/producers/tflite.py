"""TFLite: `(q - zero_point) * scale`, with one scale or one for each index of an axis."""

from functools import partial

from qtool.arrays import Unreadable
from qtool.errors import listing
from qtool.formats.graphs import Constant
from qtool.formats.tflite import Model, Quantization
from qtool.kernels.dtypes import integer_bits
from qtool.layouts.pool import Decoded, Pool
from qtool.layouts.shared.graphs import add_activation, mark_ends, scaled_along
from qtool.schemes.tensor import Activation

#: Accelerators' compilers replace layers and their weights with one such operator.
_COMPILED = ("edgetpu-custom-op", "ethos-u")
#: Narrow integers with no scale are worth a word if there are more of them than this.
_FEW = 256


def claim(pool: Pool) -> None:
    for contents in pool.files:
        if contents.container == "tflite":
            _claim_weights(pool, contents.facts)
            _list_activations(pool, contents.facts)


def _claim_weights(pool: Pool, model: Model) -> None:
    unexplained = []
    for name, (constant, quantization, parts) in model.weights.items():
        bits = integer_bits(constant.element)
        for parameter in parts[1:]:
            del pool.arrays[parameter]
        if isinstance(constant.stored, Unreadable):
            continue
        if bits and quantization:
            pool.claim(name, "tflite", parts, partial(_build, constant, quantization))
        elif bits or constant.element == "bool":
            del pool.arrays[name]  # shapes, axes, masks: part of the program, not of the weights
            if 0 < bits <= 16 and constant.size > _FEW:
                unexplained.append(name)
    if unexplained:
        message = f"integer constants with no scale are left out: {listing(unexplained)}"
        pool.report("unscaled_constants", "warning", message)
    if compiled := [name for name in _COMPILED if name in model.custom_operators]:
        message = f"the weights inside the compiled operator {listing(compiled)} cannot be read"
        pool.report("unsupported", "warning", f"{message}; use the model from before compiling")


def _build(constant: Constant, quantization: Quantization) -> Decoded:
    scale, zero_point, axis = quantization
    if len(constant.shape) == 1:
        axis = 0  # old converters gave a depthwise layer's bias the axis of its weights
    zeros = zero_point if zero_point.size else None
    scaled = scaled_along(constant.elements(), constant.element, scale, zeros, axis)
    return Decoded(scaled, constant.element, rounding="half_away")


def _list_activations(pool: Pool, model: Model) -> None:
    for name, element, shape, (scale, zero_point, axis) in model.computed:
        if integer_bits(element):
            activation = Activation(name, element, shape, (), (), axis, "half_away")
            add_activation(pool, activation, scale, zero_point)
    mark_ends(pool, model.inputs, model.outputs)
