"""Mistral 3's tower: Pixtral's encoder, whose output is merged in squares of patches."""

from collections.abc import Iterator

from qtool.jsontext import Json
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.decoder import GELUS
from qtool.models.rules.header import HeaderReader
from qtool.models.rules.keys import FixedSetting, Key, KeyRule, TensorSwitch, set_setting
from qtool.models.rules.steps import InterleaveHalves
from qtool.models.rules.tensors import TensorRule
from qtool.models.rules.tower import IMAGE_PROCESSOR, TEXT, VISION, Block, Tower, llava_name
from qtool.models.rules.tower_keys import (
    CHANNELS,
    ENCODER,
    IMAGE_SIZE,
    PATCH_SIZE,
    TEXT_WIDTH,
    FixedEpsilon,
    FixedRope,
    PixelScaling,
    TowerActivation,
)

_MERGE = Key("vision.spatial_merge_size", "spatial_merge_size", default=1)


class _ImageLimit(KeyRule):
    """The longest side of an image. llama.cpp has limits of its own, unless the file states one."""

    def read(self, header: HeaderReader, config: Json) -> None:
        sizes = ModelConfig(config)
        longest = header.get("vision.preproc_image_size") or sizes.count(IMAGE_SIZE.setting)
        set_setting(config, f"{IMAGE_PROCESSOR}.size", {"longest_edge": longest})
        set_setting(config, f"{IMAGE_PROCESSOR}.patch_size", sizes.count(PATCH_SIZE.setting))


class PixtralTower(Tower):
    name = "pixtral"
    defaults = {
        "spatial_merge_size": 2,
        "projector_hidden_act": "gelu",
        VISION: {
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "num_hidden_layers": 24,
            "num_attention_heads": 16,
            "image_size": 1024,
            "patch_size": 16,
            "hidden_act": "gelu",
        },
        IMAGE_PROCESSOR: {
            "image_mean": [0.48145466, 0.4578275, 0.40821073],
            "image_std": [0.26862954, 0.26130258, 0.27577711],
        },
    }
    key_rules = (
        TEXT_WIDTH,
        IMAGE_SIZE,
        PATCH_SIZE,
        *ENCODER,
        PixelScaling(),
        FixedEpsilon(1e-5, elsewhere=f"{TEXT}.rms_norm_eps"),
        TowerActivation(),
        FixedRope(1e4),
        _MERGE,
        _ImageLimit(),
        TensorSwitch("multimodal_projector_bias", "mm.1.bias"),
        FixedSetting("projector_hidden_act", "gelu", *GELUS),
        FixedSetting("vision_feature_layer", -1, [-1], None),
        FixedSetting(f"{VISION}.model_type", "pixtral", None),
    )
    modules = ("model.vision_tower", "model.multi_modal_projector")
    embedding_rows = {"v.token_embd.img_break": "[IMG_BREAK]"}

    model_type = "pixtral"
    processor_class, image_processor_class = "PixtralProcessor", "PixtralImageProcessor"
    token_settings = {"image_token_index": "[IMG]"}

    def tensor_rules(self) -> Iterator[TensorRule]:
        config, width, text_width = self.config, self.width, self.text_width
        tower, side = Block("model.vision_tower", "v"), config.count(PATCH_SIZE.setting)
        yield from tower.layer("patch_conv", "patch_embd", (width, CHANNELS, side, side))
        yield from tower.layer("ln_pre", "pre_ln", (width,))
        for block in self.blocks("model.vision_tower.transformer.layers"):
            yield from self._block_rules(block)
        projector = Block("model.multi_modal_projector", "mm")
        merged, bias = width * _MERGE.value(config) ** 2, config.get("multimodal_projector_bias")
        yield from projector.layer("norm", "input_norm", (width,))
        yield from projector.layer("patch_merger.merging_layer", "patch_merger", (width, merged))
        yield from projector.layer("linear_1", "1", (text_width, width), bias=bias)
        yield from projector.layer("linear_2", "2", (text_width, text_width), bias=bias)

    def _block_rules(self, block: Block) -> Iterator[TensorRule]:
        encoder = ModelConfig(self.config.part(VISION))
        width, inner = encoder.width, encoder.count("intermediate_size")
        yield from block.layer("attention_norm", "ln1", (width,))
        for part in "qkv":
            steps = () if part == "v" else (InterleaveHalves(encoder.heads),)
            yield from block.layer(f"attention.{part}_proj", f"attn_{part}", (width, width), *steps)
        yield from block.layer("attention.o_proj", "attn_out", (width, width))
        yield from block.layer("ffn_norm", "ln2", (width,))
        for part in ("gate", "up", "down"):
            shape = (width, inner) if part == "down" else (inner, width)
            yield from block.layer(f"feed_forward.{part}_proj", f"ffn_{part}", shape)

    def saved_name(self, name: str) -> str:
        return llava_name(name, self.owns(name))

    def processor_files(self) -> dict[str, Json]:
        processor = {
            "processor_class": self.processor_class,
            "patch_size": self.config.count(PATCH_SIZE.setting),
            "spatial_merge_size": _MERGE.value(self.config),
        }
        return super().processor_files() | {"processor_config.json": processor}
