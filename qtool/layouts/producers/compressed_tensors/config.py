"""What a compressed-tensors config says about each layer."""

import re
from typing import NamedTuple

from qtool.errors import QtoolError
from qtool.kernels.operands import Shape
from qtool.layouts.shared.declared import Declared, Patterns

_FORMATS = (
    *(f"{kind}-quantized" for kind in ("int", "float", "naive", "pack", "mxfp8")),
    *(f"{kind}-pack-quantized" for kind in ("nvfp4", "mxfp4")),
    "mixed-precision",
    "dense",
)
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")


class DeclaredScheme(NamedTuple):
    """The `weights` of one config group. None is "not said"."""

    bits: int | None = None
    type: str | None = None
    symmetric: bool | None = None
    strategy: str | None = None
    tile: Shape | None = None  # the blocks of a grouped or block strategy
    act_order: bool = False


class ConfigGroups:
    """The groups of a config, by target."""

    def __init__(self, declared: Declared) -> None:
        _refuse_unreadable(declared)
        self._named: dict[str, list[DeclaredScheme]] = {}
        patterns: dict[DeclaredScheme, list[str]] = {}
        groups = declared.section("config_groups")
        self._schemes: dict[DeclaredScheme, None] = {}
        for key, value in groups.values.items():
            # A list of targets under a preset's name says nothing that the tensors do not.
            group = Declared({}, "") if isinstance(value, list) else groups.section(key)
            _refuse_format(group)
            if not group.get("weights", dict):
                continue
            scheme = _scheme(group.section("weights"))
            self._schemes[scheme] = None
            for target in group.texts("targets"):
                if target.startswith("re:"):
                    patterns.setdefault(scheme, []).append(target[3:])
                else:
                    self._named.setdefault(target, []).append(scheme)
        self._patterns = {s: Patterns(texts, declared.source) for s, texts in patterns.items()}
        self._classes = [
            scheme
            for target, schemes in self._named.items()
            if target.isidentifier() and target[0].isupper()
            for scheme in schemes
        ]
        self._ignored = set(declared.texts("ignore"))
        ignored = sorted(name[3:] for name in self._ignored if name.startswith("re:"))
        self._ignored_patterns = Patterns(ignored, declared.source)
        version = re.match(r"(\d{1,9})\.(\d{1,9})", str(declared.values.get("version")))
        #: Whether codes stop short of the ends of words, as before 0.18; None if that is unknown.
        self.pads_words = (int(version[1]), int(version[2])) < (0, 18) if version else None

    def ignores(self, layer: str) -> bool:
        return layer in self._ignored or self._ignored_patterns.match(layer)

    def schemes(self, layer: str) -> list[DeclaredScheme]:
        """Those that may be the layer's, by name, else by pattern, else by class.

        Files do not record classes, and loaders rename layers, so the tensors have the last word.
        """
        return (
            self._named.get(layer)
            or [scheme for scheme, patterns in self._patterns.items() if patterns.match(layer)]
            or self._classes
            or list(self._schemes)
            or [DeclaredScheme()]
        )


def _scheme(weights: Declared) -> DeclaredScheme:
    strategy, size = weights.word("strategy"), weights.group_size()
    if strategy and strategy not in _STRATEGIES:
        raise weights.unsupported("strategy", ", ".join(_STRATEGIES))
    tile = None
    if strategy == "block":
        structure = weights.values.get("block_structure")
        if isinstance(structure, str) and re.fullmatch(r"[0-9]{1,9}x[0-9]{1,9}", structure):
            listed = {"block_structure": [int(size) for size in structure.split("x")]}
            weights = Declared(weights.values | listed, weights.source)
        tile = weights.counts("block_structure", 2)
    elif size and strategy not in ("tensor", "channel"):
        tile = (1, size)
    return DeclaredScheme(
        weights.count("num_bits"),
        weights.word("type") or None,
        weights.get("symmetric", bool),
        strategy or None,
        tile,
        weights.values.get("actorder") in ("group", "dynamic", True),
    )


def _refuse_unreadable(declared: Declared) -> None:
    _refuse_format(declared)
    sparsity = declared.section("sparsity_config")
    if sparsity.word("format") not in ("", "dense"):
        raise sparsity.unsupported("format", "only weights that are stored dense")
    if declared.values.get("transform_config"):
        raise QtoolError(
            "unsupported",
            f"{declared.source} has a transform_config: the weights are rotated, and decoded on "
            "their own they would not be the model's; use a release without transforms",
        )


def _refuse_format(declared: Declared) -> None:
    if declared.word("format") not in ("", *_FORMATS):
        raise declared.unsupported("format", ", ".join(_FORMATS))
