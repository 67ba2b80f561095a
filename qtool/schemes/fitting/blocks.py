"""Encoding as GGML's block types, as a lazy array of their bytes."""

from collections.abc import Iterator

import numpy as np

from qtool import kernels
from qtool.arrays import Array, Box, pieces
from qtool.arrays.boxes import covered, extent, relative, replace_axis, touched
from qtool.errors import QtoolError
from qtool.kernels.block_structs import BLOCK_STRUCTS, BlockStruct, join_blocks
from qtool.kernels.dtypes import E8M0, FLOAT4
from qtool.kernels.ggml import BLOCKS
from qtool.kernels.groups import Feedback, GroupFit, GroupSearch
from qtool.kernels.operands import Data, Piece, Shape
from qtool.schemes.fitting.candidates import Effort, block_search, levels_of
from qtool.schemes.fitting.fitter import nan_error
from qtool.schemes.fitting.guessing import guessed_weights
from qtool.schemes.fitting.moments import SPAN, InputStatistics, spans, stacked
from qtool.schemes.fitting.tally import Tally
from qtool.schemes.parameters import narrowed
from qtool.schemes.recipe import Recipe

_HALF_LIMIT = kernels.largest("float16")


class EncodedBlocks(Array):
    """The rows of blocks that stand for a source's rows."""

    __slots__ = ("block", "recipe", "source", "tally", "unit")

    def __init__(self, source: Array, recipe: Recipe, tally: Tally | None) -> None:
        self.block = block = BLOCKS[recipe.qtype.name]
        self.source, self.recipe, self.tally = source, recipe, tally
        #: The values that are encoded together.
        self.unit = (*recipe.block_shape[:-1], SPAN if recipe.feeds_back else block.values)
        *rows, length = source.shape
        super().__init__((*rows, length // block.values * block.nbytes), "uint8")

    def _bytes_of(self, box: Box) -> Box:
        _, values, size = self.block
        return replace_axis(box, -1, box[-1].start // values * size, box[-1].stop // values * size)

    def pieces(self) -> Iterator[Box]:
        return map(self._bytes_of, pieces(self.source.shape, self.unit))

    @property
    def values_per_element(self) -> int:
        return -(-self.block.values // self.block.nbytes)

    def read(self, box: Box) -> Data:
        _, length, size = self.block
        wanted = replace_axis(
            box, -1, box[-1].start // size * length, -(-box[-1].stop // size) * length
        )
        wanted = covered(touched(wanted, self.unit)[0], self.unit, self.source.shape)
        values = self.source.values(wanted)
        _refuse_unfit(values, self.block.name)
        if values.ndim == 1:
            blocks: Data = self._encoded(values[None], wanted[-1], ())[0]
        else:
            own = [self._encoded(values[at], wanted[-1], index) for at, index in stacked(wanted)]
            blocks = (np.stack(own) if own[1:] else own[0]).reshape(extent(self._bytes_of(wanted)))
        return blocks[relative(box, self._bytes_of(wanted))]

    def _encoded(self, values: Data, columns: slice, index: Shape) -> Data:
        """The blocks of some rows of one matrix."""
        recipe, (name, length, _) = self.recipe, self.block
        costs = (
            recipe.moments
            and not recipe.moments.transposed
            and InputStatistics(recipe.moments, index)
        )
        measured = costs.weights() if costs else None
        effort: Effort = "plain" if measured is None else "calibrated"
        search = block_search(name, effort if recipe.method == "mse" else "cover")
        weights = guessed_weights(self.source, index) if measured is None else measured
        fit = kernels.fit_groups(values, weights[columns], search)
        scale, offset = _real(fit)
        if costs and recipe.feeds_back:
            codes = np.empty(values.shape, np.uint8)
            for span, own in spans(columns):
                groups = np.s_[:, own.start // search.length : own.stop // search.length]
                parameters = scale[groups], offset[groups], costs.feedback(span)
                codes[:, own] = self._rounded(values[:, own], search, *parameters)
        else:
            count = values.size // length
            blocks, scale, offset = (part.reshape(count, -1) for part in (values, scale, offset))
            codes = self._rounded(blocks, search, scale, offset)
        return _joined(BLOCK_STRUCTS[name], codes, fit).reshape(len(values), -1)

    def _rounded(
        self,
        values: Data,
        search: GroupSearch,
        scale: Data,
        offset: Data,
        feedback: Feedback | None = None,
    ) -> Data:
        group_of = np.arange(values.shape[1]) // search.length
        offsets = offset if search.offset == "free" else None
        places, signal, noise = kernels.round_groups(
            values, search.levels, group_of, scale, None, offsets, feedback
        )
        if self.tally:
            self.tally.parts.append((signal, noise, 0))
        return places


def _real(fit: GroupFit) -> tuple[Data, Data]:
    """Each group's scale and offset."""
    groups = fit.scale.shape[1] // fit.unit.shape[1]
    if groups == 1:
        return fit.scale, fit.offset
    return fit.scale * fit.unit.repeat(groups, 1), fit.offset * fit.offset_unit.repeat(groups, 1)


def _joined(struct: BlockStruct, places: Data, fit: GroupFit) -> Data:
    count = fit.unit.size
    if struct.element == FLOAT4:
        places = levels_of(FLOAT4)[1].take(places)
    elif struct.element == "int8":
        places = places - np.uint8(127)
    parts, units = {"codes": places.reshape(count, -1)}, fit[:2]
    if struct.groups > 1:
        both = [part.reshape(count, -1) for part in fit[: 1 + struct.has_offset]]
        multipliers = np.concatenate(both, 1) + np.float32(struct.multiplier_bias)
        parts["multipliers"] = multipliers.astype(np.int8).view(np.uint8)
        units = fit.unit, -fit.offset_unit
    for part, unit in zip(("unit", "offset_unit"), units, strict=True):
        stored = narrowed(unit, E8M0 if struct.element == FLOAT4 else "float16")
        parts[part] = stored.reshape(count, 1).view(np.uint8)
    return join_blocks(struct, parts)


def _refuse_unfit(values: Data, type: str) -> None:
    blocking = kernels.Blocking((values.size,), (0,))
    low, high, nans, infinities = kernels.ranges(Piece(values.ravel(), "float32"), blocking)
    if nans:
        raise nan_error()
    if infinities:
        message = "it holds infinity, to which no scale can be fitted; mend or --exclude it"
        raise QtoolError("nonfinite", message)
    struct, peak = BLOCK_STRUCTS[type], max(-low.item(), high.item())
    if peak <= _HALF_LIMIT or struct.element == FLOAT4:
        return
    levels, limit = block_search(type, "cover").levels, _HALF_LIMIT * (struct.multipliers[1] or 1)
    if struct.has_offset:
        groups = values.reshape(-1, struct.length).astype(np.float64)
        least = groups.min(1, initial=0 if struct.groups > 1 else np.inf)
        needed = max(np.abs(least).max(), (groups.max(1) - least).max() / levels.high)
    else:
        needed = peak / -levels.low
    if needed > limit:
        raise QtoolError(
            "overflow",
            f"it holds a value of magnitude {peak:.6g}, for which {type} would need a scale beyond "
            "float16; keep it as BF16 or F32 with --rules",
        )
