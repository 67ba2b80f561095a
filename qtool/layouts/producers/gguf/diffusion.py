"""Storing a diffusion model in GGUF, in the types that ComfyUI-GGUF and diffusers both load."""

from functools import cached_property

from qtool.arrays.boxes import MAX_RANK
from qtool.errors import QtoolError
from qtool.kernels.dtypes import FLOAT8
from qtool.layouts.producers.gguf.rewriter import GgufRewriter
from qtool.layouts.producers.gguf.writer import ConvertedWriter, Forms, GgufWriter
from qtool.layouts.writer import LayoutDescription
from qtool.models.diffusion.recognising import DiffusionModel, diffusion_model_of
from qtool.schemes.recipe import Recipe
from qtool.schemes.settings import Settings
from qtool.schemes.tensor import Tensor

#: diffusers refuses a file that has any other type, and ComfyUI decodes others on the CPU.
DECODED_TYPES = (
    *("Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_1", "Q4_0"),
    *("IQ4_NL", "IQ4_XS", "Q3_K", "Q2_K"),
)


def require_decoded(type: str) -> None:
    if type not in DECODED_TYPES:
        message = f"diffusers cannot load {type}, and ComfyUI decodes it very slowly; for a "
        raise QtoolError("usage", f"{message}diffusion model use {', '.join(DECODED_TYPES)}")


class DiffusionWriter(GgufWriter):
    """Takes the place of all the rules that `GgufWriter` has from llama.cpp."""

    # The limit of four axes is ggml's. These loaders read with NumPy, and video models need five.
    max_rank = MAX_RANK

    @cached_property
    def model(self) -> DiffusionModel:
        model = diffusion_model_of(self.target.tensors)
        assert model
        return model

    def choices(self) -> tuple[str, ...]:
        return DECODED_TYPES

    def with_defaults(self, given: Settings) -> Settings:
        settings = super().with_defaults(given)
        require_decoded(str(settings.type))
        return settings

    def declines(self, tensor: Tensor, settings: Settings, recipe: Recipe) -> str | None:
        if self.model.is_linear_weight(tensor.name, tensor.shape):
            return None
        return "the loaders of diffusion models decode only the weights of linear layers"

    def float_dtype(self, tensor: Tensor, wanted: str, is_chosen: bool = False) -> str:
        if wanted == "float64":
            return super().float_dtype(tensor, wanted, is_chosen)  # which refuses
        if not self.model.is_layer_weight(tensor.name, tensor.shape):
            return "float32"
        if wanted == "bfloat16" and not self.model.is_linear_weight(tensor.name, tensor.shape):
            return "float32"
        return "float16" if wanted in FLOAT8 else wanted

    def describe(self, tensors: list[Tensor], forms: Forms) -> LayoutDescription:
        return LayoutDescription()


class ConvertedDiffusionWriter(DiffusionWriter, ConvertedWriter):
    """A diffusion model from a checkpoint."""


class DiffusionRewriter(GgufRewriter, DiffusionWriter):
    """A diffusion model that is GGUF already, whoever made it."""
