"""MLX: a bit stream per row, with a scale and an added offset per group, or microscaled floats."""

from qtool.arrays import Array, unpack
from qtool.errors import QtoolError
from qtool.jsontext import Json
from qtool.kernels.dtypes import FLOATS
from qtool.layouts.inventory import Decoded, Inventory
from qtool.layouts.shared import assembly, strays
from qtool.layouts.shared.declared import Declared
from qtool.layouts.shared.modules import Module, modules_with
from qtool.schemes.blocking import in_groups
from qtool.schemes.scaled import Scaled
from qtool.schemes.types import TYPES

WIDTHS = (2, 3, 4, 5, 6, 8)
#: The bits and the group size of each mode besides `affine`.
FLOAT_MODES = {"mxfp4": (4, 32), "mxfp8": (8, 32), "nvfp4": (4, 16)}
_PARTS = ("weight", "scales", "biases")
_FORMULA_KEYS = ("mode", "bits", "group_size")
#: How a module's name begins in the tensors, and how mlx-vlm also lets it begin in the config.
_SPELLINGS = (
    ("", ""),
    ("language_model.model.", "model.language_model."),
    ("language_model.model.", "model."),
    ("language_model.lm_head", "lm_head"),
)


def claim(inventory: Inventory) -> None:
    own = inventory.config.get("quantization")
    values = own if isinstance(own, dict) else {} if inventory.method else inventory.quantization
    config = Declared(values, inventory.declarer)
    modules = [
        m for m in modules_with(inventory, "scales", "biases") if m.dtype("weight") == "uint32"
    ]
    overrides = {key: value for key, value in values.items() if isinstance(value, dict)}
    layers = (
        {name.rpartition(".")[0] for name in (*inventory.origin, *inventory.absent)}
        if overrides
        else ()
    )
    matched = {key for layer in layers for key in _spellings(layer)}
    unmatched = [key for key in overrides if key not in matched] if modules else []
    differing = [key for key in unmatched if _formula(overrides[key]) != _formula(values)]
    doubted = False
    for module in modules:
        key = next((key for key in _spellings(module.name) if key in overrides), None)
        settings, doubts = (config, differing) if key is None else (config.section(key), [])
        module.claim("mlx", _PARTS, _build, settings, doubts)
        doubted |= bool(doubts)
    if not doubted:
        strays.warn(inventory, unmatched, config.source)


def _spellings(layer: str) -> list[str]:
    return [key + layer.removeprefix(own) for own, key in _SPELLINGS if layer.startswith(own)]


def _formula(settings: Json) -> list[object]:
    return [settings.get("mode") or "affine", settings.get("bits"), settings.get("group_size")]


def _build(module: Module, settings: Declared, unmatched: list[str]) -> Decoded:
    return strays.vouched_for(module, decode(module, settings, _PARTS), unmatched, settings.source)


def decode(module: Module, settings: Declared, parts: tuple[str, str, str]) -> Decoded:
    """`parts` name the words, the scales and the offsets."""
    mode = settings.word("mode")
    if mode not in ("", "affine", *FLOAT_MODES):
        raise settings.unsupported("mode", ", ".join(["affine", *FLOAT_MODES]))
    if settings.values.get("global_scale"):
        raise settings.unsupported("global_scale", "MLX without that further factor")
    words, scales = module.need(parts[0], ("uint32",)), module.need(parts[1], (*FLOATS, "uint8"))
    rows_match = words.shape and scales.shape and words.shape[:-1] == scales.shape[:-1]
    if not rows_match or 32 * words.shape[-1] % scales.shape[-1]:
        found = f"words of shape {list(words.shape)} and scales of shape {list(scales.shape)}"
        raise QtoolError("bad_scale", f"it has {found}, which do not go together")
    group_bits = 32 * words.shape[-1] // scales.shape[-1]
    if scales.dtype == "uint8":
        if module.has(parts[2]):
            raise QtoolError("unsupported", "its scales are bytes, but it has offsets too")
        return _microscaled(module, settings, words, scales, group_bits)
    if mode in FLOAT_MODES:
        found = f"its scales are {scales.dtype}, as in mode affine"
        raise module.disagrees(f"mode {mode}", found, settings.source)
    bits = _affine_bits(module, settings, group_bits)
    codes = unpack(words, bits, 32 * words.shape[-1] // bits)
    bias = module.need(parts[2], FLOATS, scales.shape)
    blocks = in_groups(codes.shape, group_bits // bits)
    return Decoded(Scaled(codes, f"uint{bits}", scales, blocks, bias=bias), f"uint{bits}")


def _microscaled(
    module: Module, settings: Declared, words: Array, scales: Array, group_bits: int
) -> Decoded:
    """The three modes differ in the bits of a group, so the shapes tell them apart."""
    for mode, (bits, size) in FLOAT_MODES.items():
        if bits * size == group_bits:
            declared = (settings.word("mode"), settings.count("bits"), settings.count("group_size"))
            if any(d and d != f for d, f in zip(declared, (mode, bits, size), strict=True)):
                raise module.disagrees(
                    _describe(settings), f"it is stored as {mode}", settings.source
                )
            codes = unpack(words, bits, 32 * words.shape[-1] // bits)
            return assembly.microscaled(mode, codes, scales)
    raise QtoolError("unsupported", f"its scales are bytes, but it is not {', '.join(FLOAT_MODES)}")


def _affine_bits(module: Module, settings: Declared, group_bits: int) -> int:
    """The shapes fix only the product of the width and the group size."""
    bits, size = settings.count("bits"), settings.count("group_size")
    if declared := bool(bits or size):
        if bits not in (None, *WIDTHS):
            raise settings.unsupported("bits", "MLX of 2 to 6 bits, and of 8")
    else:
        facts = module.facts()
        bits, size = TYPES[facts.type].bits if facts.type in TYPES else None, facts.group_size
    options = {b: group_bits // b for b in WIDTHS if not group_bits % b}
    fitting = [b for b, g in options.items() if (bits or b) == b and (size or g) == g]
    if (bits or size) and fitting:
        return fitting[0]
    usual = {g: b for g in (64, 32, 128) for b in options if options[b] == g}
    choices = ", or ".join(f"{b} bits in groups of {g}" for g, b in usual.items())
    found = f"its shapes fit {choices}" if usual else f"it has groups of {group_bits} bits"
    if declared:
        raise module.disagrees(_describe(settings), found, settings.source)
    given = "--params does not fit it" if bits or size else "no config gives its group size"
    example = next(iter(usual or options.values()), 64)
    raise module.lacks(f"{given}, and {found}; find out which and", "*", group_size=example)


def _describe(settings: Declared) -> str:
    return ", ".join(
        f"{key} {settings.values[key]}" for key in _FORMULA_KEYS if settings.values.get(key)
    )
