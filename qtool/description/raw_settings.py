"""Comparing the settings that no architecture's rules cover, as they are spelled.

Without rules, qtool cannot tell what an absent setting stands for. So as a rule only two values
that are both stated, and differ, are an error.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from qtool.description.outline import text_config
from qtool.description.reading import Description, FolderDescription, GgufDescription
from qtool.errors import Finding, QtoolError, listing
from qtool.jsontext import Json
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.header import in_full
from qtool.models.rules.keys import are_alike, shortest
from qtool.models.rules.rotary import with_rope_parameters

#: The settings of a config that change the output and that no tensor's shape gives away.
_COMPUTATION = re.compile(
    r"rope_parameters\..*|rotary_\w+|\w*alibi\w*|\w*norm_eps\w*|\w+_(act|activation)|"
    r"activation_function|\w*_heads?|\w+_multiplier|\w+_softcapping|\w+_scal(e|ar|ing_factor)|"
    r"layer_types|num_experts_per_tok|norm_topk_prob|scoring_func|(use_)?parallel_\w+"
)
#: What llama.cpp assumes for any architecture, by the key after the architecture's name.
_ASSUMED = {"rope.freq_base": 10000.0, "rope.scaling.factor": 1.0, "rope.scaling.attn_factor": 1.0}
#: Keys that only repeat what the tensors show, or that say how far a model may be run.
_HARMLESS = ("context_length", "vocab_size", "rope.scaling.finetuned")
#: These say that the weights are stored in another basis.
_TRANSFORMS = "prism."
#: Keys that every converter copies from the config as they are, with their names there.
_COPIED = {
    "rope.freq_base": ("rope_parameters.rope_theta",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "layer_norm_epsilon"),
    "attention.head_count": ("num_attention_heads", "n_head"),
    "expert_used_count": ("num_experts_per_tok",),
}


def raw_differences(a: Description, b: Description) -> Iterator[Finding]:
    have_rules = bool(a.model and b.model)
    if isinstance(a, GgufDescription) and isinstance(b, GgufDescription):
        ours, theirs = a.outline.architecture, b.outline.architecture
        if ours == theirs:
            yield from _between_keys(_unread_keys(a), _unread_keys(b), ours)
        elif not have_rules:
            yield _differs("general.architecture", ours, theirs)
    elif isinstance(a, GgufDescription) and isinstance(b, FolderDescription):
        yield from _between_formats(b, a, have_rules, is_file_a=True)
    elif isinstance(a, FolderDescription) and isinstance(b, GgufDescription):
        yield from _between_formats(a, b, have_rules, is_file_a=False)
    elif isinstance(a, FolderDescription) and isinstance(b, FolderDescription) and not have_rules:
        yield from _between_configs(_flattened(a.config), _flattened(b.config))


def _between_configs(a: Json, b: Json) -> Iterator[Finding]:
    for name in filter(_COMPUTATION.fullmatch, a):
        if name in b and not _are_equal(a[name], b[name]):
            yield _differs(name, a[name], b[name])


def _between_formats(
    folder: FolderDescription, file: GgufDescription, have_rules: bool, is_file_a: bool
) -> Iterator[Finding]:
    keys, architecture = _unread_keys(file), file.outline.architecture
    if not have_rules:
        config = _flattened(folder.config)
        # Where a rope is stretched, a converter may do that by changing the base.
        if config.get("rope_parameters.rope_type") != "default":
            config.pop("rope_parameters.rope_theta", None)
        header = file.header
        for key, names in _COPIED.items():
            stated = next((config[name] for name in names if name in config), None)
            values = [stated, shortest(header.get(key))]
            if all(type(v) in (int, float) for v in values) and not _are_equal(*values):
                yield _differs(header.full_name(key), *(values[::-1] if is_file_a else values))
        keys = {key: value for key, value in keys.items() if not key.startswith(f"{architecture}.")}
    yield from _between_keys(*((keys, {}) if is_file_a else ({}, keys)), architecture)


def _between_keys(a: Json, b: Json, architecture: str | None) -> Iterator[Finding]:
    one_sided: dict[tuple[str, bool], list[str]] = {}
    for key in a | b:
        is_read = key.startswith((f"{architecture}.", _TRANSFORMS))
        assumed = _ASSUMED.get(key.removeprefix(f"{architecture}."))
        ours, theirs = a.get(key, assumed), b.get(key, assumed)
        # Publishers sign their files with text, under names of their own.
        is_signature = not is_read and isinstance(theirs if ours is None else ours, str)
        if is_signature or _are_equal(ours, theirs):
            continue
        if is_read and ours is not None and theirs is not None:
            yield _differs(key, ours, theirs)
        else:
            side = "B" if key in b else "A"
            one_sided.setdefault((side, key.startswith(_TRANSFORMS)), []).append(key)
    for (side, is_transform), keys in one_sided.items():
        message = f"{side} has the key {listing(keys)}, which qtool does not know"
        if is_transform:
            yield Finding("settings", "error", f"{message}, and which changes what it computes")
        else:
            yield Finding("settings", "warning", f"{message}, and which may change the output")


def _unread_keys(file: GgufDescription) -> Json:
    """The keys that may bear on the output and that no rule reads, with their values."""
    header = file.reading.header if file.reading else file.header
    harmless = set(map(header.full_name, _HARMLESS))
    unread = (key for key in header.unknown_keys() if key not in harmless)
    return {key: shortest(in_full(file.keys[key])) for key in unread}


def _flattened(config: Json) -> Json:
    """The stated settings, with the rope's spelled as transformers 5 does, and dots for nesting."""
    settings = ModelConfig(text_config(config))
    with suppress(QtoolError):
        if any(name in settings for name in ("rope_theta", "rope_parameters")):
            settings = with_rope_parameters(settings)

    def leaves(part: Json, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
        for name, value in part.items():
            if isinstance(value, dict) and depth:
                yield from leaves(value, f"{prefix}{name}.", depth - 1)
            elif value is not None:
                yield prefix + name, value

    return dict(leaves(settings.entries, "", depth=2))


def _are_equal(a: Any, b: Any) -> bool:
    """A list of one number stands for that number in every layer."""
    if isinstance(a, list) != isinstance(b, list):
        items, single = (a, b) if isinstance(a, list) else (b, a)
        return all(are_alike(item, single) for item in items)
    return are_alike(a, b)


def _differs(name: str, a: Any, b: Any) -> Finding:
    return Finding("settings", "error", f"{name} is {a!r:.80} in A, and {b!r:.80} in B")
