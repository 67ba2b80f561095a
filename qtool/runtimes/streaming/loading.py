"""From a checkpoint's config and side files to a network without weights, and its tokenizer.

transformers loads both by its own rules, but from copies in a temporary folder. The checkpoint
may be remote, may be saved in another encoding, and may hold code, which is never run.
"""

import copy
import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.errors import QtoolError
from qtool.models.config import rewritten
from qtool.models.side_files import SideFiles
from qtool.runtimes.streaming.session import translating_errors

_BINARY_VOCABULARIES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_TEXT_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json")
_TOKENIZER_SETTINGS = (
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def load_config(checkpoint: Checkpoint) -> Any:
    """The config of a model that transformers has built in, as if it were not quantized."""
    document, label = checkpoint.config, checkpoint.label
    model_type = document.get("model_type")
    if not isinstance(model_type, str):
        message = "this must be a model's folder, whose config.json has a model_type"
        raise QtoolError("usage", message, label)
    if model_type not in transformers.CONFIG_MAPPING:
        why = (
            "the model needs remote code (auto_map in config.json), which qtool never runs"
            if "auto_map" in document
            else "a later release may"
        )
        release = f"transformers {transformers.__version__}"
        message = f"{release} does not know the model type '{model_type}'; {why}"
        raise QtoolError("unsupported", message, label)
    plain = _without_kernels(rewritten(document, None))
    with TemporaryDirectory() as folder, translating_errors("read config.json", label):
        Path(folder, "config.json").write_text(json.dumps(plain), encoding="utf-8")
        return transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )


def _without_kernels(section: Any) -> Any:
    """A config may name a kernel for attention or experts, which transformers would download."""
    if not isinstance(section, dict):
        return section
    kept = (key for key in section if "_implementation" not in key)
    return {key: _without_kernels(section[key]) for key in kept}


def empty_network(auto_class: Any, config: Any, label: str) -> Any:
    """The float32 network, with the buffers that it computes, but parameters that hold nothing."""

    def on_meta(module: Any, name: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter:
        if parameter.is_meta:
            return parameter
        return torch.nn.Parameter(parameter.to("meta"), requires_grad=False)

    with (
        register_module_parameter_registration_hook(on_meta),
        translating_errors("build the model", label),
    ):
        return auto_class.from_config(
            copy.deepcopy(config),
            dtype=torch.float32,
            trust_remote_code=False,
            attn_implementation=None,
            experts_implementation="eager",
        ).eval()


def load_tokenizer(checkpoint: Checkpoint, config: Any) -> Any:
    files = _tokenizer_files(checkpoint.side_files) if checkpoint.side_files else {}
    if files.keys().isdisjoint(_BINARY_VOCABULARIES + _TEXT_VOCABULARIES):
        message = "there is no tokenizer here; copy the model's tokenizer.json into the folder"
        raise QtoolError("not_found", message, checkpoint.label)
    with TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        with translating_errors("load the tokenizer", checkpoint.label):
            return transformers.AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=False, local_files_only=True
            )


def _tokenizer_files(side_files: SideFiles) -> dict[str, bytes]:
    """Those that exist. Text is given as plain UTF-8, which is all that transformers reads."""
    files = {name: side_files.data(name) for name in _BINARY_VOCABULARIES}
    for name in _TEXT_VOCABULARIES + _TOKENIZER_SETTINGS:
        if (text := side_files.text(name)) is not None:
            files[name] = text.encode()
    return {name: data for name, data in files.items() if data is not None}


def added_bos(tokenizer: Any) -> int | None:
    """The token that the tokenizer puts before any text, if it does."""
    bos: int | None = tokenizer.bos_token_id
    return bos if tokenizer.encode("a")[:1] == [bos] else None
