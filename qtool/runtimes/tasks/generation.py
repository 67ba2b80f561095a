"""A language model's own writing, as a text to calibrate it on."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path

import torch
import transformers

from qtool.runtimes.streaming.loading import added_bos
from qtool.runtimes.streaming.session import fastest_dtype, translating_errors
from qtool.runtimes.tasks.base import Sequences
from qtool.runtimes.tasks.bundled_text import chat_openings
from qtool.runtimes.tasks.language import LanguageModel, sample

#: What the keys and values of the windows that are written side by side may take, in bytes.
_CACHE_BYTES = 1 << 30
#: Room for that cache, and for torch itself.
_RESERVED_BYTES = 2 * _CACHE_BYTES
_MOST_WINDOWS = 32
_UNWRITTEN = -1
#: Of every four windows, one starts as a document does, and for a chat model one as a conversation.
#: The others start with any token of the vocabulary.
_START_INTERVAL = 4
#: Writing goes a token at a time. On a processor, a larger model would take longer to write its
#: text than to be measured on it, by many minutes.
_MOST_VALUES_ON_CPU = 250_000_000


def can_write(model: LanguageModel) -> bool:
    """Whether the whole model fits in memory, and would write quickly enough."""
    device = model.session.device
    values = sum(map(math.prod, model.streamed.shapes.values()))
    if device.type == "cpu" and values > _MOST_VALUES_ON_CPU:
        return False
    needed: int = values * fastest_dtype(device).itemsize + _RESERVED_BYTES
    return needed <= _available_memory(device)


def _available_memory(device: torch.device) -> int:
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


def generate(model: LanguageModel, windows: int, length: int, random: torch.Generator) -> Sequences:
    """Windows of token ids, sampled from the model's own predictions.

    Left to start by itself a model keeps to a few subjects. A random first token also leads it
    into code, tables and other languages, in the shares that its vocabulary gives them.
    """
    tokenizer, tokens = model.tokenizer, torch.full((windows, length), _UNWRITTEN)
    bos = added_bos(tokenizer)
    words = min(model.vocabulary, len(tokenizer))
    tokens[:, int(bos is not None)] = torch.randint(words, (windows,), generator=random)
    if bos is not None:
        tokens[:, 0], tokens[::_START_INTERVAL, 1] = bos, _UNWRITTEN
    elif starts := [t for t in (tokenizer.bos_token_id, tokenizer.eos_token_id) if t is not None]:
        tokens[::_START_INTERVAL, 0] = min(starts[0], words - 1)
    for window, opening in zip(tokens[1::_START_INTERVAL], chat_openings(tokenizer), strict=False):
        prompt = tokenizer.encode(opening, add_special_tokens=False)[:length]
        model.require_known_tokens([prompt])
        window[: len(prompt)] = torch.tensor(prompt)
    dtype = fastest_dtype(model.session.device)
    with (
        model.streamed.holding_all(dtype),
        translating_errors("write a text (--text gives it one)", model.label),
    ):
        for batch in tokens.tensor_split(math.ceil(windows / _batch_size(model, length, dtype))):
            _fill_in(model, batch, random)
    written: Sequences = tokens.tolist()
    return written


def _batch_size(model: LanguageModel, length: int, dtype: torch.dtype) -> int:
    """How many windows to write side by side."""
    config = model.streamed.network.config.get_text_config()
    settings = config.to_dict()  # some settings differ by layer, and refuse to be read as one
    heads = settings.get("num_attention_heads") or 1
    cached_width = config.hidden_size * (settings.get("num_key_value_heads") or heads) / heads
    window_bytes = 2 * config.num_hidden_layers * cached_width * length * dtype.itemsize
    return max(1, min(_MOST_WINDOWS, int(_CACHE_BYTES / window_bytes)))


def _fill_in(model: LanguageModel, tokens: torch.Tensor, random: torch.Generator) -> None:
    """Fill in the tokens that are not written yet."""
    network = model.streamed.network

    def choose(written: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        column = tokens[:, written.shape[1]]
        column.copy_(torch.where(column == _UNWRITTEN, sample(logits, random).cpu(), column))
        model.session.advance(len(tokens))
        return logits.zero_().scatter_(1, column[:, None].to(logits.device), 1)

    network.generation_config = transformers.GenerationConfig(
        max_length=tokens.shape[1],
        # A cache that grows with each token leaves gigabytes of holes in the heap.
        cache_implementation="static" if network._can_compile_fullgraph else None,
        disable_compile=True,
        use_cache=True,
    )
    network.generate(tokens[:, :1].to(model.session.device), logits_processor=[choose])
