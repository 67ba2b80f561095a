"""How a sentence-transformers folder turns its network's hidden states into one vector.

`modules.json` lists the steps: the network, a pooling, perhaps dense layers, and normalizing.
"""

import json
from typing import Any, NamedTuple

from qtool.errors import QtoolError
from qtool.jsontext import Json
from qtool.models.side_files import SideFiles

#: Older releases have a flag for each pooling mode. Their vectors are joined in this order.
POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class DenseLayer(NamedTuple):
    """A linear layer after the pooling. Its folder holds `linear.weight` and `linear.bias`."""

    position: int  # in `modules.json`
    folder: str
    activation: str  # the name of a class in torch.nn, such as Identity or Tanh
    inputs: int
    outputs: int
    after_normalizing: bool = False

    @property
    def module(self) -> str:
        """What GGUF calls the layer."""
        return f"dense_{self.position}"

    @property
    def weight(self) -> str:
        return f"{self.module}.weight"


class SentencePipeline(NamedTuple):
    pooling: tuple[str, ...]  # one mode, as a rule
    dense_layers: tuple[DenseLayer, ...]
    normalizes: bool
    max_tokens: int | None
    lower_case: bool


def sentence_pipeline(files: SideFiles) -> SentencePipeline | None:
    """The steps that the folder lists; None if it is not a sentence-transformers model."""
    place = files.label("modules.json")
    if (listed := files.data("modules.json")) is None:
        return None
    pooling: tuple[str, ...] = ()
    dense_layers, normalizes = [], False
    for position, (kind, folder) in enumerate(_modules(listed, place)):
        if kind == "Transformer" and position == 0 and not folder:
            continue
        if kind == "Pooling" and position == 1:
            pooling = _pooling_modes(_config_in(files, folder), place)
        elif kind == "Dense" and pooling:
            config = _config_in(files, folder)
            layer = DenseLayer(
                position=position,
                folder=folder,
                activation=_activation(config, place),
                inputs=_width(config, "in_features", place),
                outputs=_width(config, "out_features", place),
                after_normalizing=normalizes,
            )
            dense_layers.append(layer)
            normalizes = False
        elif kind == "Normalize" and pooling:
            normalizes = True
        else:
            known = "a Transformer in the folder itself, then Pooling, Dense and Normalize"
            message = f"module {position} is {kind!r:.60}, and qtool knows only {known}"
            raise QtoolError("unsupported", message, place)
    if not pooling:
        raise QtoolError("unsupported", "it has no Pooling module, so gives no embedding", place)
    settings = files.json("sentence_bert_config.json")
    max_tokens = settings.get("max_seq_length")
    return SentencePipeline(
        pooling=pooling,
        dense_layers=tuple(dense_layers),
        normalizes=normalizes,
        max_tokens=max_tokens if type(max_tokens) is int and max_tokens > 0 else None,
        lower_case=settings.get("do_lower_case") is True,
    )


def _modules(listed: bytes, place: str) -> list[tuple[str, str]]:
    """The class and the subfolder of each step."""
    try:
        modules = [
            (m["type"].rpartition(".")[2], m["path"].strip("./")) for m in json.loads(listed)
        ]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        message = "it must be a JSON list of objects with a `type` and a `path`"
        raise QtoolError("damaged", message, place) from None
    for _, folder in modules:
        if any(separator in folder for separator in "/\\:"):
            raise QtoolError("damaged", f"the path {folder!r:.60} is no plain subfolder", place)
    return modules


def _config_in(files: SideFiles, folder: str) -> Json:
    name = f"{folder}/config.json"
    if not (config := files.json(name)):
        message = "modules.json needs this file; copy the model's subfolders too"
        raise QtoolError("not_found", message, files.label(name))
    return config


def _pooling_modes(config: Json, place: str) -> tuple[str, ...]:
    flagged = [mode for flag, mode in POOLING_FLAGS.items() if config.get(flag)]
    stated: Any = config.get("pooling_mode") or flagged or "mean"
    modes = tuple(stated) if isinstance(stated, list) else (stated,)
    if unknown := [mode for mode in modes if mode not in POOLING_FLAGS.values()]:
        raise QtoolError("unsupported", f"the pooling mode {unknown[0]!r:.60} is unknown", place)
    return modes


def _width(config: Json, key: str, place: str) -> int:
    if type(width := config.get(key)) is not int or not 0 < width < 1 << 31:
        raise QtoolError("damaged", f"a Dense module's {key} is {width!r:.40}", place)
    return width


def _activation(config: Json, place: str) -> str:
    reads_tokens = config.get("module_input_name", "sentence_embedding") != "sentence_embedding"
    if reads_tokens or config.get("use_residual"):
        message = "a Dense module has `use_residual` or `module_input_name`, which qtool lacks"
        raise QtoolError("unsupported", message, place)
    return str(config.get("activation_function", "Tanh")).rpartition(".")[2]
