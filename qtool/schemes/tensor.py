"""The logical tensor: what commands see, whatever the container and layout."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from qtool.arrays import Array, Unreadable, transpose
from qtool.errors import QtoolError, located, place_of
from qtool.kernels.dtypes import FLOAT8, FLOATS
from qtool.kernels.operands import Rounding, Shape
from qtool.schemes.ggml import Blocks
from qtool.schemes.scaled import Scaled, codes_of


class _Alone(Mapping[str, Array]):
    """One array by name, in a quarter of a dict's memory."""

    __slots__ = ("_array", "_name")

    def __init__(self, name: str, array: Array) -> None:
        self._name, self._array = name, array

    def __getitem__(self, name: str) -> Array:
        if name != self._name:
            raise KeyError(name)
        return self._array

    def __iter__(self) -> Iterator[str]:
        return iter((self._name,))

    def __len__(self) -> int:
        return 1

    def values(self) -> Any:
        return (self._array,)


# Not frozen, which would double the cost of making one; use `replace` all the same.
@dataclass(slots=True, eq=False)
class Tensor:
    """A name and its values, with what is known of how they are stored.

    `data` is the stored array of a plain tensor. For a quantized one it is any array of the
    real values: most often a `Scaled`, which also gives access to the codes and parameters.
    """

    name: str
    data: Array
    type: str
    block_shape: Shape | None = None  # None unless quantized
    layout: str | None = None
    stored: Mapping[str, Array] = field(default_factory=dict)  # its entries, codes first
    dtype: str | None = None  # the float dtype it was quantized from, where that is recorded
    file: str = ""  # the label of the file that holds its codes
    rounding: Rounding | None = None  # how its runtime encodes, where not as its type does
    node: str = ""  # in a graph, the node that reads it, if its own name is made up
    is_operand: bool = False  # whether a graph shows it to be no weight: a state, mask or bias

    @classmethod
    def plain(cls, name: str, data: Array, file: str = "") -> "Tensor":
        return cls(name, data, data.dtype, None, None, _Alone(name, data), None, file)

    @property
    def shape(self) -> Shape:
        return self.data.shape

    @property
    def size(self) -> int:
        return self.data.size

    @property
    def nbytes(self) -> int:
        """Bytes in the file, parameters included."""
        return sum([array.nbytes for array in self.stored.values()])

    @property
    def quantized(self) -> bool:
        return self.block_shape is not None

    @property
    def real(self) -> bool:
        """Whether it holds real numbers, as floats or as codes, and not integers or booleans."""
        return self.quantized or self.data.dtype in FLOATS or self.data.dtype in FLOAT8

    @property
    def original_dtype(self) -> str | None:
        """The dtype to record when it is quantized, and so to restore when it is decoded."""
        plain = "float32" if self.type == "float64" else self.type
        return self.dtype or (plain if plain in FLOATS else None)

    @property
    def scaled(self) -> Scaled | None:
        return self.data if isinstance(self.data, Scaled) else None

    @property
    def codes(self) -> Scaled | None:
        """Its codes and their parameters, however they are packed, for those who count steps."""
        return self.data.unpacked() if isinstance(self.data, Blocks) else codes_of(self.data)

    @property
    def place(self) -> str:
        """How messages name it."""
        return place_of(self.file, self.name)

    @property
    def problem(self) -> QtoolError | None:
        """Why it can be listed but not read."""
        return located(self.data.error, self.place) if isinstance(self.data, Unreadable) else None

    def permuted(self, axes: Shape) -> "Tensor":
        rank = len(self.shape)
        if sorted(axis + rank * (axis < 0) for axis in axes) != list(range(rank)):
            raise QtoolError(
                "usage", f"permute {list(axes)} is not an order of the axes of {list(self.shape)}"
            )
        axes = tuple(axis % rank for axis in axes)
        return replace(
            self,
            data=self.scaled.transposed(axes) if self.scaled else transpose(self.data, axes),
            block_shape=self.block_shape and tuple(self.block_shape[axis] for axis in axes),
        )


@dataclass(frozen=True)
class Activation:
    """The parameters of a tensor that a model computes. A length that varies is None."""

    name: str
    type: str
    shape: tuple[int | None, ...] | None
    scale: tuple[float, ...]
    zero_point: tuple[int, ...]
    axis: int | None = None
    rounding: Rounding | None = None
    alias: str | None = None  # "input" or "output", if it is the model's only one
