"""Muse Glimmer's tower: an encoder that mostly attends within windows, and three linear layers."""

from collections.abc import Iterator
from math import isqrt

from qtool.jsontext import Json
from qtool.models.rules.config import FULL, ModelConfig, periodic_layer_types
from qtool.models.rules.decoder import GELUS
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import FixedSetting, Key, KeyRule, set_setting
from qtool.models.rules.steps import InterleaveHalves, Reshape, Split, Sum
from qtool.models.rules.tensors import TensorRule
from qtool.models.rules.tower import IMAGE_PROCESSOR, VISION, VISION_TYPE_KEY, Block, Tower
from qtool.models.rules.tower_keys import (
    CHANNELS,
    ENCODER,
    PATCH_SIZE,
    TEXT_WIDTH,
    FixedEpsilon,
    FixedRope,
    PixelScaling,
    TensorLength,
)

#: A patch spans so many frames of a video. A still image is repeated to fill them.
_FRAMES = 2
_MERGE = Key("vision.spatial_merge_size", f"{VISION}.merge_size", default=2)
_GRID = (f"{VISION}.pos_emb_height", f"{VISION}.pos_emb_width")


class _Windows(KeyRule):
    """llama.cpp takes the table of positions for a square, which is also a window's size.

    It attends beyond the windows in every fourth layer, and in the last.
    """

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        height, width = map(config.count, _GRID)
        size = height * config.count(PATCH_SIZE.setting) * _MERGE.value(config)
        header.put("vision.image_size", size)
        if height != width:
            header.refuse(
                "llama.cpp needs pos_emb_height and pos_emb_width in config.json to be equal"
            )
        header.note_habit(
            "at the border of a large image, llama.cpp interpolates positions a little differently"
        )
        layers = ModelConfig(config.part(VISION)).layers
        usual = [*periodic_layer_types(layers - 1, 4, "window_attention"), FULL]
        if config.get(f"{VISION}.layer_types", usual) != usual:
            header.refuse(
                f"layer_types of {VISION} in config.json must have full attention in just every "
                "fourth layer and the last, as llama.cpp cannot do otherwise"
            )

    def read(self, header: HeaderReader, config: Json) -> None:
        header.ignore("vision.image_size")
        table = header.tensors.get("v.position_embd.weight")
        if table and table.shape:
            for name in _GRID:
                set_setting(config, name, isqrt(table.shape[0]))


class MuseGlimmerTower(Tower):
    name = "muse-glimmer"
    type_key = VISION_TYPE_KEY
    defaults = {
        "out_hidden_size": 6144,
        "projector_hidden_size": 4096,
        VISION: {
            "hidden_size": 1536,
            "intermediate_size": 8960,
            "num_hidden_layers": 50,
            "num_attention_heads": 16,
            "patch_size": 14,
            "pos_emb_height": 32,
            "pos_emb_width": 32,
        },
        IMAGE_PROCESSOR: {"image_mean": 0.5, "image_std": 0.5},
    }
    key_rules = (
        TEXT_WIDTH,
        PATCH_SIZE,
        *ENCODER,
        PixelScaling(),
        FixedEpsilon(1e-5, elsewhere=f"{VISION}.layer_norm_eps"),
        FixedRope(1e4),
        _MERGE,
        _Windows(),
        TensorLength("projector_hidden_size", "mm.0.weight", axis=0),
        TensorLength("out_hidden_size", "mm.0.weight", axis=1),
        FixedSetting(f"{VISION}.patch_temporal", _FRAMES, None),
        FixedSetting(f"{VISION}.hidden_act", "gelu", None, *GELUS),
        FixedSetting("projector_hidden_act", "gelu", None, *GELUS),
    )
    modules = ("model.vision_tower", "model.vision_adapter", "model.vision_projection")

    model_type = "muse_glimmer_vision"
    processor_class, image_processor_class = "MuseGlimmerProcessor", "MuseGlimmerImageProcessor"
    token_settings = {"image_token_id": "<|patch|>", "video_token_id": "<|video|>"}

    def tensor_rules(self) -> Iterator[TensorRule]:
        config, width, tower = self.config, self.width, Block("model.vision_tower", "v")
        side = config.count(PATCH_SIZE.setting)
        values = CHANNELS * side * side
        # llama.cpp sees still images, for which the weights of all frames act as their sum.
        summing = Split((values,) * _FRAMES, axis=1), Sum(_FRAMES)
        steps = *summing, Reshape((width, values), (width, CHANNELS, side, side))
        shape = (width, _FRAMES * values)
        yield from tower.layer("patch_embedder.patch_embedding", "patch_embd", shape, *steps)
        shape = (config.count(_GRID[0]) * config.count(_GRID[1]), width)
        yield from tower.layer("patch_embedder.position_embedding_table", "position_embd", shape)
        yield from tower.layer("ln_pre", "pre_ln", (width,), bias=True)
        for block in self.blocks("model.vision_tower.layers"):
            yield from self._block_rules(block)
        yield from tower.layer("ln_post", "post_ln", (width,), bias=True)
        projector, inner = Block("model", "mm"), config.count("projector_hidden_size")
        merged = width * _MERGE.value(config) ** 2
        yield from projector.layer("vision_adapter.fc1", "0", (inner, merged))
        yield from projector.layer("vision_adapter.fc2", "1", (inner, inner))
        yield from projector.layer("vision_projection", "2", (self.text_width, inner))

    def _block_rules(self, block: Block) -> Iterator[TensorRule]:
        encoder = ModelConfig(self.config.part(VISION))
        width, inner = encoder.width, encoder.count("intermediate_size")
        for number in "12":
            yield from block.layer(f"norm{number}", f"ln{number}", (width,), bias=True)
        for part in "qkv":
            steps = () if part == "v" else (InterleaveHalves(encoder.heads),)
            module = f"attn.{part}_proj"
            yield from block.layer(module, f"attn_{part}", (width, width), *steps, bias=True)
        yield from block.layer("attn.proj", "attn_out", (width, width), bias=True)
        yield from block.layer("mlp.fc1", "ffn_up", (inner, width), bias=True)
        yield from block.layer("mlp.fc2", "ffn_down", (width, inner), bias=True)

    def processor_files(self) -> dict[str, Json]:
        (images,) = super().processor_files().values()
        sizes = {
            "patch_size": self.config.count(PATCH_SIZE.setting),
            "merge_size": _MERGE.value(self.config),
        }
        processor = {
            "processor_class": self.processor_class,
            IMAGE_PROCESSOR: images | sizes,
            "video_processor": {"video_processor_type": "MuseGlimmerVideoProcessor"} | sizes,
        }
        return {"processor_config.json": processor}
