"""Writing FP8 with a scale per tile, as DeepSeek-V3 and Qwen3 are published."""

from dataclasses import replace

from qtool.arrays import Array, broadcast, grid_shape
from qtool.errors import listing
from qtool.jsontext import Json
from qtool.kernels.dtypes import E4M3
from qtool.kernels.operands import Shape
from qtool.layouts.producers.fp8 import USUAL_TILE
from qtool.layouts.shared.linear import ConfiguredWriter
from qtool.layouts.writer import Model
from qtool.models.roles import float_layers, fused_with, is_expert, module_of
from qtool.schemes.recipe import Recipe
from qtool.schemes.scaled import Scaled, clip_blocks, one_block
from qtool.schemes.settings import Settings
from qtool.schemes.tensor import Tensor


class BlockFp8Writer(ConfiguredWriter):
    name = "block-fp8"
    types = (E4M3,)
    types_in_words = E4M3

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._asked: Shape | None = None

    @property
    def _tile(self) -> Shape:
        return self._asked or USUAL_TILE

    def choices(self) -> tuple[str, ...]:
        return self.types

    def fused(self, name: str) -> str:
        return _mixture(name) if is_expert(name) else super().fused(name)

    def settings(self, given: Settings) -> Settings:
        tile = given.block_shape if given.has_blocks else USUAL_TILE
        if tile is None or len(tile) != 2:
            raise self.refusal("has a scale for each tile; give --block-shape R,C or no blocks")
        if self._asked not in (None, tile):
            both = f"{list(self._tile)} and {list(tile)}"
            raise self.refusal(f"has one block shape for the whole model, not {both}")
        self._asked = tile
        return super().settings(replace(given, type=given.type or E4M3, block_shape=tile))

    def adopt(self, tensors: list[Tensor]) -> None:
        blocks = [(t.shape, t.block_shape) for t in tensors if t.block_shape and len(t.shape) == 2]
        if not all(self.misfit(E4M3, shape, block) is None for shape, block in blocks):
            tiles = (block for shape, block in blocks if min(block) > 1 and block != shape)
            self._asked = max(tiles, key=sum, default=None)

    def declines(self, tensor: Tensor, recipe: Recipe) -> str | None:
        if reason := super().declines(tensor, recipe):
            return reason
        if self._is_ragged(tensor.shape):
            tiles = " x ".join(map(str, self._tile))
            return f"loaders need whole tiles of {tiles} (a smaller --block-shape may fit)"
        others = (self.model.tensors.get(f"{n}.weight") for n in fused_with(module_of(tensor.name)))
        if any(other and self._is_ragged(other.shape) for other in others):
            return "vLLM fuses each with a layer that is not whole tiles"
        return None

    def _is_ragged(self, shape: Shape) -> bool:
        return any(length % size for length, size in zip(shape, self._tile, strict=False))

    def _ends_in_partial_tile(self, shape: Shape) -> bool:
        """An axis that is shorter than one tile does no harm."""
        return any(n > size and n % size for n, size in zip(shape, self._tile, strict=True))

    def misfit(self, type: str, shape: Shape, blocks: Shape) -> str | None:
        if blocks in (clip_blocks(self._tile, shape), one_block(shape)):
            return None
        return f"its blocks of {list(blocks)} are not the model's tiles of {list(self._tile)}"

    def parts(self, tensor: Tensor, scaled: Scaled) -> dict[str, Array]:
        self.require_config(is_evident=self._tile == USUAL_TILE)
        # A single scale for the tensor is repeated for each tile.
        scale = broadcast(self.stored_scale(scaled.scale), grid_shape(scaled.shape, self._tile))
        return {"weight": scaled.codes, "weight_scale_inv": scale}

    def quantization_config(self, tensors: list[Tensor]) -> Json | None:
        quantized = [module_of(tensor.name) for tensor in tensors if tensor.quantized]
        if not quantized:
            return None
        floats = list(float_layers(tensors))
        # The experts of a layer become one module, which is either FP8 or float.
        mixtures = dict.fromkeys(map(_mixture, filter(is_expert, floats)))
        if mixed := mixtures.keys() & map(_mixture, filter(is_expert, quantized)):
            which = listing(sorted(mixed))
            raise self.refusal(f"needs all experts of a layer quantized or none, unlike {which}")
        if partial := [t for t in tensors if t.quantized and self._ends_in_partial_tile(t.shape)]:
            message = (
                f"some weights, such as '{partial[0].name}', end in a partial tile, which "
                "transformers misreads when it runs on a CPU; use --layout compressed-tensors"
            )
            self.report_fault("tensors", message, partial)
        tiles = "Its kernels for FP8 in tiles are made for --block-shape 128,128"
        objections = [] if self._tile == USUAL_TILE else [tiles]
        self.require_vllm_runs(tensors, objections, dict.fromkeys(quantized, E4M3))
        skipped = [*floats, *mixtures, *self.layers.unseen(quantized)]
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(self._tile),
            "modules_to_not_convert": list(dict.fromkeys(skipped)),
        }


def _mixture(expert: str) -> str:
    return expert.rpartition("experts.")[0] + "experts"


WRITER = BlockFp8Writer
