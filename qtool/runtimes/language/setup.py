"""From a model's config and side files to a network without weights, and its tokenizer."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.errors import QtoolError
from qtool.models.config import rewritten

_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "tekken.json")
_TOKENIZER_FILES = (
    *_VOCABULARIES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)


@contextmanager
def session(device: str, threads: int) -> Iterator[torch.device]:
    """Set torch and transformers up for one command, and leave them as they were."""
    usable = _usable(device)
    before = torch.get_num_threads(), transformers.logging.get_verbosity()
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield usable
    except torch.OutOfMemoryError as error:
        raise QtoolError("memory", f"{device} is out of memory; try --device cpu") from error
    finally:
        torch.set_num_threads(before[0])
        transformers.logging.set_verbosity(before[1])


def _usable(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except Exception as error:  # each back end has its own way to say that it is absent
        message = f"--device '{name}' cannot be used ({_gist(error)}); try cpu, cuda or cuda:N"
        raise QtoolError("usage", message) from None
    return device


def quick_dtype(device: torch.device) -> torch.dtype:
    """Half the memory and twice the speed, except on processors that must emulate bfloat16."""
    abilities = torch.cpu.get_capabilities()
    fast = device.type != "cpu" or any(has for name, has in abilities.items() if "bf16" in name)
    return torch.bfloat16 if fast else torch.float32


@contextmanager
def refusals(what: str, place: str) -> Iterator[None]:
    """transformers meets a bad config or tokenizer with any exception at all."""
    try:
        yield
    except (QtoolError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        message = f"transformers cannot {what}: {_gist(error)}"
        raise QtoolError("unsupported", message, place) from error


def _gist(error: Exception) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__


def config_of(checkpoint: Checkpoint) -> Any:
    """The config of a causal language model that transformers has built in."""
    document, label = checkpoint.config, checkpoint.label
    kind = document.get("model_type")
    if not isinstance(kind, str):
        message = "this must be a language model's folder, whose config.json has a model_type"
        raise QtoolError("usage", message, label)
    if kind not in transformers.CONFIG_MAPPING:
        why = (
            "the model needs remote code (auto_map in config.json), which qtool never runs"
            if "auto_map" in document
            else "a later release may"
        )
        message = f"transformers {transformers.__version__} does not know the model type '{kind}'"
        raise QtoolError("unsupported", f"{message}; {why}", label)
    # A config may name an attention kernel, which transformers would fetch and run.
    plain = {k: v for k, v in rewritten(document, None).items() if "_implementation" not in k}
    with refusals("read config.json", label):
        config = transformers.CONFIG_MAPPING[kind].from_dict(plain)
        classes = [str(name) for name in config.architectures or ()]
    generates = not classes or any(name.endswith(_GENERATORS) for name in classes)
    known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    # BERT and its kin have a causal class too, but see the whole text unless `is_decoder`.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", True
    )
    if not (known and generates) or is_encoder or config.is_encoder_decoder:
        message = f"'{classes[0] if classes else kind}' is not a causal language model"
        raise QtoolError("unsupported", f"{message}; `qtool compare` judges any weights", label)
    return config


def empty_network(config: Any, label: str) -> Any:
    """The float32 network, with the buffers that it computes, but parameters that hold nothing."""

    def hollow(module: Any, name: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter:
        return parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), False)

    with register_module_parameter_registration_hook(hollow), refusals("build the model", label):
        return transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config),
            dtype=torch.float32,
            trust_remote_code=False,
            attn_implementation=None,
            experts_implementation="eager",
        ).eval()


def tokenizer_of(checkpoint: Checkpoint, config: Any) -> Any:
    """Loaded from copies, as the folder may be remote, and may hold code."""
    folder = checkpoint.folder
    names = [name for name in _TOKENIZER_FILES if folder and (folder / name).is_file()]
    if not folder or set(names).isdisjoint(_VOCABULARIES):
        message = "there is no tokenizer here; copy the model's tokenizer.json into the folder"
        raise QtoolError("not_found", message, checkpoint.label)
    with TemporaryDirectory() as copies:
        for name in names:
            Path(copies, name).write_bytes((folder / name).read_bytes())
        with refusals("load the tokenizer without remote code", checkpoint.label):
            return transformers.AutoTokenizer.from_pretrained(
                copies, config=config, trust_remote_code=False, local_files_only=True
            )


def added_bos(tokenizer: Any) -> int | None:
    """The token that it puts before any text, if it does."""
    bos: int | None = tokenizer.bos_token_id
    return bos if tokenizer.encode("a")[:1] == [bos] else None
