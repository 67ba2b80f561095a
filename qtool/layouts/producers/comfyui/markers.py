"""What ComfyUI's files say of a layer: in a tensor beside it, in the header, or in both."""

from collections import Counter

from qtool.errors import QtoolError
from qtool.jsontext import Json, parse_object
from qtool.kernels.dtypes import FLOATS
from qtool.layouts.inventory import Inventory
from qtool.layouts.shared.declared import Declared
from qtool.layouts.shared.modules import Module

_HEADER_KEY = "_quantization_metadata"
_FORMATS = ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise", "nvfp4", "mxfp8")
_OPTIONS = (
    *("format", "group_size", "orig_dtype", "orig_shape", "convrot", "convrot_groupsize"),
    "full_precision_matrix_mult",  # only chooses a kernel
    "per_row",  # as the scale's shape tells
)


class HeaderEntries:
    """The header's entries by the name of their module, and the keys that name none."""

    source = f"the header entry '{_HEADER_KEY}'"

    def __init__(self, inventory: Inventory) -> None:
        listed: Json = {}
        for text in {contents.metadata.get(_HEADER_KEY) for contents in inventory.files} - {None}:
            document = Declared(parse_object(text or "", self.source), self.source)
            listed |= document.section("layers").values
        modules = (
            {n.rpartition(".")[0] for n in (*inventory.origin, *inventory.absent)}
            if listed
            else set()
        )
        self.entries = {key: value for key, value in listed.items() if key in modules}
        short = listed.keys() - modules
        prefix = _shared_prefix(inventory, short, modules - listed.keys())
        self.entries |= {
            prefix + key: listed[key] for key in sorted(short) if prefix + key in modules
        }
        self.unmatched = [key for key in listed if key in short and prefix + key not in modules]


def _shared_prefix(inventory: Inventory, keys: set[str], modules: set[str]) -> str:
    """The one under which most keys name a quantized layer; '' if there is a tie."""
    counts = Counter(
        module[: at + 1]
        for module in (modules if keys else ())
        if f"{module}.weight_scale" in inventory.origin
        or Module(inventory, f"{module}.").dtype("weight") not in (None, *FLOATS)
        for at, character in enumerate(module)
        if character == "." and module[at + 1 :] in keys
    )
    best = counts.most_common(2)
    return best[0][0] if best and [count for _, count in best].count(best[0][1]) == 1 else ""


def marker_of(module: Module, header: HeaderEntries) -> Declared:
    """All that is said of a layer, refused unless it is consistent and can be followed."""
    found = []
    if module.has("comfy_quant"):
        found.append(Declared(module.marker("comfy_quant"), "its 'comfy_quant'"))
    if module.name in header.entries:
        found.append(Declared(header.entries, header.source).section(module.name))
    marker = Declared({}, found[0].source)
    for source in (*found, *(each.section("params") for each in found)):
        for key, value in source.values.items():
            if key != "params" and marker.values.setdefault(key, value) != value:
                both = f"{marker.values[key]!r:.60} and {value!r:.60}"
                raise QtoolError("ambiguous", f"its markers give {key!r:.60} as both {both}")
    if marker.word("format") not in _FORMATS:
        raise marker.unsupported("format", ", ".join(_FORMATS))
    if marker.values.get("convrot"):
        raise QtoolError(
            "unsupported",
            "its marker has convrot: its columns were rotated before it was quantized, and qtool "
            "does not rotate them back; use a release without convrot",
        )
    if unknown := [key for key in marker.values if key not in _OPTIONS]:
        raise marker.unsupported(unknown[0], "no option that may change the values")
    return marker
