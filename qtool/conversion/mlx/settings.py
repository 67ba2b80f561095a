"""The config from which mlx-lm computes what transformers does, and what stands in the way.

mlx-lm has defaults of its own, and passes over entries that it does not know, such as the
`rope_parameters` of transformers 5. So every setting is stated, in the spelling that it reads.
transformers reads the same model from the result.
"""

import math
from collections.abc import Iterator

from qtool.conversion.mlx.family import UNSCALED, Family
from qtool.errors import Finding
from qtool.jsontext import Json
from qtool.models.rules.architecture import Architecture, Variant
from qtool.models.rules.config import FULL, SLIDING, ModelConfig
from qtool.models.rules.keys import FixedSetting, are_alike
from qtool.models.rules.rotary import ORIGINAL_CONTEXT, Rotary, yarn_magnitude

TEXT = "text_config"
#: What belongs to the folder as a whole, and so lies outside `text_config`.
OUTER_ENTRIES = ("dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id")
_TOWER_CONFIGS = ("vision_config", "audio_config")
#: Entries of a completed config that are not the language model's own.
_NOT_SETTINGS = ("architectures", "pooling", "dense_layers", *_TOWER_CONFIGS)
#: Of the settings that an architecture's rules fix, mlx-lm reads this one.
_READ = "norm_topk_prob"


def mlx_config(original: Json, model: Architecture, variant: Variant, family: Family) -> Json:
    text = _text_settings(original, model, variant, family)
    is_wrapped = bool(variant.text_model_type)
    if is_wrapped and family.is_never_wrapped:
        return {key: original[key] for key in OUTER_ENTRIES if key in original} | text
    if not is_wrapped and not family.wrapper:
        return {"architectures": original.get("architectures") or [variant.classes[0]]} | text
    outer = {key: value for key, value in original.items() if key not in _TOWER_CONFIGS}
    if not is_wrapped:
        outer = {"architectures": original.get("architectures"), "model_type": family.wrapper}
    repeated = (*OUTER_ENTRIES, "vocab_size", "tie_word_embeddings")
    stated = {key: text[key] for key in repeated if text.get(key) is not None}
    kept = {key: outer[key] for key in OUTER_ENTRIES if outer.get(key) is not None}
    return outer | stated | kept | {TEXT: text}


def _text_settings(original: Json, model: Architecture, variant: Variant, family: Family) -> Json:
    config = model.config
    given = ModelConfig(original).part(TEXT) if variant.text_model_type else original
    settings = {
        name: value
        for name, value in config.entries.items()
        if name not in _NOT_SETTINGS and (value is not None or given.get(name, "") is None)
    }
    settings["model_type"] = family.model_type or settings["model_type"]
    settings["tie_word_embeddings"] = family.head != "own" and not model.has_own_head
    settings["num_key_value_heads"] = config.kv_heads
    if "kv_lora_rank" not in config and "head_dim" not in family.assumes:
        settings["head_dim"] = config.head_dim
    own = family.entries(config)
    if "rope_parameters" in config:
        settings |= _rope_entries(config, family, usual=own.pop("rope_parameters", {}))
    settings |= own
    if settings.get("layer_types") is None:  # or transformers takes Mistral for Ministral
        settings.pop("layer_types", None)
    for name, spelling in variant.spellings.items():
        settings.pop(spelling, None)
        if name in settings:
            settings[spelling] = settings.pop(name)
    return settings


def _ropes(config: ModelConfig) -> dict[str, Rotary]:
    """By the type of layer. Without a rope for sliding layers, that of the others serves all."""
    parameters = config.part("rope_parameters")
    by_type = {kind: parameters[kind] for kind in (FULL, SLIDING) if kind in parameters}
    return {
        kind: Rotary(ModelConfig(own), config.head_dim, config.context)
        for kind, own in (by_type or {FULL: parameters}).items()
    }


def _rope_entries(config: ModelConfig, family: Family, usual: Json) -> Json:
    ropes = _ropes(config)
    stated = {kind: usual | _rope_parameters(rope) for kind, rope in ropes.items()}
    if family.has_rope_per_layer_type:
        return {"rope_parameters": stated}
    rope = stated[FULL]
    entries = {
        "rope_parameters": stated if SLIDING in stated else rope,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if ropes[FULL].kind == "default" else rope,
    }
    if ropes[FULL].kind == "longrope":
        entries[ORIGINAL_CONTEXT] = rope[ORIGINAL_CONTEXT]
    if "partial_rotary_factor" in rope:
        entries["partial_rotary_factor"] = rope["partial_rotary_factor"]
    return entries


def _rope_parameters(rope: Rotary) -> Json:
    stated = {name: value for name, value in rope.parameters.entries.items() if value is not None}
    stated.pop("type", None)
    if rope.kind == "default":
        return stated
    stated |= {"type": rope.kind, "factor": rope.factor}
    if rope.kind in ("llama3", "yarn", "longrope"):
        stated[ORIGINAL_CONTEXT] = rope.original_context
    if rope.kind == "yarn" and rope.factor > 1 and not are_alike(rope.magnitude, _magnitude(rope)):
        # mlx-lm does not read `attention_factor`, which transformers prefers to `mscale`.
        wanted = rope.magnitude * yarn_magnitude(rope.factor, stated.get("mscale_all_dim", 0))
        mscale = (wanted - 1) / (0.1 * math.log(rope.factor))
        stated |= {"attention_factor": rope.magnitude, "mscale": mscale}
    return stated


def _magnitude(rope: Rotary) -> float:
    """The factor that mlx-lm puts on the rotated parts of queries and keys."""
    if rope.kind == "longrope":
        return rope.but(attention_factor=None, factor=None).magnitude
    if rope.kind != "yarn":
        return 1.0
    of_all = yarn_magnitude(rope.factor, rope.parameters.get("mscale_all_dim", 0))
    return yarn_magnitude(rope.factor, rope.parameters.get("mscale", 1)) / of_all


def setting_findings(model: Architecture, family: Family) -> list[Finding]:
    """An error for each thing that mlx-lm would compute differently, unless it is a known habit."""
    config = model.config
    findings = [
        Finding("settings", "error", f"mlx-lm would not compute what transformers does: {obstacle}")
        for obstacle in _obstacles(model, family)
    ]
    if habit := family.habit and family.habit(config):
        findings.append(Finding("settings", "note", habit))
    if _loses_window(config, family) and family.window != "none":
        message = f"mlx-lm ignores this sliding window, so is exact for {config.window:,} tokens"
        findings.append(Finding("settings", "warning", message))
    return findings


def _loses_window(config: ModelConfig, family: Family) -> bool:
    applies = family.window == "listed" or (family.window == "mixed" and FULL in config.layer_types)
    return not applies and (config.window or config.context) < config.context


def _obstacles(model: Architecture, family: Family) -> Iterator[str]:
    config = model.config
    if not model.needs_head:
        yield "this is an embedder, and mlx-lm runs only models that predict tokens"
    elif family.head == "tied" and model.has_own_head:
        yield "its output head differs from the embedding, and mlx-lm always ties them here"
    for rule in (rule for rule in model.key_rules if isinstance(rule, FixedSetting)):
        if rule.setting != _READ and (value := config.get(rule.setting)) not in rule.values:
            yield f"{rule.setting} in config.json is {value!r:.60}"
    for name, assumed in family.assumes.items():
        assumed = assumed(config) if callable(assumed) else assumed
        if (value := config.get(name, assumed)) != assumed:
            yield f"{name} in config.json is {value!r:.60}, and mlx-lm assumes {assumed}"
    if obstacle := family.obstacle and family.obstacle(config):
        yield obstacle
    if _loses_window(config, family) and family.window == "none":
        yield "it has no sliding_window for this architecture"
    if "rope_parameters" in config:
        yield from _rope_obstacles(config, family)


def _rope_obstacles(config: ModelConfig, family: Family) -> Iterator[str]:
    for layers, rope in _ropes(config).items():
        written = Rotary(ModelConfig(_rope_parameters(rope)), rope.dims, rope.context)
        if rope.kind not in (family.ropes if layers == FULL else UNSCALED):
            yield f"it has no rope_type {rope.kind!r:.30} for this architecture's {layers}"
        elif not are_alike(rope.magnitude, _magnitude(written)):
            yield f"it cannot give this rope an attention factor of {rope.magnitude:.4g}"
        elif rope.kind == family.rope_of_habit:
            continue
        elif rope.parameters.get("truncate") is False:
            yield "it always truncates YaRN's range"
        elif rope.parameters.get("short_factor") != rope.parameters.get("long_factor"):
            yield "it has only a rope's long factors"
