"""The encoder of the GGML types in which each value has a code of its own.

Those are the types of `BLOCK_STRUCTS`. They differ only in their levels and in how their scales
are stored, so one search and one rounding serve them all. Q8_0 is expected to be nearly as fast as
a copy, so it has a quicker kernel for matrices in which no column needs special care.
"""

import numpy as np

from qtool import kernels
from qtool.kernels.block_structs import BLOCK_STRUCTS, BlockPart, BlockStruct, join_blocks
from qtool.kernels.dtypes import E8M0, FLOAT4
from qtool.kernels.groups import GroupFit, Levels
from qtool.kernels.operands import Data, Operand, Piece
from qtool.schemes.fitting.block_rows import EncodedRows, RowsToEncode
from qtool.schemes.fitting.candidates import block_search, levels_of
from qtool.schemes.fitting.refusals import float16_scale_error
from qtool.schemes.fitting.tally import Loss
from qtool.schemes.parameters import narrowed

#: No value up to this can overflow a block's scale.
LARGEST_FLOAT16 = kernels.largest("float16")
#: The levels at which a block's largest value is tried. One of them is usually lucky for the rest.
_Q8_0_DIVISORS = np.arange(127, 119, -1, dtype=np.float32)


def encode(rows: RowsToEncode) -> EncodedRows:
    """Fit each group's scale and offset, round the values to levels, and pack the blocks."""
    struct, search = BLOCK_STRUCTS[rows.type], block_search(rows.type, rows.effort)
    values = rows.values
    _require_scales_fit(rows, struct, search.levels)
    if rows.type == "Q8_0" and rows.effort == "plain" and rows.is_ordinary:
        return EncodedRows(*quick_q8_0(Piece(values, "float32"), rows.weights))
    fit = kernels.fit_groups(values, rows.weights, search)
    scale, offset = _multiplied_out(fit)
    feedback = rows.span and rows.span.for_values
    # Without feedback each value is rounded by itself, so every block can be a row of its own.
    shape = len(values) if feedback else fit.unit.size, -1
    values = values.reshape(shape)
    level_indices, signal, noise = kernels.round_groups(
        values,
        search.levels,
        group_of=np.arange(values.shape[1]) // search.length,
        scale=scale.reshape(shape),
        offset=offset.reshape(shape) if search.offset == "free" else None,
        feedback=feedback,
    )
    blocks = _packed(struct, level_indices, fit)
    return EncodedRows(blocks.reshape(len(rows.values), -1), Loss(signal, noise))


def quick_q8_0(source: Operand, weights: Data) -> tuple[Data, Loss]:
    blocks, signal, noise = kernels.encode_q8_0(source, weights, _Q8_0_DIVISORS)
    return blocks, Loss(signal, noise)


def _multiplied_out(fit: GroupFit) -> tuple[Data, Data]:
    """Each group's real scale and offset: its whole multipliers times its block's units."""
    groups = fit.scale.shape[1] // fit.unit.shape[1]
    if groups == 1:
        return fit.scale, fit.offset
    return fit.scale * fit.unit.repeat(groups, 1), fit.offset * fit.offset_unit.repeat(groups, 1)


def _packed(struct: BlockStruct, level_indices: Data, fit: GroupFit) -> Data:
    """The bytes of the blocks, as `[blocks, bytes]`."""
    count = fit.unit.size
    if struct.element == FLOAT4:
        codes = levels_of(FLOAT4).codes.take(level_indices)
    elif struct.element == "int8":
        codes = level_indices - np.uint8(127)  # its levels start at -127
    else:
        codes = level_indices
    parts: dict[BlockPart, Data] = {"codes": codes.reshape(count, -1)}
    units: dict[BlockPart, Data]
    if struct.groups == 1:
        units = {"unit": fit.scale, "offset_unit": fit.offset}
    else:
        units = {"unit": fit.unit, "offset_unit": -fit.offset_unit}
        whole = (fit.scale, fit.offset) if struct.has_offset else (fit.scale,)
        multipliers = np.concatenate([each.reshape(count, -1) for each in whole], 1)
        multipliers += np.float32(struct.multiplier_bias)
        parts["multipliers"] = multipliers.astype(np.int8).view(np.uint8)
    for part, unit in units.items():
        stored = narrowed(unit, struct.unit_dtype)
        parts[part] = stored.reshape(count, 1).view(np.uint8)
    return join_blocks(struct, parts)


def _require_scales_fit(rows: RowsToEncode, struct: BlockStruct, levels: Levels) -> None:
    """Refuse values so large that a block's unit would overflow float16."""
    if rows.peak <= LARGEST_FLOAT16 or struct.unit_dtype == E8M0:
        return
    if struct.has_offset:
        groups = rows.values.reshape(-1, struct.length).astype(np.float64)
        # A type with multipliers cannot have an offset above 0.
        offsets = groups.min(1, initial=0 if struct.groups > 1 else np.inf)
        needed = max(np.abs(offsets).max(), (groups.max(1) - offsets).max() / levels.high)
    else:
        needed = rows.peak / -levels.low
    if needed > LARGEST_FLOAT16 * (struct.multipliers.highest or 1):
        raise float16_scale_error(rows.peak, rows.type, "keep it as BF16 or F32 with --rules")
