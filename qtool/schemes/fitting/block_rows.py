"""What the encoder of a GGML type is given, and what it returns."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from qtool.kernels.operands import Data
from qtool.schemes.fitting.feedback import Rounds, Span
from qtool.schemes.fitting.tally import Loss

#: How hard to search for scales. "cover" takes the one that just covers a group's values, "plain"
#: searches under guessed weights, and "calibrated" searches more widely under measured ones.
Effort = Literal["cover", "plain", "calibrated"]


class RowsToEncode(NamedTuple):
    """Some rows of one matrix, cut at the edges of blocks."""

    type: str  # GGML's name, such as Q4_K
    values: Data  # finite float32 [rows, columns]
    peak: float  # no value has a larger magnitude
    weights: Data  # float32 [columns], up to 1: what a squared error costs in each
    effort: Effort
    span: Span | None  # given if the values are one span, within which errors are to be fed back
    #: Whether no column of the whole matrix is known or guessed to matter far more than the rest.
    is_ordinary: bool = False


class EncodedRows(NamedTuple):
    blocks: Data  # uint8 [rows, bytes]
    loss: Loss | None = None  # if the encoder learns it anyway


class BlockEncoder(NamedTuple):
    encode: Callable[[RowsToEncode], EncodedRows]
    rounds: Rounds
