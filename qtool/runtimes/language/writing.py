"""A model's own writing, as a text to calibrate it on."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from qtool.errors import QtoolError
from qtool.kernels.operands import Data
from qtool.runtimes.language.model import Model
from qtool.runtimes.language.setup import added_bos, quick_dtype, refusals

#: What the keys and values of the windows that are written side by side may take, in bytes.
_CACHE = 1 << 30
_MOST_WINDOWS = 32
#: One window in so many starts as a document does; the others with any token of the vocabulary.
_FRESH = 4


def require_memory(model: Model) -> None:
    device = model.context.device
    needed = sum(map(math.prod, model.shapes.values())) * quick_dtype(device).itemsize + _CACHE
    if needed > (room := _memory(device)):
        message = (
            f"to write its own text the whole model must be in memory, which takes "
            f"{needed / 1e9:.1f} GB, and {device} has {room / 1e9:.1f} GB; "
            "with --text it runs a layer at a time"
        )
        raise QtoolError("memory", message, model.label)


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0])
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    with suppress(OSError, ValueError):  # a container's limit
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limit for limit in limits if limit > 0)


def write(model: Model, tokenizer: Any, windows: int, length: int, random: torch.Generator) -> Data:
    """Token numbers `[windows, length]`, sampled from the model's own predictions.

    Left to start by itself a model keeps to a few subjects. A random first token also leads it
    into code, tables and other languages, in the shares that its vocabulary gives them.
    """
    tokens = torch.full((windows, length), -1)
    bos = added_bos(tokenizer)
    words = min(model.vocabulary, len(tokenizer))
    tokens[:, int(bos is not None)] = torch.randint(words, (windows,), generator=random)
    if bos is not None:
        tokens[:, 0], tokens[::_FRESH, 1] = bos, -1
    elif starts := [t for t in (tokenizer.bos_token_id, tokenizer.eos_token_id) if t is not None]:
        tokens[::_FRESH, 0] = min(starts[0], words - 1)
    dtype = quick_dtype(model.context.device)
    with model.whole(dtype), refusals("write a text (--text gives it one)", model.label):
        for batch in tokens.tensor_split(-(-windows // _side_by_side(model, length, dtype))):
            _continue(model, batch, random)
    return np.asarray(tokens)


def _side_by_side(model: Model, length: int, dtype: torch.dtype) -> int:
    config = model.network.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    share = (getattr(config, "num_key_value_heads", None) or heads) / heads
    window = 2 * config.num_hidden_layers * config.hidden_size * share * length * dtype.itemsize
    return max(1, min(_MOST_WINDOWS, int(_CACHE / window)))


def _continue(model: Model, tokens: torch.Tensor, random: torch.Generator) -> None:
    """Fill in the tokens that are negative."""
    network = model.network

    def choose(written: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        column = tokens[:, written.shape[1]]
        column.copy_(torch.where(column < 0, sample(logits, random).cpu(), column))
        model.context.advance(len(tokens))
        return logits.zero_().scatter_(1, column[:, None].to(logits.device), 1)

    network.generation_config = transformers.GenerationConfig(
        max_length=tokens.shape[1],
        # A cache that grows with each token leaves gigabytes of holes in the heap.
        cache_implementation="static" if network._can_compile_fullgraph else None,
        disable_compile=True,
        use_cache=True,
    )
    network.generate(tokens[:, :1].to(model.context.device), logits_processor=[choose])


def sample(logits: torch.Tensor, random: torch.Generator) -> torch.Tensor:
    """One token for each row. `torch.multinomial` draws a number for every entry, and is slow."""
    totals = logits.softmax(-1, dtype=torch.float32).cumsum_(-1)
    levels = torch.rand((len(logits), 1), generator=random).to(logits.device) * totals[:, -1:]
    return torch.searchsorted(totals, levels)[:, 0].clamp_(max=logits.shape[1] - 1)
