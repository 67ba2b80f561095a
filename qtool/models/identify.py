"""Which model a folder's config, or a GGUF file's header, describes."""

from collections.abc import Collection, Iterable, Mapping

from qtool.errors import QtoolError
from qtool.formats.gguf.values import Keys
from qtool.jsontext import Json
from qtool.models.architectures import ARCHITECTURES
from qtool.models.quantizer_rules import OTHER_ARCHITECTURES, QuantizerRules
from qtool.models.rules.architecture import Architecture, GgufReading, Variant
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.header import HeaderReader
from qtool.models.sentence_transformers import sentence_pipeline
from qtool.models.side_files import SideFiles
from qtool.schemes.tensor import Tensor

ARCHITECTURE_KEY = "general.architecture"


def model_of_folder(
    config: Json,
    stored: Iterable[str],
    files: SideFiles | None = None,
    in_gguf: Collection[str] = (),
) -> Architecture | None:
    """None if qtool does not know the architecture. `stored` names the folder's tensors."""
    for architecture, variant in _candidates(config):
        settings = variant.text_config(config)
        if architecture.accepts(settings):
            return architecture(settings | _embedder_settings(files), stored, in_gguf)
    return None


def _embedder_settings(files: SideFiles | None) -> Json:
    if files is None or (pipeline := sentence_pipeline(files)) is None:
        return {"pooling": None, "dense_layers": None}
    return {"pooling": "+".join(pipeline.pooling), "dense_layers": list(pipeline.dense_layers)}


def variant_of_folder(config: Json, architecture: type[Architecture]) -> Variant | None:
    return next((v for each, v in _candidates(config) if each is architecture), None)


def _candidates(config: Json) -> list[tuple[type[Architecture], Variant]]:
    """As in transformers, `model_type` decides, and the class only where that is not known.

    The class must be one of the architecture's all the same, since others have other heads.
    """
    classes = config.get("architectures")
    saved_by = classes[0] if isinstance(classes, list) and classes else None
    text_model_type = ModelConfig(config).get("text_config.model_type")
    fitting = [
        (architecture, variant)
        for architecture in ARCHITECTURES.values()
        for variant in architecture.variants
        if not variant.text_model_type or text_model_type in (None, variant.text_model_type)
    ]
    by_type = [pair for pair in fitting if pair[1].model_type == config.get("model_type")]
    if not by_type:
        return [pair for pair in fitting if saved_by in pair[1].classes]
    return [
        (architecture, variant)
        for architecture, variant in by_type
        if saved_by is None or any(saved_by in each.classes for each in architecture.variants)
    ]


def model_of_gguf(
    keys: Keys, tensors: Mapping[str, Tensor], stored: Iterable[str] = ()
) -> GgufReading | None:
    """None if qtool does not know the architecture.

    `stored` names the tensors of a checkpoint whose forms the model's rules are to follow.
    """
    name = keys[ARCHITECTURE_KEY].plain if ARCHITECTURE_KEY in keys else None
    if not isinstance(name, str) or name not in ARCHITECTURES:
        return None
    if not ARCHITECTURES[name].covers(HeaderReader(name, keys, tensors, fallbacks={})):
        return None
    try:
        return ARCHITECTURES[name].from_gguf(keys, tensors, stored)
    except QtoolError as error:
        # Values are checked once they are settings, and there is no config.json to blame.
        message = error.message.replace("in config.json", "(from the file's keys)")
        raise QtoolError(error.code, message) from None


def quantizer_rules_of(name: str) -> QuantizerRules:
    """llama-quantize's rules for a `general.architecture`, whether or not qtool converts it."""
    if name in ARCHITECTURES:
        return ARCHITECTURES[name].quantizer_rules
    return OTHER_ARCHITECTURES.get(name, QuantizerRules())
