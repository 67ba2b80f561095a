"""A quantized tensor in memory."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any, Self

import numpy as np

from qtool.api.interop import as_array
from qtool.api.slicing import preview, sliced
from qtool.arrays import Array, Cast, InMemory
from qtool.arrays.filling import materialize
from qtool.errors import QtoolError
from qtool.kernels.dtypes import CARRIERS, INTEGERS, integer_range, name_of
from qtool.kernels.operands import Data, Shape
from qtool.schemes.given import with_parameters
from qtool.schemes.scaled import Scaled, code_dtype
from qtool.schemes.settings import CODE_KEYS, Settings
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import SCALED_TYPES, QType, element_bits, type_name


class QTensor:
    """Codes with their parameters: the real values `(codes - zero_point) * scale`.

    `codes` has one integer per element; for small floats and nf4, their bit patterns. `scale` and
    `zero_point` are numbers, or have one entry per block. The blocks are inferred from their shape
    unless `axis`, `group_size` or `block_shape` says.
    """

    def __init__(
        self,
        codes: Any,
        type: Any,
        scale: Any = None,
        zero_point: Any = None,
        *,
        axis: int | None = None,
        group_size: int | None = None,
        block_shape: Sequence[int] | None = None,
    ) -> None:
        qtype = SCALED_TYPES[type_name(type, tuple(SCALED_TYPES))]
        if scale is None and qtype.name != "int32":
            raise QtoolError("missing_scale", f"a {qtype.name} tensor needs a scale")
        blocks = {"axis": axis, "group_size": group_size, "block_shape": block_shape}
        parameters = parameter_options(
            {"scale": 1 if scale is None else scale, "zero_point": zero_point}
        )
        settings = Settings.parse(blocks | parameters, CODE_KEYS)
        assert isinstance(settings.scale, Array) and not isinstance(settings.zero_point, str)
        array = _as_codes(as_array(codes), qtype)
        scaled = with_parameters(array, qtype, settings.scale, settings.zero_point, settings)
        self._tensor = Tensor("", scaled, qtype.name, scaled.block_shape)

    @classmethod
    def _of(cls, tensor: Tensor, threads: int | None = None, has_codes: bool = False) -> Self:
        """Read a lazy tensor whose data is `Scaled` into memory, where its codes may be already."""
        assert tensor.scaled
        self = cls.__new__(cls)
        self._tensor = replace(
            tensor, data=_in_memory(tensor.scaled, threads, has_codes), stored={}, file=""
        )
        return self

    @property
    def _scaled(self) -> Scaled:
        assert self._tensor.scaled
        return self._tensor.scaled

    @property
    def type(self) -> str:
        return self._tensor.type

    @property
    def shape(self) -> Shape:
        return self._tensor.shape

    @property
    def block_shape(self) -> Shape:
        """How many elements along each axis share one scale."""
        return self._scaled.block_shape

    @property
    def codes(self) -> Data:
        return self._scaled.codes.load()

    @cached_property
    def scale(self) -> Data:
        """float32, with the tensor's rank and one entry per block."""
        return _frozen(materialize(Cast(self._scaled.scale, overflow="inf")))

    @cached_property
    def zero_point(self) -> Data:
        """Shaped like `scale`, in the dtype of the codes."""
        scaled = self._scaled
        zero_point = (
            materialize(scaled.zero_point) if scaled.zero_point else np.zeros(scaled.scale.shape)
        )
        return _frozen(zero_point.astype(CARRIERS[scaled.element]))

    @property
    def nbytes(self) -> int:
        """The bytes of its codes, packed, and its parameters: its size in a file of qtool's."""
        scaled = self._scaled
        *rows, count = self.shape or (1,)
        codes = prod(rows) * -(-count * element_bits(scaled.element) // 8)
        zero_points = scaled.zero_point.size * scaled.codes.itemsize if scaled.zero_point else 0
        scale = scaled.scale
        if isinstance(scale, Scaled):  # under one factor for the tensor
            return codes + scale.codes.nbytes + scale.scale.itemsize
        return codes + zero_points + scale.nbytes

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a QTensor with no axes has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> Self:
        """Integers, slices and `...` as in NumPy. A slice of several blocks must begin with one."""
        scaled = sliced(self._scaled, index)
        return self._of(replace(self._tensor, data=scaled, block_shape=scaled.block_shape))

    def __repr__(self) -> str:
        parameters = f"block_shape={self.block_shape}"
        if self._scaled.scale.size == 1:
            parameters = f"scale={self.scale.item():.9g}, zero_point={self.zero_point.item()}"
        return f"QTensor({self.type}, shape={self.shape}, {parameters})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython and notebooks also show the size, and the first and last of the real values."""
        bits = f", {8 * self.nbytes / size:.3g} bits a value" if (size := self._tensor.size) else ""
        printer.text(f"{self!r}\n{self.nbytes:,} bytes{bits}\n{preview(self._scaled)}")

    def __array__(self, *args: Any, **kwargs: Any) -> Data:
        raise TypeError("a QTensor is not an array: use qtool.dequantize(q), or q.codes")


def as_tensor(value: Any, name: str = "") -> Tensor:
    """A QTensor or any array-like, as the commands see it."""
    if isinstance(value, QTensor):
        return replace(value._tensor, name=name)
    return Tensor.plain(name, as_array(value))


def parameter_options(options: dict[str, Any]) -> dict[str, Any]:
    """Options with torch and ml_dtypes parameters as NumPy's own, and a QTensor as a `like`."""
    options = dict(options)
    for key in ("scale", "zero_point"):
        if hasattr(options.get(key), "dtype"):
            array = as_array(options[key])
            native = name_of(CARRIERS[array.dtype]) == array.dtype
            options[key] = array.data if native else materialize(Cast(array))
    if isinstance(options.get("like"), QTensor):
        options["like"] = as_tensor(options["like"])
    return options


def _as_codes(array: InMemory, qtype: QType) -> Array:
    dtype = code_dtype(qtype.element)
    if array.dtype == dtype and (qtype.bits >= 8 or not qtype.is_integer):
        return array
    if array.dtype not in INTEGERS and array.size:
        raise QtoolError(
            "usage", f"codes must be integers, not {array.dtype}; to encode floats, use quantize"
        )
    lowest, highest = integer_range(qtype.element if qtype.is_integer else f"uint{qtype.bits}")
    for extreme in (array.data.min(), array.data.max()) if array.size else ():
        if not lowest <= int(extreme) <= highest:
            message = f"code {extreme} is outside {qtype.name}'s range, {lowest} to {highest}"
            raise QtoolError("usage", message)
    return InMemory(array.data.astype(CARRIERS[dtype], copy=False), dtype)


def _in_memory(scaled: Scaled, threads: int | None, has_codes: bool = False) -> Scaled:
    def read(array: Array) -> Array:
        if isinstance(array, Scaled):
            return _in_memory(array, threads)
        return InMemory(materialize(array, threads), array.dtype)

    return Scaled(
        scaled.codes if has_codes else read(scaled.codes),
        scaled.element,
        read(scaled.scale),
        scaled.block_shape,
        scaled.zero_point and read(scaled.zero_point),
        scaled.bias and read(scaled.bias),
        scaled.table,
    )


def _frozen(data: Data) -> Data:
    """A copy that refuses changes, since they would not reach the tensor."""
    data.flags.writeable = False
    return data
