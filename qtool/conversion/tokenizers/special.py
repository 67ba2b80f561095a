"""The tokens that begin and end a text, and the templates of a chat."""

import re
from typing import Any

from qtool.conversion.tokenizers.files import TokenizerFiles
from qtool.formats.gguf.values import Keys, array_of, value_of
from qtool.jsontext import Json

#: transformers' word for each role, and llama.cpp's.
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding"}
_ROLES |= {"mask": "mask", "eot": "eot"}
_TEMPLATE, _MORE_TEMPLATES = "tokenizer.chat_template", "additional_chat_templates"


def special_keys(files: TokenizerFiles, config: Json, size: int, states_bos: bool) -> Keys:
    """`states_bos`: whether a key is to say so even if no BOS is added."""
    texts = {role: _content(files.config.get(f"{role}_token")) for role in (*_ROLES, "cls")}
    texts |= {"bos": texts["bos"] or texts["cls"], "eos": texts["eos"] or texts["sep"], "eot": None}
    adds = {
        role: files.config[f"add_{role}_token"]
        for role in ("bos", "eos", "sep")
        if isinstance(files.config.get(f"add_{role}_token"), bool)
    }
    adds |= _post_processing(files, texts)
    if states_bos and files.document:
        adds.setdefault("bos", False)
    numbers = {token["content"]: number for number, token in files.added().items()}
    keys = {f"tokenizer.ggml.add_{role}_token": value_of(flag) for role, flag in adds.items()}
    for role, word in _ROLES.items():
        stated = (
            part.get(f"{role}_token_id") for part in (config, config.get("text_config") or {})
        )
        for number in (numbers.get(texts[role]), *stated):
            number = number[0] if isinstance(number, list) and number else number
            if type(number) is int and 0 <= number < size:
                keys.setdefault(f"tokenizer.ggml.{word}_token_id", value_of(number))
    return keys


def _content(token: str | Json | None) -> str | None:
    return token["content"] if isinstance(token, dict) else token


def _post_processing(files: TokenizerFiles, texts: dict[str, str | None]) -> dict[str, bool]:
    """Which tokens are put around a text. Those take their roles in `texts`."""
    adds: dict[str, bool] = {}
    for step in files.steps("post_processor"):
        if step["type"] == "ByteLevel":
            adds = {"bos": False, "eos": False} | adds
        elif step["type"] in ("RobertaProcessing", "BertProcessing"):
            adds |= {"bos": True, "eos": True, "sep": True}
            texts |= {"bos": step["cls"][0], "eos": step["sep"][0], "sep": step["sep"][0]}
        elif step["type"] == "TemplateProcessing":
            single, pair = (
                [item.get("SpecialToken", {}).get("id") for item in step.get(kind) or [{}]]
                for kind in ("single", "pair")
            )
            if single[0]:
                adds["bos"], texts["bos"] = True, single[0]
            if single[-1]:
                texts["eot"] = None if texts["eos"] == single[-1] else texts["eos"]
                adds["eos"], texts["eos"] = True, single[-1]
            if between := pair[1 + bool(single[0]) : -1 - bool(single[-1])]:
                adds["sep"] = between[0] in (texts["sep"], texts["eos"]) and not single[-1]
                texts["sep"] = texts["sep"] or (texts["eos"] if adds["sep"] else None)
    return adds


def template_keys(files: TokenizerFiles) -> Keys:
    folder = files.folder
    given: Any = folder.text("chat_template.jinja")
    given = given or folder.json("chat_template.json").get("chat_template")
    given = given or files.config.get("chat_template") or []
    templates = (
        {"default": given} if isinstance(given, str) else {t["name"]: t["template"] for t in given}
    )
    for name in folder.names_in(_MORE_TEMPLATES):
        if name.endswith(".jinja"):
            templates[name.removesuffix(".jinja")] = folder.text(f"{_MORE_TEMPLATES}/{name}") or ""
    named = {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in templates.items()}
    keys = {_TEMPLATE: value_of(named.pop("default"), "string")} if "default" in named else {}
    keys |= {f"{_TEMPLATE}.{name}": value_of(text, "string") for name, text in named.items()}
    return keys | ({f"{_TEMPLATE}s": array_of(named, "string")} if named else {})
