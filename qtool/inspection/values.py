"""What one pass over a tensor's values reveals."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qtool import kernels
from qtool.arrays import Array, Box
from qtool.errors import Finding
from qtool.inspection import codes
from qtool.inspection.scan import Scan, numbers
from qtool.kernels.operands import Data
from qtool.layouts import OWN
from qtool.models.rules.rope import FREQUENCY_TABLE
from qtool.schemes.scaled import codes_of
from qtool.schemes.tensor import Tensor

_FLOAT16_OVERFLOW = 65520.0  # the least that rounds to infinity
_CODE_TYPES = ("int8", "uint8", "int16", "uint16")
_MASK_SPAN = 3  # integers that span no more are masks or flags
#: How the names of biases, masks and the first states of recurrent layers end.
_MAY_BE_ZERO = re.compile(
    r"(bias(es|_quantized)?|(^|[._/])(mask|[hc]_?0|init(ial)?_([hc]|hidden|cell|state)"
    r"|(hidden|cell)_state))$"
)


class Health(NamedTuple):
    low: float = 0.0  # of the finite values and 0
    high: float = 0.0
    nans: int = 0
    infinities: int = 0
    first_nan: list[int] | None = None
    usage: codes.Usage = codes.Usage()

    def merged(self, other: "Health") -> "Health":
        return Health(
            min(self.low, other.low),
            max(self.high, other.high),
            self.nans + other.nans,
            self.infinities + other.infinities,
            self.first_nan or other.first_nan,
            self.usage.merged(other.usage),
        )


def health_scan(tensor: Tensor) -> Scan[Health]:
    return Scan(tensor, _of_piece, Health.merged, Health())


def _of_piece(array: Array, box: Box) -> Health:
    if scaled := codes_of(array):
        piece = scaled.operand(box)
        values = kernels.decode(piece)[0]
        return _of_values(values, box)._replace(usage=codes.usage(scaled, box, piece, values))
    return _of_values(numbers(array, box), box)


@np.errstate(invalid="ignore")
def _of_values(values: Data, box: Box) -> Health:
    low, high = values.min(initial=0).item(), values.max(initial=0).item()
    if -np.inf < low <= high < np.inf:
        return Health(low, high)
    is_nan = np.isnan(values)
    nans, rest = int(np.count_nonzero(is_nan)), values[np.isfinite(values)]
    at = np.unravel_index(is_nan.argmax(), values.shape)
    first = [int(index) + part.start for index, part in zip(at, box, strict=True)]
    return _of_values(rest, box)._replace(
        nans=nans, infinities=values.size - rest.size - nans, first_nan=first if nans else None
    )


def findings(tensor: Tensor, health: Health) -> Iterator[Finding]:
    def these(count: int) -> str:
        return f"{count:,} of its {tensor.size:,} values {'is' if count == 1 else 'are'}"

    if scaled := codes_of(tensor.data):
        # A bias inherits its scale, but one that qtool has fitted is meant to reach the limits.
        usage = health.usage._replace(clipped=0) if tensor.layout == OWN else health.usage
        yield from codes.findings(scaled, tensor.block_shape or (), usage)
    if health.nans:
        where = f", the first at {health.first_nan}" if health.first_nan else ""
        yield Finding("nan", "error", f"{these(health.nans)} NaN{where}")
    if health.infinities and tensor.quantized and not scaled:
        message = f"{these(health.infinities)} infinite, so a block's scale is not finite"
        yield Finding("bad_scale", "error", message)
    elif health.infinities:
        yield Finding("infinite", "warning", f"{these(health.infinities)} infinite")
    largest = max(health.low, health.high, key=abs)
    # A GGUF file switches off a part of its rope with a huge divisor, which stays float32.
    if tensor.real and abs(largest) >= _FLOAT16_OVERFLOW and tensor.name != FREQUENCY_TABLE:
        message = f"it holds {largest:.6g}, and float16 ends at 65504; use bfloat16 or float32"
        yield Finding("float16_overflow", "warning", message)
    if not (largest or health.nans or health.infinities) and _is_weight(tensor):
        yield Finding("all_zero", "warning", f"all of its {tensor.size:,} values are 0")
    if not tensor.real and tensor.type in _CODE_TYPES and health.high - health.low > _MASK_SPAN:
        message = (
            f"it is {tensor.type} with no scale; if these integers are codes, their parameters "
            "are lost: give them with --params"
        )
        yield Finding("no_parameters", "warning", message)


def _is_weight(tensor: Tensor) -> bool:
    """Biases and states are often all zero. Where there is no graph, names and ranks must tell."""
    name = tensor.name.lower()
    shaped_so = (len(tensor.shape) > 1 and not tensor.is_operand) or "weight" in name
    return tensor.real and tensor.size > 1 and shaped_so and not _MAY_BE_ZERO.search(name)


def side_finding(scan: Scan[Health]) -> Finding | None:
    """A fault in a stored scale of activations."""
    if scan.problem:
        return Finding(scan.problem.code, "error", scan.problem.message)
    if scan.summary.nans or scan.summary.infinities:
        return Finding("bad_scale", "error", f"{scan.tensor.place}: this scale is not finite")
    return None
