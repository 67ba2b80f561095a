"""Finding the base's tensor for a name in an adapter.

An adapter has the names of the model in memory. transformers renames many models as it loads them,
so the base's files may have others.
"""

import re
from collections.abc import Iterable

from qtool.jsontext import Json

#: Modules that only hold the model, and that differ between its classes and their versions.
_WRAPPERS = ("model", "language_model", "transformer", "backbone", "roberta", "_orig_mod", "module")
#: Other spellings in files, each with the one that transformers 5 uses in memory.
_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^vision_tower\.vision_model\.", "vision_tower."),
        (r"^embed_out\.", "lm_head."),
        (r"\.block_sparse_moe\.input_linear\.weight$", ".mlp.experts.gate_up_proj"),
        (r"\.block_sparse_moe\.output_linear\.weight$", ".mlp.experts.down_proj"),
        (r"\.router\.layer\.", ".router."),
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"(\.experts\.\d+)\.w1\.", r"\1.gate_proj."),
        (r"(\.experts\.\d+)\.w2\.", r"\1.down_proj."),
        (r"(\.experts\.\d+)\.w3\.", r"\1.up_proj."),
    )
]


class BaseNames:
    def __init__(self, names: Iterable[str], config: Json) -> None:
        self._names = dict.fromkeys(names)
        # Many models keep their layers in a module named after the model, such as `bert`.
        wrappers = "|".join(map(re.escape, (*_WRAPPERS, str(config.get("model_type")))))
        self._wrappers = re.compile(rf"^(({wrappers})\.)+")
        self._by_spelling: dict[str, list[str]] = {}
        for name in self._names:
            self._by_spelling.setdefault(self.plain_spelling(name), []).append(name)

    def plain_spelling(self, name: str) -> str:
        name = self._wrappers.sub("", name)
        for pattern, replacement in _SPELLINGS:
            name = pattern.sub(replacement, name)
        return name

    def find(self, name: str) -> str | None:
        """The base's name for a parameter. None if it has none, or more than one that could be."""
        if name in self._names:
            return name
        found = self._by_spelling.get(self.plain_spelling(name), [])
        return found[0] if len(found) == 1 else None
