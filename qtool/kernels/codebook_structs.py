"""The byte layouts of IQ1 to IQ3, after the structs `block_iq1_s` and so on in `ggml-common.h`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qtool.kernels.api import pack
from qtool.kernels.codebooks import Signs
from qtool.kernels.operands import Data


class CodebookParts(NamedTuple):
    """What some blocks hold, as uint32 `[blocks, entries]`."""

    unit: Data  # the bits of a float16
    steps: Data  # for each group: its multiplier is `2 * step + 1`
    indices: Data  # for each point: its place in the type's grid
    signs: Data  # for each 8 values: a bit for each that is negative, or 1 for a shift downwards


class CodebookStruct(NamedTuple):
    width: int  # values in a point
    signs: Signs
    length: int  # values in a group
    multipliers: int
    factor: float  # a level is the grid's entry times this
    fields: Callable[[CodebookParts], list[Data]]  # the struct's members, in order


def _bytes(entries: Data) -> Data:
    """The low byte of each."""
    return entries.astype(np.uint8)


def _words(entries: Data) -> Data:
    return entries.astype("<u2").view(np.uint8)


def _bit_fields(entries: Data, bits: int) -> Data:
    return pack(_bytes(entries), bits, row_bytes=entries.shape[1] * bits // 8)


def _fours(entries: Data, bits: int) -> Data:
    """Each four entries as one number, with the first in its lowest bits."""
    first, second, third, fourth = (entries[:, at::4] << at * bits for at in range(4))
    joined: Data = first | second | third | fourth
    return joined


def _signs_and_step(parts: CodebookParts) -> Data:
    """32 bits for each group. The eighth sign of a vector follows from the other seven."""
    words: Data = _fours(parts.signs & 127, 7) | parts.steps << 28
    return words.astype("<u4").view(np.uint8)


def _iq1_s(parts: CodebookParts) -> list[Data]:
    unit, steps, indices, signs = parts
    high = _fours(indices >> 8, 3) | steps << 12 | signs[:, ::4] << 15
    return [_words(unit), _bytes(indices), _words(high)]


def _iq1_m(parts: CodebookParts) -> list[Data]:
    unit, steps, indices, signs = parts
    unit_nibbles = unit >> np.arange(0, 16, 4, dtype=np.uint32) & 15
    scales = _fours(steps, 3) | unit_nibbles << 12
    return [_bytes(indices), _bit_fields(indices >> 8 | signs << 3, 4), _words(scales)]


def _iq2_xxs(parts: CodebookParts) -> list[Data]:
    halves = _bytes(parts.indices), _signs_and_step(parts)
    groups = np.concatenate([half.reshape(-1, 8, 4) for half in halves], 2)
    return [_words(parts.unit), groups.reshape(-1, 64)]


def _iq2_xs(parts: CodebookParts) -> list[Data]:
    unit, steps, indices, signs = parts
    return [_words(unit), _words(indices | (signs & 127) << 9), _bit_fields(steps, 4)]


def _iq2_s(parts: CodebookParts) -> list[Data]:
    unit, steps, indices, signs = parts
    high = _bit_fields(indices >> 8, 2)
    return [_words(unit), _bytes(indices), _bytes(signs), high, _bit_fields(steps, 4)]


def _iq3_xxs(parts: CodebookParts) -> list[Data]:
    return [_words(parts.unit), _bytes(parts.indices), _signs_and_step(parts)]


def _iq3_s(parts: CodebookParts) -> list[Data]:
    unit, steps, indices, signs = parts
    high = _bit_fields(indices >> 8, 1)
    return [_words(unit), _bytes(indices), high, _bytes(signs), _bit_fields(steps, 4)]


CODEBOOK_STRUCTS = {
    "IQ1_S": CodebookStruct(8, "group_shift", length=32, multipliers=8, factor=1, fields=_iq1_s),
    "IQ1_M": CodebookStruct(8, "vector_shift", length=16, multipliers=8, factor=1, fields=_iq1_m),
    "IQ2_XXS": CodebookStruct(8, "even", length=32, multipliers=16, factor=1 / 8, fields=_iq2_xxs),
    "IQ2_XS": CodebookStruct(8, "even", length=16, multipliers=16, factor=1 / 8, fields=_iq2_xs),
    "IQ2_S": CodebookStruct(8, "free", length=16, multipliers=16, factor=1 / 8, fields=_iq2_s),
    "IQ3_XXS": CodebookStruct(4, "even", length=32, multipliers=16, factor=1 / 4, fields=_iq3_xxs),
    "IQ3_S": CodebookStruct(4, "free", length=32, multipliers=16, factor=1, fields=_iq3_s),
}
