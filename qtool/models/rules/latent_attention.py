"""Multi-head latent attention (MLA), as DeepSeek-V2 introduced it.

Keys and values are made from one short latent vector. llama.cpp caches only that vector, as if it
were a single head. It multiplies each query by the matrix that would have made the keys, so that
matrix is stored transposed, and apart from the one for the values.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from qtool.jsontext import Json
from qtool.models.rules.architecture import Rules
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.decoder import Layer
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import Key, KeyRule, Setting
from qtool.models.rules.steps import (
    InterleaveHalves,
    Join,
    PerPart,
    Reshape,
    Split,
    Step,
    Transpose,
    folded,
)

QUERY_RANK = "attention.q_lora_rank"
_LATENT_RANK, _ROTATED = "attention.kv_lora_rank", "rope.dimension_count"
_KEY_SIZE, _VALUE_SIZE = "attention.key_length", "attention.value_length"
#: DeepSeek-V2's and V3's classes give the norms of the latent vectors this epsilon, always.
_LATENT_EPSILON = 1e-6
#: The largest `rms_norm_eps` of the published models, whose files all leave those norms as is.
_PUBLISHED_EPSILON = 1e-5
#: The indexer of sparse attention is a small attention that picks the keys for the real one.
INDEXER = (
    Key("attention.indexer.head_count", "index_n_heads"),
    Key("attention.indexer.key_length", "index_head_dim"),
    Key("attention.indexer.top_k", "index_topk"),
)


@dataclass(frozen=True)
class LatentSizes:
    heads: int
    query_rank: int  # 0 if one matrix makes the queries
    latent: int
    unrotated: int  # of each head's query and key
    rotated: int
    values: int  # of each head

    @classmethod
    def of(cls, config: ModelConfig) -> "LatentSizes":
        return cls(
            heads=config.heads,
            query_rank=config.count("q_lora_rank", 0, least=0),
            latent=config.count("kv_lora_rank"),
            unrotated=config.count("qk_nope_head_dim"),
            rotated=config.count("qk_rope_head_dim", least=0, most=1 << 16),
            values=config.count("v_head_dim"),
        )

    @property
    def keys(self) -> int:
        return self.unrotated + self.rotated


class LatentHeads(KeyRule):
    """The sizes of the latent vector and of the heads. Older files lack the keys ending in _mla."""

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        sizes = LatentSizes.of(config)
        header.put(_LATENT_RANK, sizes.latent)
        header.put(_KEY_SIZE, sizes.latent + sizes.rotated)
        header.put(_VALUE_SIZE, sizes.latent)
        header.put(f"{_KEY_SIZE}_mla", sizes.keys)
        header.put(f"{_VALUE_SIZE}_mla", sizes.values)
        header.put(_ROTATED, sizes.rotated)

    def read(self, header: HeaderReader, config: Json) -> None:
        def size(key: str, fallback: int) -> int:
            if key not in header:
                header.reject(f"the key {header.full_name(key)} is missing")
            name = key.replace(".", " ")
            return ModelConfig({name: header.get(key, fallback)}).count(name, least=0)

        usual = LatentSizes.of(ModelConfig(header.fallbacks))
        latent, rotated = size(_LATENT_RANK, usual.latent), size(_ROTATED, usual.rotated)
        cached = size(_KEY_SIZE, latent + rotated), size(_VALUE_SIZE, latent)
        keys, values = cached
        if f"{_KEY_SIZE}_mla" in header:
            keys, values = size(f"{_KEY_SIZE}_mla", 0), size(f"{_VALUE_SIZE}_mla", usual.values)
            if cached != (latent + rotated, latent):
                header.reject(
                    f"{header.full_name(_KEY_SIZE)} and value_length must be {latent + rotated} "
                    f"and {latent}, the sizes of the latent vector with and without its rope"
                )
        config |= {
            "num_key_value_heads": config.get("num_attention_heads"),
            "kv_lora_rank": latent,
            "qk_nope_head_dim": keys - rotated,
            "qk_rope_head_dim": rotated,
            "v_head_dim": values,
        }

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        for name in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"):
            yield Setting(name, config.count(name, least=0))


class CachedHeads(KeyRule):
    """The latent vector is cached as one head. Older files cache each head's keys and values."""

    _KEY = "attention.head_count_kv"

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        header.put(self._KEY, 1)

    def verify(self, header: HeaderReader, config: ModelConfig) -> None:
        expected = 1 if "attention.key_length_mla" in header else config.heads
        if header.get(self._KEY, config.heads) != expected:
            header.reject(f"{header.full_name(self._KEY)} must be {expected}")


def scale_for_epsilon(config: ModelConfig) -> float:
    """The factor that makes up for llama.cpp's use of `rms_norm_eps` in every norm."""
    epsilon = config.number("rms_norm_eps")
    return math.sqrt(epsilon / _LATENT_EPSILON) if epsilon > _PUBLISHED_EPSILON else 1


class LatentEpsilon(KeyRule):
    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        if _LATENT_EPSILON < (epsilon := config.number("rms_norm_eps")) <= _PUBLISHED_EPSILON:
            header.note_habit(
                f"llama.cpp gives the two norms inside the attention the config's epsilon of "
                f"{epsilon:g}; transformers gives them {_LATENT_EPSILON:g}"
            )


def latent_attention(layer: Layer, *, interleaves: bool = False, latent_scale: float = 1) -> Rules:
    """The tensors of `self_attn`.

    `interleaves` is for a checkpoint whose rope pairs halves, as llama.cpp's pairs neighbours.
    `latent_scale` multiplies the inputs of the two inner norms, which is as good as dividing their
    epsilon by its square.
    """
    width, sizes = layer.model.config.width, LatentSizes.of(layer.model.config)
    heads, latent, rank = sizes.heads, sizes.latent, sizes.query_rank
    query_steps = _interleaving_queries(sizes) if interleaves else ()
    if rank:
        yield layer.weight("self_attn.q_a_proj", "attn_q_a", (rank, width), *folded(latent_scale))
        yield layer.norm("self_attn.q_a_layernorm", "attn_q_a_norm", rank)
        shape = (heads * sizes.keys, rank)
        yield layer.weight("self_attn.q_b_proj", "attn_q_b", shape, *query_steps)
    else:
        yield layer.weight("self_attn.q_proj", "attn_q", (heads * sizes.keys, width), *query_steps)

    steps = _on_parts(
        (latent, folded(latent_scale)),
        (sizes.rotated, (InterleaveHalves(1),) if interleaves else ()),
    )
    shape = (latent + sizes.rotated, width)
    yield layer.weight("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa", shape, *steps)
    yield layer.norm("self_attn.kv_a_layernorm", "attn_kv_a_norm", latent)

    each_head = sizes.unrotated + sizes.values
    shape = (heads * each_head, latent)
    if layer.model.gguf_stores(layer.target("attn_kv_b.weight")):
        yield layer.weight("self_attn.kv_b_proj", "attn_kv_b", shape)
    else:
        yield layer.rule(
            {"self_attn.kv_b_proj.weight": shape},
            ("attn_k_b.weight", "attn_v_b.weight"),
            Reshape(shape, (heads, each_head, latent)),
            Split((sizes.unrotated, sizes.values), axis=1),
            PerPart((Transpose(),), ()),
        )
    yield layer.weight("self_attn.o_proj", "attn_output", (width, heads * sizes.values))


def _interleaving_queries(sizes: LatentSizes) -> tuple[Step, ...]:
    """Only the end of each head is rotated."""
    parts = (sizes.unrotated, sizes.rotated)
    return _on_parts(*zip(parts, ((), (InterleaveHalves(1),)), strict=True), times=sizes.heads)


def _on_parts(*parts: tuple[int, tuple[Step, ...]], times: int = 1) -> tuple[Step, ...]:
    """Give each run of rows its own steps. The runs, each a length and steps, repeat `times`."""
    lengths, steps = zip(*[part for part in parts if part[0]] * times, strict=True)
    return (Split(lengths), PerPart(*steps), Join(lengths)) if any(steps) else ()
