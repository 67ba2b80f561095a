"""Writing FP8 with a scale per tile, as DeepSeek-V3 and Qwen3 are published."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from qtool.arrays import broadcast, grid_shape
from qtool.errors import Finding, listing
from qtool.kernels.dtypes import E4M3
from qtool.kernels.operands import Shape
from qtool.layouts.producers.fp8 import USUAL_TILE
from qtool.layouts.shared.linear import ConfiguredWriter, StoredLayer
from qtool.layouts.writer import LayoutDescription
from qtool.models.linear_layers import float_layers, fused_with
from qtool.models.roles import is_expert, module_of
from qtool.schemes.recipe import Recipe
from qtool.schemes.scaled import Scaled, clip_blocks, one_block
from qtool.schemes.settings import Settings
from qtool.schemes.tensor import Tensor


class BlockFp8Writer(ConfiguredWriter):
    """A tensor's form is its tile, which must be the same for the whole model."""

    name = "block-fp8"
    types = (E4M3,)
    types_in_words = E4M3

    @cached_property
    def _source_tile(self) -> Shape:
        """The tile of tensors that keep their codes: the usual one, if that suits them all."""
        tensors = self.target.tensors.values()
        blocks = [(t.shape, t.block_shape) for t in tensors if t.block_shape and len(t.shape) == 2]
        if all(_is_in_tiles(shape, block, USUAL_TILE) for shape, block in blocks):
            return USUAL_TILE
        tiles = (block for shape, block in blocks if min(block) > 1 and block != shape)
        return max(tiles, key=sum, default=USUAL_TILE)

    def _tile(self, settings: Settings | None) -> Shape:
        return (settings and settings.block_shape) or self._source_tile

    def choices(self) -> tuple[str, ...]:
        return self.types

    def fused(self, name: str) -> str:
        return _mixture(name) if is_expert(name) else super().fused(name)

    def with_defaults(self, given: Settings) -> Settings:
        tile = given.block_shape if given.has_blocks else USUAL_TILE
        if tile is None or len(tile) != 2:
            raise self.refusal("has a scale for each tile; give --block-shape R,C or no blocks")
        return super().with_defaults(replace(given, type=given.type or E4M3, block_shape=tile))

    def declines(self, tensor: Tensor, settings: Settings, recipe: Recipe) -> str | None:
        if reason := super().declines(tensor, settings, recipe):
            return reason
        tile = self._tile(settings)
        if _is_ragged(tensor.shape, tile):
            size = " x ".join(map(str, tile))
            return f"loaders need whole tiles of {size} (a smaller --block-shape may fit)"
        layers = fused_with(module_of(tensor.name))
        others = (self.target.tensors.get(f"{layer}.weight") for layer in layers)
        if any(other and _is_ragged(other.shape, tile) for other in others):
            return "vLLM fuses each with a layer that is not whole tiles"
        return None

    def misfit(
        self, type: str, shape: Shape, blocks: Shape, settings: Settings | None
    ) -> str | None:
        if _is_in_tiles(shape, blocks, tile := self._tile(settings)):
            return None
        return f"its blocks of {list(blocks)} are not the model's tiles of {list(tile)}"

    def layer(self, tensor: Tensor, scaled: Scaled, settings: Settings | None) -> StoredLayer:
        tile = self._tile(settings)
        self.require_config(is_evident=tile == USUAL_TILE)
        # A single scale for the tensor is repeated for each tile.
        scale = broadcast(self.stored_scale(scaled.scale), grid_shape(scaled.shape, tile))
        return StoredLayer({"weight": scaled.codes, "weight_scale_inv": scale}, tile)

    def describe_folder(
        self, tensors: list[Tensor], forms: Mapping[str, Shape]
    ) -> LayoutDescription:
        if not forms:
            return LayoutDescription()
        tile, *others = dict.fromkeys(forms.values())
        if others:
            both = f"{list(tile)} and {list(others[0])}"
            raise self.refusal(f"has one block shape for the whole model, not {both}")
        quantized, floats = [module_of(name) for name in forms], list(float_layers(tensors))
        # The experts of a layer become one module, which is either FP8 or float.
        mixtures = dict.fromkeys(map(_mixture, filter(is_expert, floats)))
        if mixed := mixtures.keys() & map(_mixture, filter(is_expert, quantized)):
            which = listing(sorted(mixed))
            raise self.refusal(f"needs all experts of a layer quantized or none, unlike {which}")
        skipped = [*floats, *mixtures, *self.layers.unseen(quantized)]
        config = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(tile),
            "modules_to_not_convert": list(dict.fromkeys(skipped)),
        }
        return LayoutDescription(config, findings=self._faults(tensors, quantized, tile))

    def _faults(self, tensors: list[Tensor], quantized: list[str], tile: Shape) -> list[Finding]:
        faults = []
        if partial := [t for t in tensors if t.quantized and _ends_in_partial_tile(t.shape, tile)]:
            message = (
                f"some weights, such as '{partial[0].name}', end in a partial tile, which "
                "transformers misreads when it runs on a CPU; use --layout compressed-tensors"
            )
            faults.append(self.fault("tensors", message, partial))
        unusual = "Its kernels for FP8 in tiles are made for --block-shape 128,128"
        objections = [] if tile == USUAL_TILE else [unusual]
        return faults + self.vllm_warnings(objections, dict.fromkeys(quantized, E4M3))


def _is_in_tiles(shape: Shape, blocks: Shape, tile: Shape) -> bool:
    """One scale for the whole tensor will do too."""
    return blocks in (clip_blocks(tile, shape), one_block(shape))


def _is_ragged(shape: Shape, tile: Shape) -> bool:
    return any(length % size for length, size in zip(shape, tile, strict=False))


def _ends_in_partial_tile(shape: Shape, tile: Shape) -> bool:
    """An axis that is shorter than one tile does no harm."""
    return any(length > size and length % size for length, size in zip(shape, tile, strict=True))


def _mixture(expert: str) -> str:
    return expert.rpartition("experts.")[0] + "experts"


WRITER = BlockFp8Writer
