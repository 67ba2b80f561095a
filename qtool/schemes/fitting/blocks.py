"""Encoding as GGML's block types: the table of their encoders, and the lazy array of their bytes.

An encoder turns some rows of one matrix into rows of blocks. This module does all the rest: it
cuts a tensor into pieces, refuses values that are not finite, and finds the columns' weights.
"""

from collections.abc import Iterator

import numpy as np

from qtool import kernels
from qtool.arrays import Array, Box, pieces
from qtool.arrays.boxes import extent, relative, replace_axis, widened_to
from qtool.kernels.block_structs import BLOCK_STRUCTS
from qtool.kernels.ggml import BLOCKS
from qtool.kernels.operands import Data, Piece, Shape
from qtool.schemes.fitting import scalar_blocks
from qtool.schemes.fitting.block_rows import BlockEncoder, Effort, RowsToEncode
from qtool.schemes.fitting.guessing import guessed_weights
from qtool.schemes.fitting.refusals import infinity_error, nan_error
from qtool.schemes.fitting.tally import Tally
from qtool.schemes.moments import SPAN, MatrixMoments, matrix_indices
from qtool.schemes.recipe import Recipe

#: The encoder of each GGML type that qtool writes. Each of these has a row in `TYPES` too.
ENCODERS: dict[str, BlockEncoder] = dict.fromkeys(BLOCK_STRUCTS, scalar_blocks.encode)


class EncodedBlocks(Array):
    """The bytes of the source's rows, once they are encoded as blocks of the recipe's type."""

    __slots__ = ("block", "recipe", "source", "tally", "unit")

    def __init__(self, source: Array, recipe: Recipe, tally: Tally | None) -> None:
        self.block = block = BLOCKS[recipe.qtype.name]
        self.source, self.recipe, self.tally = source, recipe, tally
        #: The shape of the values that must be encoded together.
        self.unit = (*recipe.block_shape[:-1], SPAN if recipe.feeds_back else block.values)
        *rows, length = source.shape
        super().__init__((*rows, length // block.values * block.nbytes), "uint8")

    def _bytes_of(self, values: Box) -> Box:
        """Where the bytes lie that hold a box of whole blocks of the source."""
        block, columns = self.block, values[-1]
        first, end = columns.start // block.values, columns.stop // block.values
        return replace_axis(values, -1, first * block.nbytes, end * block.nbytes)

    def _values_of(self, data: Box) -> Box:
        """The box of the source that must be encoded to get these bytes."""
        block, columns = self.block, data[-1]
        first, end = columns.start // block.nbytes, -(-columns.stop // block.nbytes)
        values = replace_axis(data, -1, first * block.values, end * block.values)
        return widened_to(values, self.unit, self.source.shape)

    def pieces(self) -> Iterator[Box]:
        return map(self._bytes_of, pieces(self.source.shape, self.unit))

    @property
    def values_per_element(self) -> int:
        return -(-self.block.values // self.block.nbytes)

    def read(self, box: Box) -> Data:
        wanted = self._values_of(box)
        values, columns, encoded_box = (
            self.source.values(wanted),
            wanted[-1],
            self._bytes_of(wanted),
        )
        peak = _finite_peak(values)
        if values.ndim == 1:
            stack = [self._encoded(values[None], columns, (), peak)]
        else:
            stack = [
                self._encoded(values[within], columns, index, peak)
                for within, index in matrix_indices(wanted)
            ]
        blocks = stack[0] if len(stack) == 1 else np.stack(stack)
        return blocks.reshape(extent(encoded_box))[relative(box, encoded_box)]

    def _encoded(self, values: Data, columns: slice, index: Shape, peak: float) -> Data:
        """The blocks of some rows of the matrix that lies at `index` in the source's stack."""
        recipe, moments = self.recipe, self.recipe.moments
        # Blocks run along the last axis, so the moments of a transposed matrix are of no use.
        matrix = MatrixMoments(moments, index) if moments and not moments.transposed else None
        measured = matrix.column_weights() if matrix else None
        weights = guessed_weights(self.source, index) if measured is None else measured
        effort: Effort = "plain" if measured is None else "calibrated"
        rows = RowsToEncode(
            type=self.block.name,
            values=values,
            columns=columns,
            peak=peak,
            weights=weights[columns],
            effort=effort if recipe.method == "mse" else "cover",
            moments=matrix if recipe.feeds_back else None,
        )
        blocks, losses = ENCODERS[rows.type](rows)
        if self.tally:
            self.tally.parts.extend(losses)
        return blocks


def _finite_peak(values: Data) -> float:
    """The largest magnitude among the values. NaN and infinity are refused."""
    one_block = kernels.Blocking(block_shape=(values.size,), offset=(0,))
    found = kernels.ranges(Piece(values.ravel(), "float32"), one_block)
    if found.nans:
        raise nan_error()
    if found.infinities:
        raise infinity_error("mend or --exclude it")
    return float(max(-found.low.item(), found.high.item()))
