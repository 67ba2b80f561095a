"""Gemma 3's tower: SigLIP, whose output is averaged over squares of patches."""

from collections.abc import Iterator
from math import isqrt

from qtool.jsontext import Json
from qtool.kernels.operands import Shape
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import FixedSetting, Key, KeyRule, Setting, set_setting
from qtool.models.rules.steps import Add
from qtool.models.rules.tensors import TensorRule
from qtool.models.rules.tower import IMAGE_PROCESSOR, VISION, Block, Tower, llava_name
from qtool.models.rules.tower_keys import (
    CHANNELS,
    ENCODER,
    EPSILON_KEY,
    IMAGE_SIZE,
    PATCH_SIZE,
    TEXT_WIDTH,
    PixelScaling,
    TowerActivation,
)

_TOKENS = "mm_tokens_per_image"
_PROJECTION = "mm.input_projection.weight"


def _patches_per_side(config: ModelConfig) -> int:
    return config.count(IMAGE_SIZE.setting) // config.count(PATCH_SIZE.setting)


class _Pooling(KeyRule):
    """The config states the tokens of an image, and llama.cpp the side of each token's square."""

    _KEY, _USUAL = "vision.projector.scale_factor", 4

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        side = _patches_per_side(config) // isqrt(config.count(_TOKENS))
        if not side:
            raise config.wrong(_TOKENS, "at most the number of an image's patches")
        if side != self._USUAL:
            header.put(self._KEY, side)

    def read(self, header: HeaderReader, config: Json) -> None:
        side = ModelConfig({"scale_factor": header.get(self._KEY, self._USUAL)})
        sizes = ModelConfig(config)
        config[_TOKENS] = (_patches_per_side(sizes) // side.count("scale_factor")) ** 2
        size = sizes.count(IMAGE_SIZE.setting)
        set_setting(config, f"{IMAGE_PROCESSOR}.size", {"height": size, "width": size})
        set_setting(config, f"{VISION}.vision_use_head", False)

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield Setting(_TOKENS, config.count(_TOKENS))


class Gemma3Tower(Tower):
    name = "gemma3"
    defaults = {
        _TOKENS: 256,
        VISION: {
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_hidden_layers": 12,
            "num_attention_heads": 12,
            "image_size": 224,
            "patch_size": 16,
            "hidden_act": "gelu_pytorch_tanh",
            "layer_norm_eps": 1e-6,
        },
        IMAGE_PROCESSOR: {"image_mean": 0.5, "image_std": 0.5},
    }
    key_rules = (
        TEXT_WIDTH,
        IMAGE_SIZE,
        PATCH_SIZE,
        *ENCODER,
        PixelScaling(),
        Key(EPSILON_KEY, f"{VISION}.layer_norm_eps", float),
        TowerActivation(),
        _Pooling(),
        FixedSetting(f"{VISION}.model_type", "siglip_vision_model", None),
    )
    modules = ("model.vision_tower", "model.multi_modal_projector")
    unused_modules = ("model.vision_tower.head",)

    model_type = "siglip_vision_model"
    processor_class, image_processor_class = "Gemma3Processor", "Gemma3ImageProcessor"
    named_tokens = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    token_settings = {f"{name}_index": text for name, text in named_tokens.items()}

    def tensor_rules(self) -> Iterator[TensorRule]:
        width, patch = self.width, self.config.count(PATCH_SIZE.setting)
        tower = Block("model.vision_tower", "v")
        patches = (width, CHANNELS, patch, patch)
        yield from tower.layer("embeddings.patch_embedding", "patch_embd", patches, bias=True)
        positions = (_patches_per_side(self.config) ** 2, width)
        yield from tower.layer("embeddings.position_embedding", "position_embd", positions)
        for block in self.blocks("model.vision_tower.encoder.layers"):
            yield from self._block_rules(block)
        yield from tower.layer("post_layernorm", "post_ln", (width,), bias=True)
        projector = Block("model.multi_modal_projector", "mm")
        yield from projector.layer("mm_soft_emb_norm", "soft_emb_norm", (width,), Add(1))
        shape = (width, self.text_width)
        yield projector.tensor("mm_input_projection_weight", "input_projection.weight", shape)

    def _block_rules(self, block: Block) -> Iterator[TensorRule]:
        width, inner = self.width, self.config.count(f"{VISION}.intermediate_size")
        for number in "12":
            yield from block.layer(f"layer_norm{number}", f"ln{number}", (width,), bias=True)
        for part in ("q", "k", "v", "out"):
            module = f"self_attn.{part}_proj"
            yield from block.layer(module, f"attn_{part}", (width, width), bias=True)
        # Early files have these two names swapped. llama.cpp assumes that of every file whose
        # `ffn_down` takes as many values as the encoder is wide.
        stored = self.in_gguf.get(f"{block.prefix}.ffn_down.weight")
        is_swapped = (stored.shape[-1:] if stored else (inner,)) == (width,)
        up, down = ("ffn_down", "ffn_up") if is_swapped else ("ffn_up", "ffn_down")
        yield from block.layer("mlp.fc1", up, (inner, width), bias=True)
        yield from block.layer("mlp.fc2", down, (width, inner), bias=True)

    def dtype_of(self, name: str, shape: Shape, half: str) -> str:
        if name == _PROJECTION:
            return "float16"  # llama.cpp transposes it, which not every backend can in bfloat16
        return "float32" if ".patch_embd." in name else super().dtype_of(name, shape, half)

    def saved_name(self, name: str) -> str:
        saved = llava_name(name, self.owns(name))
        return saved.replace("vision_tower.", "vision_tower.vision_model.")

    def processor_files(self) -> dict[str, Json]:
        tokens = self.config.count(_TOKENS)
        processor = {"processor_class": self.processor_class, "image_seq_length": tokens}
        return super().processor_files() | {"processor_config.json": processor}
