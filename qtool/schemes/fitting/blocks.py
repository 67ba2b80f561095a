"""Encoding as GGML's block types: the table of their encoders, and the lazy array of their bytes.

An encoder turns some rows of one matrix into rows of blocks. This module does all the rest: it
cuts a tensor into pieces, refuses values that are not finite, and finds the columns' weights.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from qtool import kernels
from qtool.arrays import Array, Box, pieces
from qtool.arrays.boxes import extent, relative, replace_axis, widened_to
from qtool.kernels.block_structs import BLOCK_STRUCTS
from qtool.kernels.codebook_structs import CODEBOOK_STRUCTS
from qtool.kernels.ggml import BLOCKS
from qtool.kernels.operands import Data, Piece, Shape
from qtool.schemes.fitting import codebook_blocks, scalar_blocks
from qtool.schemes.fitting.block_rows import BlockEncoder, Effort, EncodedRows, RowsToEncode
from qtool.schemes.fitting.feedback import Span, round_in_turn
from qtool.schemes.fitting.fitter import encoding_unit
from qtool.schemes.fitting.guessing import are_ordinary, guessed_weights
from qtool.schemes.fitting.refusals import infinity_error, nan_error
from qtool.schemes.fitting.tally import Loss, Tally
from qtool.schemes.ggml import decoded_blocks
from qtool.schemes.moments import MatrixMoments, matrix_indices, shifted
from qtool.schemes.recipe import Recipe

#: The encoder of each GGML type that qtool writes. Each of these has a row in `TYPES` too.
ENCODERS = {
    **dict.fromkeys(BLOCK_STRUCTS, BlockEncoder(scalar_blocks.encode, rounds="values")),
    **dict.fromkeys(CODEBOOK_STRUCTS, BlockEncoder(codebook_blocks.encode, rounds="vectors")),
}


class EncodedBlocks(Array):
    """The bytes of the source's rows, once they are encoded as blocks of the recipe's type."""

    __slots__ = ("block", "recipe", "source", "tally", "unit")

    def __init__(self, source: Array, recipe: Recipe, tally: Tally | None) -> None:
        self.block = block = BLOCKS[recipe.qtype.name]
        if recipe.moments and recipe.moments.transposed:
            # Blocks run along the last axis, so the moments of a transposed matrix are of no use.
            recipe = replace(recipe, moments=None)
        self.source, self.recipe, self.tally = source, recipe, tally
        #: The shape of the values that must be encoded together.
        self.unit = encoding_unit(source.shape, recipe.block_shape, recipe)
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
        blocks, encoded_box = self._encoded_in_one_pass(wanted), self._bytes_of(wanted)
        if blocks is None:
            blocks = self._encoded_stack(wanted)
        return blocks.reshape(extent(encoded_box))[relative(box, encoded_box)]

    def _encoded_in_one_pass(self, wanted: Box) -> Data | None:
        """The blocks that `_encoded_stack` would give, with no float32 copy, where possible."""
        recipe, stack = self.recipe, wanted[:-2]
        is_plain = self.block.name == "Q8_0" and recipe.method == "mse" and not recipe.moments
        if not is_plain or prod(extent(stack)) != 1:
            return None
        weights = guessed_weights(self.source, tuple(part.start for part in stack))
        if not are_ordinary(weights):
            return None
        blocks, loss = scalar_blocks.quick_q8_0(self.source.operand(wanted), weights[wanted[-1]])
        if not loss.signal <= scalar_blocks.LARGEST_FLOAT16**2:  # a value may be too large, or NaN
            return None
        if self.tally:
            self.tally.parts.append(loss)
        return blocks

    def _encoded_stack(self, wanted: Box) -> Data:
        values = self.source.values(wanted)
        peak = _finite_peak(values)
        if values.ndim == 1:
            stack = [self._encoded(values[None], (slice(0, 1), wanted[0]), (), peak)]
        else:
            stack = [
                self._encoded(values[within], (wanted[-2], wanted[-1]), index, peak)
                for within, index in matrix_indices(wanted)
            ]
        return stack[0] if len(stack) == 1 else np.stack(stack)

    def _encoded(self, values: Data, place: tuple[slice, slice], index: Shape, peak: float) -> Data:
        """The blocks of the values at a place in the matrix at `index` of the source's stack."""
        recipe = self.recipe
        matrix = recipe.moments and MatrixMoments(recipe.moments, index)
        measured = matrix.column_weights() if matrix else None
        weights = guessed_weights(self.source, index) if measured is None else measured
        effort: Effort = "plain" if measured is None else "calibrated"
        rows = RowsToEncode(
            type=self.block.name,
            values=values,
            peak=peak,
            weights=weights[place[1]],
            effort=effort if recipe.method == "mse" else "cover",
            span=None,
            is_ordinary=measured is None and are_ordinary(weights),
        )
        if matrix and measured is not None and recipe.feeds_back:
            blocks, loss = self._encoded_with_feedback(rows, place, matrix)
        else:
            blocks, loss = ENCODERS[rows.type].encode(rows)
        if self.tally:
            self.tally.parts.append(loss or _loss(values, decoded_blocks(blocks, self.block)))
        return blocks

    def _encoded_with_feedback(
        self, rows: RowsToEncode, place: tuple[slice, slice], matrix: MatrixMoments
    ) -> EncodedRows:
        encoder = ENCODERS[rows.type]
        blocks = np.empty(extent(self._bytes_of(place)), np.uint8)

        def round_span(which: Data | slice, span: Span, targets: Data) -> Data:
            own, _ = encoder.encode(rows._replace(values=targets, weights=span.weights, span=span))
            (columns,) = self._bytes_of((shifted(span.columns, place[1].start),))
            blocks[which, columns] = own
            return decoded_blocks(own, self.block)

        decoded = round_in_turn(rows.values, place, matrix, encoder.rounds, round_span)
        return EncodedRows(blocks, _loss(rows.values, decoded) if self.tally else None)


def _loss(values: Data, decoded: Data) -> Loss:
    sums = kernels.error_sums(Piece(values, "float32"), Piece(decoded, "float32"))
    return Loss(sums.aa, sums.dd)


def _finite_peak(values: Data) -> float:
    """The largest magnitude among the values. NaN and infinity are refused."""
    one_block = kernels.Blocking(block_shape=(values.size,), offset=(0,))
    found = kernels.ranges(Piece(values.ravel(), "float32"), one_block)
    if found.nans:
        raise nan_error()
    if found.infinities:
        raise infinity_error("mend or --exclude it")
    return float(max(-found.low.item(), found.high.item()))
