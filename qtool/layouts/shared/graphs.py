"""What the layouts of ONNX and TFLite have in common: parameters along an axis, and activations."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from qtool.arrays import Array, Unreadable, whole
from qtool.arrays.boxes import PIECE
from qtool.errors import QtoolError, reason_of
from qtool.formats.graphs import Constant
from qtool.kernels.operands import Shape
from qtool.layouts.inventory import Decoded, Inventory
from qtool.schemes.blocking import in_groups, per_axis
from qtool.schemes.scaled import Scaled, checked_zero_point, one_block
from qtool.schemes.tensor import Activation, Tensor

#: More scales than any activation has channels.
_MAX_CHANNELS = 1 << 16
#: Integers that span no more are masks, signs or flags.
_MASK_SPAN = 3


def scaled_along(
    codes: Array, element: str, scale: Array, zero_point: Array | None, axis: int, group: int = 0
) -> Scaled:
    """Codes with one scale, one for each index of `axis`, or one for each `group` along it."""
    shape = codes.shape
    if scale.size == 1 and (zero_point is None or zero_point.size == 1):
        blocks: Shape = one_block(shape)
    elif not -len(shape) <= axis < len(shape) or group < 0:
        along = f"axis {axis}" + (f" in blocks of {group}" if group else "")
        raise QtoolError("bad_scale", f"its scales lie along {along} of shape {list(shape)}")
    else:
        blocks = in_groups(shape, group, axis) if group else per_axis(shape, axis)
    return scaled_in(codes, element, scale, zero_point, blocks)


def scaled_in(
    codes: Array, element: str, scale: Array, zero_point: Array | None, blocks: Shape
) -> Scaled:
    """Codes in blocks. Zero points that are few are checked now, and dropped if all are 0."""
    if zero_point and zero_point.size <= PIECE:
        values = zero_point.load()
        zero_point = zero_point if values.any() else None
        if zero_point:
            checked_zero_point(values, "int32" if element == "int64" else element)
    return Scaled(codes, element, scale, blocks, zero_point)


def is_mask(constant: Constant) -> bool:
    """Whether integers take so few values that they are flags or signs, to judge by a piece."""
    elements = constant.elements()
    sample = elements.read(next(elements.pieces())) if elements.size else np.zeros(1)
    return int(sample.max()) - int(sample.min()) <= _MASK_SPAN


def refuse_codes(
    inventory: Inventory, layout: str, name: str, constant: Constant, why: str
) -> None:
    """List a constant that is taken for codes in an unknown way. `why` follows "it is int8"."""
    error = QtoolError(
        "unsupported",
        f"it is {constant.element} {why}, and qtool does not know that way of quantizing, so it "
        "cannot tell the real values; --exclude leaves it out",
    )
    element, shape = constant.element, constant.shape
    inventory.claim(
        name, layout, [name], lambda: Decoded(Unreadable(shape, element, error), element, shape)
    )


def place_tensors(
    inventory: Inventory, names: Sequence[str], place: Callable[[Tensor], Tensor]
) -> None:
    """List the plain ones among these constants too, and let `place` say what the graph does."""
    for name in filter(inventory.arrays.__contains__, names):
        inventory.tensors.append(
            Tensor.plain(name, inventory.arrays.pop(name), inventory.origin[name].file.label)
        )
    own = set(names)
    inventory.tensors[:] = [
        place(tensor) if tensor.name in own else tensor for tensor in inventory.tensors
    ]


def add_activation(
    inventory: Inventory, activation: Activation, scale: Array, zero_point: Array | None
) -> None:
    """List an activation with these parameters, or say what is wrong with them."""
    try:
        scales, zero_points = _parameters(activation.type, scale, zero_point)
    except QtoolError as error:
        inventory.report(error.code, "error", f"activation '{activation.name}': {reason_of(error)}")
    else:
        inventory.activations.append(replace(activation, scale=scales, zero_point=zero_points))


def _parameters(
    element: str, scale: Array, zero_point: Array | None
) -> tuple[tuple[float, ...], tuple[int, ...]]:
    count = zero_point.size if zero_point else 0
    if not 0 < scale.size <= _MAX_CHANNELS or count not in (0, 1, scale.size):
        raise QtoolError("bad_scale", f"it has {scale.size:,} scales and {count:,} zero points")
    scales = scale.values(whole(scale.shape)).ravel()
    if not np.isfinite(scales).all():
        raise QtoolError("bad_scale", "its scale is not finite")
    zeros = checked_zero_point(zero_point.load().ravel(), element) if zero_point and count else None
    return tuple(scales.tolist()), () if zeros is None else tuple(zeros.tolist())


def mark_ends(inventory: Inventory, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Put the model's inputs first, and let `input` and `output` stand for its only ones."""
    ends = (("output", outputs), ("input", inputs))
    aliases = {names[0]: word for word, names in ends if len(names) == 1}
    order = {name: position for position, name in enumerate(inputs)}
    marked = (replace(each, alias=aliases.get(each.name)) for each in inventory.activations)
    inventory.activations[:] = sorted(marked, key=lambda each: order.get(each.name, len(inputs)))
