"""What GPTQ and AWQ share: the names `qweight`, `qzeros` and `scales`, and their settings."""

import re
from typing import NamedTuple

from qtool.arrays.boxes import MAX_VALUES
from qtool.errors import QtoolError
from qtool.layouts.inventory import Inventory
from qtool.layouts.shared import strays
from qtool.layouts.shared.assembly import likely_block
from qtool.layouts.shared.declared import Declared
from qtool.layouts.shared.modules import Module, modules_with

#: AutoRound's packings, in the words of GPTQ's `checkpoint_format`.
_PACKINGS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:auto_awq": "awq",
}
_FAMILIES = {"gptq": "gptq", "awq": "awq", "awq_marlin": "awq"}


class BitsAndGroups(NamedTuple):
    bits: int | None
    group_size: int | None

    def __str__(self) -> str:
        size = -1 if self.group_size == MAX_VALUES else self.group_size
        facts = (("bits", self.bits), ("group_size", size))
        return " and ".join(f"{key} {value}" for key, value in facts if value)


def auto_round_packing(config: Declared) -> str:
    packing = config.word("packing_format") or config.word("backend")
    if found := _PACKINGS.get(packing) or _PACKINGS.get(f"auto_round:{packing}"):
        return found
    raise config.unsupported("packing_format", ", ".join(_PACKINGS))


def declared_family(inventory: Inventory) -> str:
    """'gptq' or 'awq' if the config is one of theirs. Early ones have no `quant_method`."""
    config = Declared(inventory.quantization, inventory.declarer)
    if inventory.method == "auto-round":
        return auto_round_packing(config).removesuffix("_v2")
    if inventory.method:
        return _FAMILIES.get(inventory.method, "")
    if "w_bit" in config.values or "zero_point" in config.values:
        return "awq"
    # MLX's config has `bits` too.
    return "gptq" if "bits" in config.values and modules_with(inventory, "qweight") else ""


def modules_of(inventory: Inventory, family: str) -> list[Module]:
    """The layers of one family. The config decides, and failing that the shapes."""
    declared = declared_family(inventory)
    if declared != family and (declared or inventory.method):
        return []
    return [
        module
        for module in modules_with(inventory, "qweight", "qzeros")
        if declared or (module.has("qzeros", "scales") and _family(module) == family)
    ]


def _family(module: Module) -> str:
    codes, scales = module.get("qweight"), module.get("scales")
    is_awq = codes and scales and scales.shape[1:] == tuple(8 * n for n in codes.shape[1:])
    return "awq" if is_awq else "gptq"


class Widths:
    """The width and group size that a config gives, with its exceptions for some layers."""

    def __init__(self, inventory: Inventory, config: Declared) -> None:
        base = BitsAndGroups(
            config.count("bits") or config.count("w_bit"),
            config.group_size() or config.group_size("q_group_size"),
        )
        self._named: dict[str, BitsAndGroups] = {}
        self._others = {base: None}
        for key in ("dynamic", "extra_config"):
            overrides = config.section(key)
            for target in overrides.values:
                if not target.startswith("-:"):
                    override = overrides.section(target)
                    self._named[target] = setting = BitsAndGroups(
                        override.count("bits") or base.bits,
                        override.group_size() or base.group_size,
                    )
                    # Matching every pattern against every layer is quadratic, and the tensors
                    # can tell which of the few distinct settings is theirs.
                    self._others[setting] = None
        exact = [
            target
            for target in config.section("extra_config").values
            if re.fullmatch(r"[\w.]+", target) and (self._named[target].bits or 0) < 16
        ]
        strays.warn(inventory, strays.unmatched(inventory, exact), config.source)

    def group_sizes(self, module: Module, bits: int, columns: int, groups: int) -> list[int]:
        """The declared group sizes that fit the tensors; none if the config gives none."""
        named = self._named.get(module.name)
        declared = [named] if named else list(self._others)
        fitting = [
            setting.group_size
            for setting in declared
            if setting.bits in (None, bits)
            and (setting.group_size is None or -(-columns // setting.group_size) == groups)
        ]
        if not fitting:
            found = f"it has {bits}-bit codes, and {columns} columns in {groups} groups"
            raise module.disagrees(str(declared[0]), found)
        return sorted({min(size, columns) for size in fitting if size})


def group_size(module: Module, declared: list[int], columns: int, groups: int) -> int:
    """The one size that was declared, given, or that is a power of two and divides the rows."""
    if len(declared) == 1:
        return declared[0]
    likely = likely_block(columns, groups)
    if groups == 1 or (not declared and likely * groups == columns and likely.bit_count() == 1):
        return likely
    given = module.facts().group_size
    if given is None:
        reason = f"no config says how {columns} columns form {groups} groups; find their size and"
        raise module.lacks(reason, "*", group_size=likely)
    if -(-columns // given) != groups:
        raise QtoolError("usage", f"{columns} columns do not form {groups} groups of {given}")
    return given
