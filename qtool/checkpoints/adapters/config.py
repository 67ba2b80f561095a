"""`adapter_config.json`: what it says of the merge, and which of its options are refused."""

import math
import os
import re
import shlex
from typing import Any

from qtool.errors import QtoolError
from qtool.jsontext import Json
from qtool.storage.location import shown

#: The options that the merge obeys.
_OBEYED = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("fan_in_fan_out", "modules_to_save", "target_parameters", "ensure_weight_tying"),
    *("trainable_token_indices", "token_indices"),
}
#: The options that only training heeds, or whose whole effect shows in the adapter's tensors.
_HARMLESS = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type"),
    *("inference_mode", "lora_dropout", "eva_config", "runtime_config", "init_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("megatron_core", "qalora_group_size", "merge_weights"),
    *("modules_to_tie", "target_modules_to_tie"),
}
#: The ways to initialise an adapter that leave its base's weights alone.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
_ADVICE = "merge it with peft's merge_and_unload, and give qtool the result"


class AdapterConfig:
    """Making one refuses every kind of adapter, and every option, that qtool does not merge."""

    def __init__(self, document: Json, label: str) -> None:
        self._document, self.label = document, label
        self._refuse_unsupported()
        self.use_dora = bool(document.get("use_dora"))
        self.fan_in_fan_out = bool(document.get("fan_in_fan_out"))
        self.ensure_weight_tying = bool(document.get("ensure_weight_tying"))
        self.modules_to_save = self._names("modules_to_save")
        self.target_parameters = self._names("target_parameters")
        self.base_name = str(document.get("base_model_name_or_path") or "")
        #: The version of peft that saved it, as far as two numbers. Empty if it does not say.
        self.peft_version = tuple(
            map(int, re.findall(r"\d{1,9}", str(document.get("peft_version")))[:2])
        )
        self._ranks, self._alphas = self._patterns("rank_pattern"), self._patterns("alpha_pattern")

    def _refuse_unsupported(self) -> None:
        kind = self._document.get("peft_type")
        if str(kind).upper() not in ("LORA", "TRAINABLE_TOKENS"):
            message = f"its peft_type is {kind!r:.40}, and qtool merges only LORA; {_ADVICE}"
            raise QtoolError("unsupported", message, self.label)
        for key, value in self._document.items():
            if key == "init_lora_weights":
                is_merged = value in _PLAIN_STARTS
            elif key == "bias":
                is_merged = value in ("none", None)
            else:
                is_merged = not value or key in _OBEYED | _HARMLESS or key.startswith("unsloth")
            if not is_merged:
                message = f"qtool does not merge an adapter whose {key} is {value!r:.60}; {_ADVICE}"
                raise QtoolError("unsupported", message, self.label)

    def _damaged(self, key: str, expected: str, value: Any) -> QtoolError:
        return QtoolError("damaged", f"{key} must be {expected}, not {value!r:.60}", self.label)

    def _names(self, key: str) -> list[str]:
        names = self._document.get(key) or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise self._damaged(key, "a list of names", names)
        return names

    def _patterns(self, key: str) -> list[tuple[re.Pattern[str], Any]]:
        """Each key is a regular expression for the end of a name, from one of its dots on."""
        given = self._document.get(key) or {}
        try:
            return [(re.compile(rf"(.*\.)?({pattern})"), value) for pattern, value in given.items()]
        except (AttributeError, re.error):
            raise self._damaged(key, "an object with regular expressions as keys", given) from None

    def _setting(self, key: str, patterns: list[tuple[re.Pattern[str], Any]], name: str) -> float:
        own = (value for pattern, value in patterns if pattern.fullmatch(name))
        value = next(own, self._document.get(key, 8))  # peft's default for both r and lora_alpha
        if type(value) not in (int, float) or not abs(value) < 1e30 or (key == "r" and value < 1):
            raise self._damaged(f"{key} of '{name}'", "a number", value)
        return float(value)

    def rank(self, name: str) -> int:
        """`name` is that of the module, or of the parameter if it is in `target_parameters`."""
        return int(self._setting("r", self._ranks, name))

    def scale(self, name: str) -> float:
        """What the product of the two low-rank factors is multiplied by."""
        rank, alpha = self.rank(name), self._setting("lora_alpha", self._alphas, name)
        return alpha / (math.sqrt(rank) if self._document.get("use_rslora") else rank)

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.target_parameters)

    def saves_whole(self, module: str) -> bool:
        """Whether the module is in `modules_to_save`, and so was trained as a copy of its own."""
        return module.endswith(tuple(self.modules_to_save))

    def token_indices(self, module: str) -> list[int] | None:
        """The rows of a module that were trained one by one; None if none are listed for it."""
        key = "token_indices" if "token_indices" in self._document else "trainable_token_indices"
        indices = self._document.get(key)
        if isinstance(indices, dict):
            indices = next((own for name, own in indices.items() if module.endswith(name)), None)
        if indices is None or (isinstance(indices, list) and all(type(i) is int for i in indices)):
            return indices
        raise self._damaged(key, "a list of token ids", indices)

    @property
    def adapts_every_layer(self) -> bool:
        """Whether it targets modules by short names, which every layer has alike."""
        targets = self._document.get("target_modules")
        is_limited = self._document.get("layers_to_transform") not in (None, [])
        if is_limited or self._document.get("exclude_modules") or not isinstance(targets, list):
            return False
        return not re.search(r"(^|[. ])\d+\.", " ".join(map(str, targets + self.target_parameters)))


def suggested_base(document: Json) -> str:
    """What to give as `--base`, going by the name under which the trainer loaded the base."""
    name, revision = document.get("base_model_name_or_path"), document.get("revision")
    if not name or not isinstance(name, str):
        return "FOLDER"
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not os.path.isdir(name):
        name = f"hf://{name}@{revision}" if revision else f"hf://{name}"
    return shlex.quote(shown(name))
