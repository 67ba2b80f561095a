"""What kernels take and return. Nothing here computes."""

from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

Shape = tuple[int, ...]
Data = NDArray[Any]
Rounding = Literal["half_even", "half_away", "to_zero"]
Overflow = Literal["error", "saturate", "inf"]

ARITHMETIC = ("add", "sub", "mul", "div", "min", "max", "squared_diff", "power", "prelu")
COMPARISONS = ("equal", "not_equal", "greater", "greater_equal", "less", "less_equal")


class Blocking(NamedTuple):
    """How a piece lies on a grid of blocks.

    Along each axis, index `i` of the piece belongs to block `(i + offset) // block_shape`, where
    `0 <= offset < block_shape`. The first and last blocks may be partial.
    """

    block_shape: Shape
    offset: Shape


class Scaling(NamedTuple):
    """Parameters with the piece's rank and one entry for each block that the piece touches."""

    blocking: Blocking
    scale: Data  # float32
    zero_point: Data | None = None  # int32
    bias: Data | None = None  # float32, added after the product; decoding only


class Piece(NamedTuple):
    """Values as they are stored: `float32(data - zero_point) * scale + bias`.

    `data` is carried as `CARRIERS[dtype]`. A float32 `table` gives each code's value in place
    of `data - zero_point`; small floats and nf4 have theirs built in. Floats have no zero point.
    """

    data: Data
    dtype: str
    scaling: Scaling | None = None
    table: Data | None = None


class Binary(NamedTuple):
    """`operation(a, b)` on real values, not computed yet. A comparison gives 1.0 or 0.0.

    The pieces have one shape, except that either may be of rank 0.
    """

    operation: str
    a: Piece
    b: Piece


Operand = Piece | Binary


class BlockRanges(NamedTuple):
    """Per block, the extremes of the finite values and +0; and counts for the whole piece."""

    low: Data
    high: Data
    nans: int
    infinities: int


class Codes(NamedTuple):
    """What encoding made, and on request how much it lost, in float64 over finite inputs."""

    data: Data
    nans: int
    signal: float = 0.0  # sum of x squared
    noise: float = 0.0  # sum of (decoded - x) squared


class LineSums(NamedTuple):
    """Float32 sums of `a * a`, `b * b` and `d * d` over each row and each column of a matrix."""

    rows: Data  # of shape [3, rows]
    columns: Data  # of shape [3, columns]


class ErrorSums(NamedTuple):
    """Float64 sums over the positions where `a` and `b` are both finite; `d` is `b - a`."""

    finite: int
    aa: float
    bb: float
    ab: float
    dd: float
    abs_d: float
    max_d: float  # of abs(d)
    worst: int  # the first flat position of max_d, or -1 if there is no finite position
    beyond: int  # finite positions where abs(d) > atol + rtol * abs(a)
    mismatched: int  # other positions, unless both are NaN or the same infinity


#: Formats with more precision than float32.
_WIDE = ("float64", "int32", "uint32", "int64", "uint64")


def is_wide(source: Operand) -> bool:
    """Whether the source goes to the output format without being rounded to float32 first."""
    return isinstance(source, Piece) and source.dtype in _WIDE and source.scaling is None
