"""The keys that describe a model to people, and its defaults for sampling."""

import re
from pathlib import PurePath
from types import ModuleType

from qtool.conversion.edits import from_package
from qtool.conversion.tokenizers.from_keys import fitting_name
from qtool.errors import Finding, QtoolError, reason_of
from qtool.extras import optional_package
from qtool.formats.gguf.values import Keys, value_of
from qtool.jsontext import Json
from qtool.models.rules.keys import shortest
from qtool.models.side_files import SideFiles

_FLOATS = ("top_p", "min_p", "xtc_probability", "xtc_threshold", "mirostat_tau", "mirostat_eta")
#: From `generation_config.json` to `general.sampling`. Of two for one key, the later wins.
_SAMPLING = {
    "sequence": ("sequence", "string"),
    **{key: (key, "int32") for key in ("top_k", "penalty_last_n", "mirostat")},
    **{key: (key, "float32") for key in _FLOATS},
    "temperature": ("temp", "float32"),
    "repetition_penalty": ("penalty_repeat", "float32"),
    "penalty_repeat": ("penalty_repeat", "float32"),
}
_KNOWN_TO_TRANSFORMERS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_PURPOSE = "writing GGUF from a model folder"
_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?)\n---", re.DOTALL)
#: What the gguf package raises, or the YAML parser, on a card that they do not expect.
_FROM_ODD_CARDS = (AttributeError, LookupError, TypeError, ValueError, RecursionError)
_IN_HUB_CACHE = re.compile(r"models--.+--(.+)")


def sampling_keys(folder: SideFiles, findings: list[Finding]) -> Keys:
    given, keys = folder.json("generation_config.json"), {}
    for name, (key, type) in _SAMPLING.items():
        try:
            if given.get(name) is not None:
                keys[f"general.sampling.{key}"] = value_of(given[name], type)
        except QtoolError as error:
            message = f"{name} in generation_config.json is left out: {reason_of(error)}"
            findings.append(Finding("model_card", "warning", message))
    return keys


def sampling_settings(keys: Keys) -> Json:
    """The file's defaults for sampling, as far as `generation_config.json` has names for them."""
    settings = {
        name: shortest(keys[key].plain)
        for name in _KNOWN_TO_TRANSFORMERS
        if (key := f"general.sampling.{_SAMPLING[name][0]}") in keys
    }
    # Without `do_sample`, transformers ignores all but the penalty, and refuses to save them.
    is_sampled = settings.keys() - {"repetition_penalty"}
    return settings | {"do_sample": True} if is_sampled else settings


def card_keys(
    folder: SideFiles,
    config: Json,
    counts: tuple[int, int, int],
    tokenizer: Keys,
    findings: list[Finding],
) -> Keys:
    """Name, size, licence and the like. `counts`: shared values, values of one expert, experts."""
    gguf = optional_package("gguf", purpose=_PURPOSE)
    yaml = optional_package("yaml", "gguf", _PURPOSE)
    try:
        keys = _described(gguf, _read_card(folder, yaml), config, _model_name(folder), counts)
    except (yaml.YAMLError, QtoolError, *_FROM_ODD_CARDS):
        message = "the model card, README.md, cannot be read, so no licence is written; see --set"
        findings.append(Finding("model_card", "warning", message))
        keys = _described(gguf, {}, {}, _model_name(folder), counts)
    name = fitting_name(str(keys["general.name"].plain), tokenizer)
    return keys | {"general.name": value_of(name)}


def _read_card(folder: SideFiles, yaml: ModuleType) -> Json:
    """The card's front matter, without the entries that GGUF has no place for."""
    text = folder.text("README.md")
    if text is None:
        others = [name for name in folder.names_in("") if name.lower() == "readme.md"]
        text = folder.text(others[0]) if others else None
    if not (matter := _FRONT_MATTER.match(text or "")):
        return {}
    # The base loader takes every value as text, so that Norwegian's code is not "false".
    card = yaml.load(matter[1].replace("\t", "  "), yaml.BaseLoader) or {}
    if isinstance(card.get("license"), dict):
        raise TypeError("the licence is not a text")
    return {
        key: value if isinstance(value, str) else [item for item in value if _is_usable(key, item)]
        for key, value in card.items()
        if not isinstance(value, dict)
    }


def _is_usable(key: str, item: object) -> bool:
    """Lists hold texts, but a base model or a data set may be a mapping of texts."""
    if isinstance(item, dict) and key.startswith(("base_model", "dataset")):
        return all(isinstance(value, str) for value in item.values())
    return isinstance(item, str)


def _model_name(folder: SideFiles) -> str:
    """The folder's name; in Hugging Face's cache that is a hash, and the name is further up."""
    where = folder.folder.resolve()
    cached = _IN_HUB_CACHE.fullmatch(where.parent.parent.name)
    name = cached[1] if cached else where.name
    return name.encode(errors="replace").decode() or "model"


def _described(
    gguf: ModuleType, card: Json, config: Json, name: str, counts: tuple[int, int, int]
) -> Keys:
    total = counts[0] + counts[1] * counts[2]
    about = gguf.Metadata.apply_metadata_heuristic(
        gguf.Metadata(), card, config, PurePath(name), total
    )
    about.name = about.name or name
    about.size_label = about.size_label or gguf.size_label(total, *counts)
    writer = gguf.GGUFWriter(None, "")
    writer.kv_data[0].clear()
    about.set_gguf_meta_model(writer)
    return {key: from_package(value) for key, value in writer.kv_data[0].items()}
