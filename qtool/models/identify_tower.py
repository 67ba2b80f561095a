"""Which vision tower a folder's config, or a projector's header, describes."""

from collections.abc import Mapping

from qtool.errors import QtoolError
from qtool.formats.gguf.values import Keys
from qtool.jsontext import Json
from qtool.models.architectures import ARCHITECTURES
from qtool.models.identify import ARCHITECTURE_KEY, variant_of_folder
from qtool.models.rules.architecture import Architecture, Variant
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.tower import (
    CLIP,
    IMAGE_PROCESSOR,
    TEXT,
    TYPE_KEY,
    VISION,
    VISION_TYPE_KEY,
    ProjectorReading,
    Tower,
    Values,
)
from qtool.models.side_files import SideFiles
from qtool.schemes.tensor import Tensor


def tower_of_folder(
    config: Json,
    model: Architecture,
    files: SideFiles | None = None,
    in_gguf: Mapping[str, Tensor] | None = None,
) -> Tower | None:
    """None if the config has no tower, or one that qtool does not know."""
    variant = variant_of_folder(config, type(model))
    if not variant or not variant.tower or VISION not in ModelConfig(config):
        return None
    parts = {TEXT: model.config.entries, IMAGE_PROCESSOR: image_processor_settings(files)}
    return variant.tower(config | parts, in_gguf)


def image_processor_settings(files: SideFiles | None) -> Json:
    """transformers 5 saves them within the processor's file, and prefers those."""
    if files is None:
        return {}
    nested = files.json("processor_config.json").get(IMAGE_PROCESSOR)
    return nested if isinstance(nested, dict) else files.json("preprocessor_config.json")


def tower_of_gguf(keys: Keys, tensors: Mapping[str, Tensor]) -> ProjectorReading | None:
    """None if the file is no projector, or one of a type that qtool does not know."""
    name = _projector_type({key: value.plain for key, value in keys.items()})
    towers = (v.tower for each in ARCHITECTURES.values() for v in each.variants if v.tower)
    if (tower := next((tower for tower in towers if tower.name == name), None)) is None:
        return None
    try:
        return tower.from_gguf(keys, tensors)
    except QtoolError as error:
        message = error.message.replace("in config.json", "(from the projector's keys)")
        raise QtoolError(error.code, message) from None


def variants_with_towers(model: Values) -> list[Variant]:
    """Those of a GGUF model's architecture that have a vision tower."""
    architecture = ARCHITECTURES.get(str(model.get(ARCHITECTURE_KEY)))
    return [variant for variant in architecture.variants if variant.tower] if architecture else []


def fitting_variants(model: Values, projector: Values) -> list[Variant]:
    """The variants that the two files can be together. There are none if they do not fit."""
    width = model.get(f"{model.get(ARCHITECTURE_KEY)}.embedding_length")
    if projector.get(f"{CLIP}.vision.projection_dim") != width:
        return []
    name = _projector_type(projector)
    return [
        variant
        for variant in variants_with_towers(model)
        if variant.tower and variant.tower.name == name and variant.tower.fits(model, projector)
    ]


def _projector_type(values: Values) -> object:
    if values.get(ARCHITECTURE_KEY) != CLIP:
        return None
    return values.get(f"{CLIP}.{TYPE_KEY}") or values.get(f"{CLIP}.{VISION_TYPE_KEY}")
