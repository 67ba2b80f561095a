"""Finding the diffusion model among a checkpoint's tensors, and what each of them is to it."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from math import prod

from qtool.kernels.operands import Shape
from qtool.models.diffusion.families import (
    CHECKPOINT_PREFIX,
    DIFFUSION_ARCHITECTURES,
    FAMILIES,
    DiffusionFamily,
)

_PREFIXES = (CHECKPOINT_PREFIX, "model.model.", "model.", "module.", "net.", "")
#: What lies beside a diffusion model that has no prefix: autoencoders and text encoders.
_OTHER_MODELS = (
    *("vae.", "audio_vae.", "vocoder.", "first_stage_model."),
    *("text_encoders.", "text_embedding_projection.", "cond_stage_model.", "conditioner."),
)
#: ComfyUI-GGUF keeps tensors of up to so many values in F32.
_SMALL = 1024


@dataclass(frozen=True)
class DiffusionModel:
    """Its methods take names as the checkpoint has them."""

    family: DiffusionFamily
    #: What comes before the model's own names in this checkpoint.
    prefix: str

    def owns(self, name: str) -> bool:
        """Whether the tensor is the diffusion model's, and not a VAE's or a text encoder's."""
        return name.startswith(self.prefix) and not name.startswith(_OTHER_MODELS)

    def is_unused(self, name: str) -> bool:
        return self._matches(self.family.unused, name)

    def is_in_block(self, name: str) -> bool:
        return self._matches(self.family.blocks, name)

    def is_layer_weight(self, name: str, shape: Shape) -> bool:
        """Whether it is the weight of a linear or convolutional layer, and not a tiny one."""
        is_weight = name.endswith(".weight") and len(shape) > 1 and prod(shape) > _SMALL
        return is_weight and not self._matches(self.family.float32, name)

    def is_linear_weight(self, name: str, shape: Shape) -> bool:
        """Only linear layers decode their weights in both loaders, and BF16 counts as encoded."""
        return len(shape) == 2 and self.is_layer_weight(name, shape)

    def _matches(self, pattern: str, name: str) -> bool:
        return bool(pattern and self.owns(name) and re.match(pattern, name[len(self.prefix) :]))


def diffusion_model_of(names: Collection[str]) -> DiffusionModel | None:
    for prefix in _PREFIXES:
        for family in FAMILIES:
            if all(prefix + mark in names for mark in family.marks):
                # A ControlNet has a copy of the first blocks of the model that it steers.
                is_controlnet = any(name.startswith(f"{prefix}controlnet_") for name in names)
                return None if is_controlnet else DiffusionModel(family, prefix)
    return None


def family_under_diffusers_names(names: Collection[str]) -> DiffusionFamily | None:
    """The family, if these are diffusers' names for one whose release has others."""
    for family in FAMILIES:
        if family.diffusers_marks and all(mark in names for mark in family.diffusers_marks):
            return family
    return None


def is_diffusion_model(architecture: object, names: Collection[str]) -> bool:
    """Whoever made it. Some GGUF files state no architecture, or one of their own."""
    is_stated = str(architecture) in DIFFUSION_ARCHITECTURES
    return is_stated or bool(diffusion_model_of(names) or family_under_diffusers_names(names))
