"""A model's defaults for sampling, between `generation_config.json` and GGUF's keys."""

from qtool.errors import Finding, QtoolError, reason_of
from qtool.formats.gguf.values import Keys, value_of
from qtool.jsontext import Json
from qtool.models.rules.header import in_full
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
_SUPPRESSED = "tokenizer.ggml.suppress_tokens"
_KNOWN_TO_TRANSFORMERS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def sampling_keys(folder: SideFiles, findings: list[Finding]) -> Keys:
    given, keys = folder.json("generation_config.json"), {}
    for name, (key, value_type) in _SAMPLING.items():
        try:
            if given.get(name) is not None:
                keys[f"general.sampling.{key}"] = value_of(given[name], value_type)
        except QtoolError as error:
            message = f"{name} in generation_config.json is left out: {reason_of(error)}"
            findings.append(Finding("model_card", "warning", message))
    suppressed = given.get("suppress_tokens")
    if isinstance(suppressed, list) and suppressed and all(type(n) is int for n in suppressed):
        keys[_SUPPRESSED] = value_of(suppressed, "int32[]")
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
    if _SUPPRESSED in keys and keys[_SUPPRESSED].type == "int32[]":
        settings["suppress_tokens"] = in_full(keys[_SUPPRESSED])
    return settings | {"do_sample": True} if is_sampled else settings
