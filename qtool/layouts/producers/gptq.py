"""GPTQ, as GPTQModel, AutoGPTQ and AutoRound pack it: codes run down the columns."""

from functools import partial

import numpy as np

from qtool.arrays import Array, Mapped, Stored, reinterpret, transpose, unpack
from qtool.arrays.prefetch import prefetch
from qtool.errors import QtoolError
from qtool.kernels.dtypes import FLOATS
from qtool.kernels.operands import Data
from qtool.layouts.inventory import Decoded, Inventory
from qtool.layouts.shared import qweight
from qtool.layouts.shared.declared import Declared
from qtool.layouts.shared.groups import first_group_size, grouped
from qtool.layouts.shared.modules import Module

_WIDTHS = (2, 3, 4, 8)
#: The first stores each zero point less 1.
_VERSIONS = ("gptq", "gptq_v2")
_SAMPLE = 1024


def claim(inventory: Inventory) -> None:
    declared = qweight.declared_family(inventory) == "gptq"
    config = Declared(inventory.quantization if declared else {}, inventory.declarer)
    reader = _Reader(inventory, config, _declared_version(inventory, config) if declared else None)
    modules = list(qweight.modules_of(inventory, "gptq"))
    if inventory.wanted is None:
        prefetch((_first_words(module.get("qzeros")), module.get("g_idx")) for module in modules)
    for module in modules:
        module.claim("gptq", ("qweight", "qzeros", "scales", "g_idx"), reader.build)
    if reader.contradicted:
        other = _VERSIONS[reader.version == "gptq"]
        inventory.report(
            "zero_point_version",
            "error",
            f"{config.source} implies checkpoint_format '{reader.version}', but the symmetric zero "
            f"points of '{reader.contradicted}' are stored as in '{other}'; qtool follows the "
            "config, so if that is wrong every weight is off by one step",
        )


def _first_words(zeros: Array | None) -> Array | None:
    """What `_evident_version` reads, at most."""
    if not isinstance(zeros, Stored):
        return None
    return Stored(zeros.file, zeros.offset, (min(zeros.nbytes, _SAMPLE),), "uint8")


def _declared_version(inventory: Inventory, config: Declared) -> str:
    # Some tools leave the version out of config.json, and keep it in their own file.
    own = Declared(inventory.side_file("quantize_config.json") or {}, "quantize_config.json")
    versions = []
    for source in (config, own):
        if source.values.get("is_marlin_format"):
            raise source.unsupported("is_marlin_format", "GPTQ's own packing, not Marlin's")
        if source.word("pack_dtype") not in ("", "int32", "torch.int32"):
            raise source.unsupported("pack_dtype", "int32")
        for key in ("checkpoint_format", "format"):
            if source.word(key) not in ("", *_VERSIONS):
                raise source.unsupported(key, " and ".join(_VERSIONS))
            versions.append(source.word(key))
    if config.count("bits") not in (None, *_WIDTHS):
        raise config.unsupported("bits", "GPTQ of 2, 3, 4 and 8 bits")
    if inventory.method == "auto-round":
        return qweight.auto_round_packing(config)
    return next(filter(None, versions), "gptq")


class _Reader:
    def __init__(self, inventory: Inventory, config: Declared, version: str | None) -> None:
        self.settings = qweight.Widths(inventory, config)
        self.version = version
        self.act_order = config.get("desc_act", bool) and not config.get("static_groups", bool)
        self.symmetric = config.get("sym", bool) is not False
        self.contradicted = ""

    def build(self, module: Module) -> Decoded:
        words, zeros = (module.need(part, ("int32",), rank=2) for part in ("qweight", "qzeros"))
        groups, rows = zeros.shape[0], words.shape[1]
        scales = module.need("scales", FLOATS, (groups, rows))
        bits = 32 * zeros.shape[1] // rows
        if bits not in _WIDTHS or -(-rows * bits // 32) != zeros.shape[1]:
            raise QtoolError(
                "unsupported",
                f"its 'qzeros' has {32 * zeros.shape[1] / rows:g} bits for each row; "
                "qtool reads GPTQ of 2, 3, 4 and 8 bits",
            )
        index = module.need("g_idx", ("int32", "int64"), rank=1) if module.has("g_idx") else None
        columns = index.size if index else words.shape[0] * 32 // bits
        module.need("qweight", ("int32",), (-(-columns * bits // 32), rows))
        sizes = self.settings.group_sizes(module, bits, columns, groups)
        if index and len(sizes) != 1 and (counted := first_group_size(index)):
            sizes = [counted if -(-columns // counted) == groups else -(-columns // groups)]
        if not index and self.act_order and groups > 1:
            raise module.disagrees("desc_act", "its 'g_idx' is missing")
        size = qweight.group_size(module, sizes, columns, groups)
        codes = unpack(transpose(words), bits, columns)
        zero_point = transpose(self.zero_points(module, zeros, bits, rows))
        index = index if module.will_be_read else None
        return grouped(codes, f"uint{bits}", transpose(scales), zero_point, size, index)

    def zero_points(self, module: Module, words: Array, bits: int, count: int) -> Array:
        stored = unpack(words, bits, count)
        is_needed = not self.version or (self.symmetric and module.will_be_read)
        evident = _evident_version(stored, bits) if is_needed else None
        if self.version and self.symmetric and evident not in (None, self.version):
            self.contradicted = self.contradicted or module.name
        if (self.version or evident or _given_version(module)) == "gptq_v2":
            return stored
        if bits == 3:
            return Mapped(_wrapped_successor, "uint8", stored)
        # The ones were subtracted from whole words, so a zero point of 0 borrowed from the next.
        ones = np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
        restored = Mapped(partial(np.add, ones), "uint32", reinterpret(words, "uint32"))
        return unpack(restored, bits, count)


def _wrapped_successor(fields: Data) -> Data:
    return np.asarray((fields + 1) & 7)


def _evident_version(stored: Array, bits: int) -> str | None:
    """Symmetric zero points are all the midpoint, which shows how they were stored."""
    sample = stored.read((slice(0, 1), slice(0, min(stored.shape[1], _SAMPLE))))
    middle, low = 1 << (bits - 1), int(sample.min())
    return {middle - 1: "gptq", middle: "gptq_v2"}.get(low) if low == sample.max() else None


def _given_version(module: Module) -> str:
    given = module.facts().zero_point
    if isinstance(given, str) and given in _VERSIONS:
        return given
    raise module.lacks(
        "its zero points are asymmetric, and no config gives the format: they may be stored less 1 "
        "(checkpoint_format gptq, the usual) or as they are (gptq_v2); put the model's config.json "
        "or quantize_config.json beside it, or",
        "*",
        zero_point="gptq",
    )
