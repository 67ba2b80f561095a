"""The tower of Qwen3-VL, which Qwen3.5 and its successors have too.

Squares of four patches are merged into one token. Qwen3-VL also merges the output of some earlier
blocks, and adds that to the language model's first layers. It calls this DeepStack.
"""

from collections.abc import Iterator
from math import isqrt

from qtool.jsontext import Json
from qtool.kernels.operands import Shape
from qtool.models.rules.config import MAX_LAYERS, ModelConfig
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import FixedSetting, Key, KeyRule, Setting, are_alike, set_setting
from qtool.models.rules.steps import Reshape, Split
from qtool.models.rules.tensors import TensorRule
from qtool.models.rules.tower import CLIP, IMAGE_PROCESSOR, TEXT, VISION, Block, Tower, Values
from qtool.models.rules.tower_keys import (
    CHANNELS,
    EPSILON_KEY,
    PATCH_SIZE,
    TEXT_WIDTH,
    FixedRope,
    PixelScaling,
    TowerActivation,
)

DEEPSTACK, USUAL_DEEPSTACK = f"{VISION}.deepstack_visual_indexes", [8, 16, 24]
#: The language model's key for the number of DeepStack's blocks.
DEEPSTACK_COUNT_KEY = "n_deepstack_layers"
_DEPTH, _POSITIONS = f"{VISION}.depth", f"{VISION}.num_position_embeddings"
_DEEPSTACK_KEY, _MERGE_KEY = "vision.is_deepstack_layers", "vision.spatial_merge_size"
#: The side of a square of merged patches, and the frames of a video that share a patch.
_MERGED, _FRAMES = 2, 2


class _Positions(KeyRule):
    """The table of positions is a square of patches, whose side GGUF states in pixels."""

    _KEY = "vision.image_size"

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        side = isqrt(config.count(_POSITIONS))
        if side**2 != config.count(_POSITIONS):
            header.refuse(f"{_POSITIONS} in config.json is no square, as llama.cpp needs it to be")
        header.put(self._KEY, side * config.count(PATCH_SIZE.setting))

    def read(self, header: HeaderReader, config: Json) -> None:
        header.ignore(self._KEY)  # llama.cpp goes by the table itself
        table = header.tensors.get("v.position_embd.weight")
        if table and table.shape:
            set_setting(config, _POSITIONS, table.shape[0])


class _FixedEpsilon(KeyRule):
    """The config has no setting for the epsilon of the norms."""

    _EPSILON = 1e-6

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        header.put(EPSILON_KEY, self._EPSILON)

    def read(self, header: HeaderReader, config: Json) -> None:
        if not are_alike(self._EPSILON, found := header.get(EPSILON_KEY)):
            name = header.full_name(EPSILON_KEY)
            header.refuse(f"{name} is {found!r:.20}, but this tower always has {self._EPSILON}")


class _Merging(FixedSetting):
    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        super().write(config, header)
        header.put(_MERGE_KEY, _MERGED)

    def read(self, header: HeaderReader, config: Json) -> None:
        super().read(header, config)
        if header.get(_MERGE_KEY, _MERGED) != _MERGED:
            header.reject(f"{header.full_name(_MERGE_KEY)} must be {_MERGED}")
        set_setting(
            config, f"{VISION}.out_hidden_size", ModelConfig(config).get(TEXT_WIDTH.setting)
        )


class _DeepStack(KeyRule):
    """llama.cpp does not read the key, and goes by the tensors that are there."""

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        blocks = _deepstack_blocks(config)
        header.put(_DEEPSTACK_KEY, [number in blocks for number in range(_depth(config))])

    def read(self, header: HeaderReader, config: Json) -> None:
        header.ignore(_DEEPSTACK_KEY)
        numbers = range(_depth(ModelConfig(config)))
        blocks = [n for n in numbers if f"v.deepstack.{n}.fc1.weight" in header.tensors]
        set_setting(config, DEEPSTACK, blocks)

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield Setting(DEEPSTACK, sorted(_deepstack_blocks(config)))


class _ImageLimits(KeyRule):
    """The fewest and the most pixels of an image. Without the keys, llama.cpp has its own."""

    #: Each edge with its key, and with the tokens that it allows in the published models.
    _EDGES = (("shortest_edge", "min", 64), ("longest_edge", "max", 16384))

    def read(self, header: HeaderReader, config: Json) -> None:
        patch = ModelConfig(config).count(PATCH_SIZE.setting)
        size = {
            edge: header.get(f"vision.image_{word}_pixels", tokens * (_MERGED * patch) ** 2)
            for edge, word, tokens in self._EDGES
        }
        patches = {"patch_size": patch, "temporal_patch_size": _FRAMES, "merge_size": _MERGED}
        config.setdefault(IMAGE_PROCESSOR, {}).update(patches, size=size)


def _depth(config: ModelConfig) -> int:
    return config.count(_DEPTH, most=MAX_LAYERS)


def _deepstack_blocks(config: ModelConfig) -> list[int]:
    blocks, depth = config.items(DEEPSTACK), _depth(config)
    if any(type(n) is not int or not 0 <= n < depth for n in blocks) or len({*blocks}) < len(
        blocks
    ):
        raise config.wrong(DEEPSTACK, f"a list of different numbers below {depth}")
    return blocks


class Qwen3VlTower(Tower):
    name = "qwen3vl_merger"
    defaults = {
        VISION: {
            "depth": 27,
            "hidden_size": 1152,
            "hidden_act": "gelu_pytorch_tanh",
            "intermediate_size": 4304,
            "num_heads": 16,
            "in_channels": CHANNELS,
            "patch_size": 16,
            "spatial_merge_size": _MERGED,
            "temporal_patch_size": _FRAMES,
            "num_position_embeddings": 2304,
            "deepstack_visual_indexes": USUAL_DEEPSTACK,
        },
        IMAGE_PROCESSOR: {"image_mean": 0.5, "image_std": 0.5},
    }
    key_rules = (
        TEXT_WIDTH,
        PATCH_SIZE,
        _Positions(),
        Key("vision.embedding_length", f"{VISION}.hidden_size"),
        Key("vision.feed_forward_length", f"{VISION}.intermediate_size", is_cosmetic=True),
        Key("vision.block_count", _DEPTH),
        Key("vision.attention.head_count", f"{VISION}.num_heads"),
        PixelScaling(),
        TowerActivation(),
        _Merging(f"{VISION}.spatial_merge_size", _MERGED),
        _FixedEpsilon(),
        _DeepStack(),
        _ImageLimits(),
        FixedRope(1e4),
        FixedSetting(f"{VISION}.in_channels", CHANNELS),
        FixedSetting(f"{VISION}.temporal_patch_size", _FRAMES),
    )
    modules = ("model.visual",)

    model_type = ""
    processor_class, image_processor_class = "Qwen3VLProcessor", "Qwen2VLImageProcessor"
    token_settings = {
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    }

    @classmethod
    def fits(cls, model: Values, projector: Values) -> bool:
        """Qwen3-VL and Qwen3.5 have models of one width, which differ in DeepStack."""
        flags = projector.get(f"{CLIP}.{_DEEPSTACK_KEY}")
        expected = model.get(f"{model.get('general.architecture')}.{DEEPSTACK_COUNT_KEY}", 0)
        return not isinstance(flags, list) or sum(map(bool, flags)) == expected

    def complete(self, config: ModelConfig) -> ModelConfig:
        """A language model that takes no DeepStack says so, whatever `vision_config` lists."""
        is_of_folder = f"{TEXT}.model_type" in config
        if is_of_folder and not config.get(f"{TEXT}.num_deepstack_layers"):
            return config | {VISION: config.part(VISION) | {"deepstack_visual_indexes": []}}
        return config

    def tensor_rules(self) -> Iterator[TensorRule]:
        width, merged = self.width, self.width * _MERGED**2
        tower = Block("model.visual", "v")
        yield self._patch_rule()
        yield tower.tensor("patch_embed.proj.bias", "patch_embd.bias", (width,))
        yield from tower.layer("pos_embed", "position_embd", (self.config.count(_POSITIONS), width))
        for block in self.blocks("model.visual.blocks", "depth"):
            yield from self._block_rules(block)
        for index, number in enumerate(_deepstack_blocks(self.config)):
            merger = Block(f"model.visual.deepstack_merger_list.{index}", f"v.deepstack.{number}")
            yield from merger.layer("norm", "norm", (merged,), bias=True)
            yield from self._merger_rules(merger, "fc1", "fc2")
        yield from tower.layer("merger.norm", "post_ln", (width,), bias=True)
        yield from self._merger_rules(Block("model.visual.merger", "mm"), "0", "2")

    def _patch_rule(self) -> TensorRule:
        """llama.cpp has no convolution in three dimensions, and takes one for each frame."""
        side = self.config.count(PATCH_SIZE.setting)

        def kernel(*frames: int) -> Shape:
            return (self.width, CHANNELS, *frames, side, side)

        return TensorRule(
            sources={"model.visual.patch_embed.proj.weight": kernel(_FRAMES)},
            targets=("v.patch_embd.weight", "v.patch_embd.weight.1"),
            steps=(Split((1, 1), axis=2), Reshape(kernel(1), kernel())),
        )

    def _block_rules(self, block: Block) -> Iterator[TensorRule]:
        width, inner = self.width, self.config.count(f"{VISION}.intermediate_size")
        for number in "12":
            yield from block.layer(f"norm{number}", f"ln{number}", (width,), bias=True)
        yield from block.layer("attn.qkv", "attn_qkv", (3 * width, width), bias=True)
        yield from block.layer("attn.proj", "attn_out", (width, width), bias=True)
        yield from block.layer("mlp.linear_fc1", "ffn_up", (inner, width), bias=True)
        yield from block.layer("mlp.linear_fc2", "ffn_down", (width, inner), bias=True)

    def _merger_rules(self, merger: Block, first: str, second: str) -> Iterator[TensorRule]:
        merged = self.width * _MERGED**2
        yield from merger.layer("linear_fc1", first, (merged, merged), bias=True)
        yield from merger.layer("linear_fc2", second, (self.text_width, merged), bias=True)

    def dtype_of(self, name: str, shape: Shape, half: str) -> str:
        return super().dtype_of(name.removesuffix(".1"), shape, half)

    def processor_files(self) -> dict[str, Json]:
        images = self.config.part(IMAGE_PROCESSOR)
        video = {name: value for name, value in images.items() if name != "size"}
        video |= {"video_processor_type": "Qwen3VLVideoProcessor"}
        return super().processor_files() | {"video_preprocessor_config.json": video}
