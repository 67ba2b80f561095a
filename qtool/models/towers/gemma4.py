"""Gemma 4's towers: an encoder for images of any shape, and a "unified" one with no encoder."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qtool.jsontext import Json
from qtool.kernels.operands import Data, Shape
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.decoder import GELUS
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import (
    FixedSetting,
    Key,
    KeyRule,
    TensorSwitch,
    set_setting,
)
from qtool.models.rules.steps import Arithmetic, Permute, Reshape
from qtool.models.rules.tensors import TensorRule
from qtool.models.rules.tower import IMAGE_PROCESSOR, TEXT, VISION, VISION_TYPE_KEY, Block, Tower
from qtool.models.rules.tower_keys import (
    CHANNELS,
    ENCODER,
    EPSILON_KEY,
    PATCH_SIZE,
    TEXT_WIDTH,
    FixedKeys,
    FixedRope,
    PixelScaling,
    TensorLength,
)

_POOLING = Key(
    "vision.projector.scale_factor", f"{VISION}.pooling_kernel_size", default=3, omits_default=True
)
_SHARED_KEYS = (
    TEXT_WIDTH,
    PATCH_SIZE,
    _POOLING,
    Key(EPSILON_KEY, f"{VISION}.rms_norm_eps", float),
    PixelScaling(),
    # llama.cpp insists on a size, which it does not use. Only b9222 reads the activation.
    FixedKeys({"vision.image_size": 224, "use_gelu": True}),
)
_SHARED_DEFAULTS = {"patch_size": 16, "pooling_kernel_size": 3, "rms_norm_eps": 1e-6}
_POSITIONS = "v.position_embd.weight"
_CLAMPS = ("input_min", "input_max", "output_min", "output_max")


@dataclass(frozen=True)
class _FiniteBound(Arithmetic):
    """A clamp at infinity does nothing, and so does one at the largest float32."""

    def compute(self, values: Data, inverse: bool) -> Data:
        largest = np.finfo(np.float32).max
        if inverse:
            return np.where(np.abs(values) == largest, values * 2, values)
        return np.clip(values, -largest, largest)


@dataclass(frozen=True)
class _ImageAttention(KeyRule):
    """Whether an image's tokens see each other. llama.cpp goes by the width of the model."""

    causal_widths: tuple[int, ...]
    _SETTING = f"{TEXT}.use_bidirectional_attention"

    def _assumed(self, config: ModelConfig) -> str | None:
        return None if config.count(TEXT_WIDTH.setting) in self.causal_widths else "vision"

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        if config.get(self._SETTING) != (assumed := self._assumed(config)):
            header.note_habit(
                f"llama.cpp attends {'both ways' if assumed else 'causally'} within an image for a "
                "model of this width, whatever use_bidirectional_attention says"
            )

    def read(self, header: HeaderReader, config: Json) -> None:
        set_setting(config, self._SETTING, self._assumed(ModelConfig(config)))


class _PlainHeads(KeyRule):
    """b9222 has no keys for the size of the encoder's heads, or for grouping them."""

    def _usual(self, config: ModelConfig) -> dict[str, int]:
        encoder = ModelConfig(config.part(VISION))
        return {"num_key_value_heads": encoder.heads, "head_dim": encoder.width // encoder.heads}

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        for name, usual in self._usual(config).items():
            if (stated := config.count(f"{VISION}.{name}")) != usual:
                header.refuse(
                    f"{name} of {VISION} in config.json is {stated}, but llama.cpp takes {usual}"
                )

    def read(self, header: HeaderReader, config: Json) -> None:
        config[VISION] |= self._usual(ModelConfig(config))


class _Gemma4Processing(Tower):
    """What the two towers share."""

    type_key = VISION_TYPE_KEY
    named_tokens = {
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "image_token": "<|image|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
        "audio_token": "<|audio|>",
    }
    token_settings = {
        "eoa_token_index" if name == "eoa_token" else f"{name}_id": text
        for name, text in (named_tokens | {"video_token": "<|video|>"}).items()
    }

    def _projection(self, inputs: int) -> Iterator[TensorRule]:
        embedder, shape = Block("model.embed_vision", "mm"), (self.text_width, inputs)
        return embedder.layer("embedding_projection", "input_projection", shape)

    def processor_files(self) -> dict[str, Json]:
        """The processor insists on parts for sound and video too, which keep their defaults."""
        (images,) = super().processor_files().values()
        sizes = {
            name: self.config.count(f"{VISION}.{name}")
            for name in ("patch_size", "pooling_kernel_size")
        }
        family = self.processor_class.removesuffix("Processor")
        processor = {
            "processor_class": self.processor_class,
            IMAGE_PROCESSOR: images | sizes,
            "video_processor": {"video_processor_type": f"{family}VideoProcessor"} | sizes,
            "feature_extractor": {"feature_extractor_type": f"{family}AudioFeatureExtractor"},
        }
        return {"processor_config.json": processor}


def _channels_first(side: int, axis: int) -> Permute:
    """transformers lists a patch pixel by pixel, and llama.cpp channel by channel."""
    return Permute(groups=side * side, parts=(1,) * CHANNELS, axis=axis)


class Gemma4Tower(_Gemma4Processing):
    name = "gemma4v"
    defaults = {
        VISION: _SHARED_DEFAULTS
        | {
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_hidden_layers": 16,
            "num_attention_heads": 12,
            "num_key_value_heads": 12,
            "head_dim": 64,
            "hidden_activation": "gelu_pytorch_tanh",
            "position_embedding_size": 10240,
        },
        IMAGE_PROCESSOR: {"do_normalize": False},
    }
    key_rules = (
        *_SHARED_KEYS,
        *ENCODER,
        _PlainHeads(),
        FixedRope(100.0),
        FixedSetting(f"{VISION}.hidden_activation", *GELUS),
        TensorLength(f"{VISION}.position_embedding_size", _POSITIONS, axis=1),
        TensorSwitch(f"{VISION}.use_clipped_linears", "v.blk.0.attn_q.input_max"),
        TensorSwitch(f"{VISION}.standardize", "v.std_bias"),
        _ImageAttention(causal_widths=(1536, 2560)),
    )
    modules = ("model.vision_tower", "model.embed_vision")
    model_type = "gemma4_vision"
    processor_class, image_processor_class = "Gemma4Processor", "Gemma4ImageProcessor"

    def tensor_rules(self) -> Iterator[TensorRule]:
        width, side = self.width, self.config.count(PATCH_SIZE.setting)
        tower, flat = Block("model.vision_tower", "v"), (width, side * side * CHANNELS)
        as_convolution = _channels_first(side, axis=1), Reshape(flat, (width, CHANNELS, side, side))
        yield from tower.layer("patch_embedder.input_proj", "patch_embd", flat, *as_convolution)
        positions = (2, self.config.count(f"{VISION}.position_embedding_size"), width)
        yield tower.tensor(
            "patch_embedder.position_embedding_table", "position_embd.weight", positions
        )
        for block in self.blocks("model.vision_tower.encoder.layers"):
            yield from self._block_rules(block)
        if self.config.get(f"{VISION}.standardize"):
            yield from (tower.tensor(name, name, (width,)) for name in ("std_bias", "std_scale"))
        yield from self._projection(width)

    def _block_rules(self, block: Block) -> Iterator[TensorRule]:
        encoder = ModelConfig(self.config.part(VISION))
        width, inner = encoder.width, encoder.count("intermediate_size")
        for module, target in (
            ("input_layernorm", "ln1"),
            ("post_attention_layernorm", "attn_post_norm"),
            ("pre_feedforward_layernorm", "ln2"),
            ("post_feedforward_layernorm", "ffn_post_norm"),
        ):
            yield from block.layer(module, target, (width,))
        for part in "qk":
            shape = (encoder.head_dim,)
            yield from block.layer(f"self_attn.{part}_norm", f"attn_{part}_norm", shape)
        of_queries, of_keys = (n * encoder.head_dim for n in (encoder.heads, encoder.kv_heads))
        yield from self._linear(block, "self_attn.q_proj", "attn_q", (of_queries, width))
        yield from self._linear(block, "self_attn.k_proj", "attn_k", (of_keys, width))
        yield from self._linear(block, "self_attn.v_proj", "attn_v", (of_keys, width))
        yield from self._linear(block, "self_attn.o_proj", "attn_out", (width, of_queries))
        yield from self._linear(block, "mlp.gate_proj", "ffn_gate", (inner, width))
        yield from self._linear(block, "mlp.up_proj", "ffn_up", (inner, width))
        yield from self._linear(block, "mlp.down_proj", "ffn_down", (width, inner))

    def _linear(self, block: Block, module: str, target: str, shape: Shape) -> Iterator[TensorRule]:
        """A matrix, and perhaps the bounds to which its inputs and outputs are clamped."""
        yield from block.layer(f"{module}.linear", target, shape)
        for bound in _CLAMPS if self.config.get(f"{VISION}.use_clipped_linears") else ():
            steps = Reshape((), (1,)), _FiniteBound()
            yield block.tensor(f"{module}.{bound}", f"{target}.{bound}", (), *steps)


class Gemma4UnifiedTower(_Gemma4Processing):
    """Only the newer llama.cpp has it."""

    name = "gemma4uv"
    defaults = {
        VISION: _SHARED_DEFAULTS | {"mm_embed_dim": 3840, "mm_posemb_size": 1120},
        IMAGE_PROCESSOR: {"do_normalize": False},
    }
    key_rules = (
        *_SHARED_KEYS,
        Key("vision.embedding_length", f"{VISION}.mm_embed_dim"),
        FixedKeys({key.key: 0 for key in ENCODER[1:]}),
        TensorLength(f"{VISION}.mm_posemb_size", _POSITIONS, axis=1),
        TensorLength(f"{VISION}.output_proj_dims", "mm.input_projection.weight", axis=1),
        _ImageAttention(causal_widths=()),
    )
    modules = ("model.embed_vision",)
    model_type = "gemma4_unified_vision"
    processor_class = "Gemma4UnifiedProcessor"
    image_processor_class = "Gemma4UnifiedImageProcessor"

    def tensor_rules(self) -> Iterator[TensorRule]:
        config, tower = self.config, Block("model.embed_vision", "v")
        width, count = (
            config.count(f"{VISION}.mm_embed_dim"),
            config.count(f"{VISION}.mm_posemb_size"),
        )
        side = config.count(PATCH_SIZE.setting) * _POOLING.value(config)
        values = side * side * CHANNELS
        by_row, by_column = (_channels_first(side, axis) for axis in (0, 1))
        yield from tower.layer("patch_ln1", "patch_norm.1", (values,), by_row, bias=True)
        yield from tower.layer("patch_dense", "patch_embd", (width, values), by_column)
        yield tower.tensor("patch_dense.bias", "patch_embd.bias", (width,))
        yield from tower.layer("patch_ln2", "patch_norm.2", (width,), bias=True)
        # transformers has the two axes' embeddings side by side, and llama.cpp a table for each.
        pairs, rows = (count, 2, width), (2 * count, width)
        steps = Reshape(pairs, rows), Permute(count, (1, 1)), Reshape(rows, (2, count, width))
        yield tower.tensor("pos_embedding", "position_embd.weight", pairs, *steps)
        yield from tower.layer("pos_norm", "patch_norm.3", (width,), bias=True)
        yield from self._projection(width)

    def saved_name(self, name: str) -> str:
        if self.owns(name) and ".embedding_projection." not in name:
            return name.replace(".embed_vision.", ".vision_embedder.")
        return super().saved_name(name)
