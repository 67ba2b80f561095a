"""The keys that describe a model to people."""

import re
from pathlib import PurePath
from types import ModuleType

from qtool.conversion.edits import from_package
from qtool.conversion.tokenizers.from_keys import fitting_name
from qtool.errors import Finding, QtoolError
from qtool.extras import optional_package
from qtool.formats.gguf.values import Keys, value_of
from qtool.jsontext import Json
from qtool.models.side_files import SideFiles

_PURPOSE = "writing GGUF from a model folder"
_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?)\n---", re.DOTALL)
#: What the gguf package raises, or the YAML parser, on a card that they do not expect.
_FROM_ODD_CARDS = (AttributeError, LookupError, TypeError, ValueError, RecursionError)
_IN_HUB_CACHE = re.compile(r"models--.+--(.+)")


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
