"""AWQ's GEMM packing: 4-bit codes, interleaved along the output axis."""

from qtool.arrays import Array, as_bytes, transpose, unpack_along
from qtool.kernels.dtypes import FLOATS
from qtool.layouts.pool import Decoded, Pool
from qtool.layouts.shared import qweight
from qtool.layouts.shared.declared import Declared
from qtool.layouts.shared.modules import Module
from qtool.schemes.scaled import Scaled

#: The nibble of a word that holds each of its eight outputs.
_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


def claim(pool: Pool) -> None:
    declared = qweight.declared_family(pool) == "awq"
    config = Declared(pool.quantization if declared else {}, pool.declarer)
    for key in ("version", "format", "checkpoint_format"):
        if config.word(key) not in ("", "gemm"):
            raise config.unsupported(key, "AWQ's GEMM packing")
    if config.word("backend") == "llm-awq":
        raise config.unsupported("backend", "AWQ's GEMM packing")
    if config.get("zero_point", bool) is False:
        raise config.unsupported("zero_point", "AWQ with zero points")
    settings = qweight.Widths(config)
    for module in qweight.modules_of(pool, "awq"):
        module.claim("awq", ("qweight", "qzeros", "scales"), _build, settings)


def _build(module: Module, settings: qweight.Widths) -> Decoded:
    words = module.need("qweight", ("int32",), rank=2)
    columns, groups = words.shape[0], module.need("scales", FLOATS, rank=2).shape[0]
    scales = module.need("scales", FLOATS, (groups, 8 * words.shape[1]))
    zeros = module.need("qzeros", ("int32",), (groups, words.shape[1]))
    sizes = settings.group_sizes(module, 4, columns, groups)
    blocks = (1, qweight.group_size(module, sizes, columns, groups))
    return Decoded(Scaled(_rows(words), "uint4", transpose(scales), blocks, _rows(zeros)), "uint4")


def _rows(words: Array) -> Array:
    """Words `[n, O/8]` as codes `[O, n]`, transposed while they are still packed."""
    return unpack_along(transpose(as_bytes(words)), 4, 0, _NIBBLES)
