"""The merged model's side files: the base's, under the adapter's tokenizer and template."""

import json
import re

from qtool.conversion.tokenizers.files import read_tokenizer_json
from qtool.errors import QtoolError
from qtool.jsontext import Json
from qtool.models.side_files import Replacement, SideFiles

_VOCABULARY = re.compile(r"(tokenizer|tekken|vocab)\.(json|txt)|merges\.txt|.*\.(model|tiktoken)")
_TOKEN_SETTINGS = re.compile(r"(tokenizer_config|special_tokens_map|added_tokens)\.json")
_TEMPLATE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/.*")
#: What else of an adapter's folder is the model's. The rest is the adapter, or its trainer's.
_SETTINGS = re.compile(r"(generation|(video_)?preprocessor|processor)_config\.json")
_TOKENIZER_CONFIG, _GENERATION_CONFIG = "tokenizer_config.json", "generation_config.json"


def as_file(document: Json) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def overlaid(base: SideFiles, adapter: SideFiles) -> SideFiles:
    """A tokenizer or a template is taken whole from one side, as its files must agree."""
    own, inherited = _names(adapter), _names(base)
    has_settings = _TOKENIZER_CONFIG in own
    own_template = adapter.json(_TOKENIZER_CONFIG).get("chat_template")
    has_template = bool(own_template) or any(map(_TEMPLATE.fullmatch, own))
    hiding = {
        _VOCABULARY: any(map(_VOCABULARY.fullmatch, own)),
        _TOKEN_SETTINGS: has_settings,
        _TEMPLATE: has_template,
        _SETTINGS: False,
    }
    replacements: dict[str, Replacement] = {}
    for kind, hides in hiding.items():
        replacements |= {name: None for name in inherited if hides and kind.fullmatch(name)}
        replacements |= {name: adapter.folder / name for name in own if kind.fullmatch(name)}
    if has_settings and not has_template:
        template = base.json(_TOKENIZER_CONFIG).get("chat_template")
        if template:
            settings = adapter.json(_TOKENIZER_CONFIG) | {"chat_template": template}
            replacements[_TOKENIZER_CONFIG] = as_file(settings)
    return base.overlaid(adapter.folder, replacements)


def _names(files: SideFiles) -> list[str]:
    names = files.names_in()
    if (inner := "additional_chat_templates") in names:
        names += [f"{inner}/{name}" for name in files.names_in(inner)]
    return names


def with_stop_token(merged: SideFiles, base: SideFiles) -> SideFiles:
    """Make generation stop at the adapter's EOS token too, if that is not the base's.

    transformers takes its stop tokens from a config, which peft does not save with an adapter.
    """
    text = _eos_text(merged)
    if text is None or text == _eos_text(base):
        return merged
    number = _number_of(text, merged)
    name = _GENERATION_CONFIG if merged.has(_GENERATION_CONFIG) else "config.json"
    if number is None or not merged.has(name):
        return merged
    config = merged.json(name)
    stated = config.get("eos_token_id", merged.json("config.json").get("eos_token_id"))
    stops = stated if isinstance(stated, list) else [] if stated is None else [stated]
    if number in stops:
        return merged
    config["eos_token_id"] = [number, *stops]
    return merged.overlaid(merged.folder, {name: as_file(config)})


def _eos_text(files: SideFiles) -> str | None:
    token = files.json(_TOKENIZER_CONFIG).get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _number_of(text: str, files: SideFiles) -> int | None:
    """The id of a special token, which transformers lists among the added tokens when it saves."""
    by_id = files.json(_TOKENIZER_CONFIG).get("added_tokens_decoder")
    tokenizer = read_tokenizer_json(files)
    try:
        ids = {token["content"]: int(number) for number, token in (by_id or {}).items()}
        added = tokenizer[0].get("added_tokens") if tokenizer else None
        ids |= {token["content"]: int(token["id"]) for token in added or []}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise QtoolError("damaged", "the tokenizer's list of added tokens is malformed") from None
    return ids.get(text)
