"""An MLX folder as the config and tensors that transformers loads."""

import re
from collections.abc import Mapping

from qtool.conversion.converted import Restored
from qtool.conversion.mlx.families import FAMILIES
from qtool.conversion.mlx.rules import CONVOLUTIONS, in_dtype, mlx_rules
from qtool.conversion.mlx.settings import OUTER_ENTRIES, TEXT
from qtool.conversion.tensors import restore_rules
from qtool.errors import Finding, QtoolError, listing
from qtool.jsontext import Json
from qtool.models.architectures import ARCHITECTURES
from qtool.models.config import quantization_of
from qtool.models.identify import model_of_folder, variant_of_folder
from qtool.models.rules.architecture import Architecture, Variant
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.steps import Stack
from qtool.models.rules.tensors import TensorRule
from qtool.schemes.tensor import Tensor

_STACKED_EXPERTS = re.compile(r"(.*\.(mlp|block_sparse_moe))\.switch_mlp\.(\w+)\.(weight|bias)")
_MIXTRAL_PARTS = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def from_mlx(
    config: Json, tensors: Mapping[str, Tensor], like: Mapping[str, Tensor] | None = None
) -> Restored:
    """`like` are the tensors of the same model in transformers' folder, whose forms are followed.

    Without those, a multimodal model becomes its language model, where transformers has a class
    for that alone.
    """
    try:
        restored = _of_known_model(config, tensors, like)
    except QtoolError as error:
        if error.code not in ("damaged", "unsupported", "limit", "shape"):
            raise
        restored = None  # the config makes no sense, which is for `check` to say
    return restored or _of_unknown_model(config, tensors)


def _of_known_model(
    config: Json, tensors: Mapping[str, Tensor], like: Mapping[str, Tensor] | None
) -> Restored | None:
    heads = {name: tensor for name, tensor in tensors.items() if name.endswith("lm_head.weight")}
    model = model_of_folder(config, heads)
    variant = model and variant_of_folder(config, type(model))
    family = variant and FAMILIES.get(variant.text_model_type or variant.model_type)
    if not (model and variant and family):
        return None

    prefix = family.prefix if any(name.startswith(family.prefix) for name in tensors) else ""
    forms = {n: t for n, t in (like or {}).items() if not n.endswith("lm_head.weight")}
    rules = mlx_rules(model, forms | heads, family, prefix)
    if any(name.endswith(CONVOLUTIONS) and t.shape[-1:] != (1,) for name, t in tensors.items()):
        # By this sign mlx-lm too knows that the norms are still as transformers has them.
        rules = [rule for rule in rules if not rule.changes_values]
    rules = [rule for rule in rules if _is_there(rule, tensors)]
    made, source_names = restore_rules(rules, tensors)

    restored = Restored(config | {"model_type": variant.model_type}, {}, {}, {})
    if like is None and variant.text_model_type:
        restored.config = _text_config(config, model, variant) or restored.config
    stored_names = {model.standard_name(name): name for name in like or ()}
    for name, tensor in made.items():
        tensor.name = stored_names.get(name) or _saved_name(model, name, restored.config)
        restored.tensors[tensor.name] = in_dtype(tensor, tensors[source_names[name][0]].type)
        restored.source_names[tensor.name] = source_names[name]
    used = {name for rule in rules for name in rule.targets}
    others = {name: tensor for name, tensor in tensors.items() if name not in used}
    towers = [name for name in others if model.spare(model.standard_name(name)) == "tower"]
    restored.tensors |= {name: tensor for name, tensor in others.items() if name not in towers}
    restored.findings += _tower_findings(towers, is_needed=like is None and TEXT in restored.config)
    return restored


def _is_there(rule: TensorRule, tensors: Mapping[str, Tensor]) -> bool:
    shapes = {name: tensors[name].shape for name in rule.targets if name in tensors}
    return shapes == rule.target_shapes


def _text_config(config: Json, model: Architecture, variant: Variant) -> Json | None:
    """The language model by itself, if transformers has a class for that."""
    variants = (each for architecture in ARCHITECTURES.values() for each in architecture.variants)
    classes = (each.classes[0] for each in variants if each.model_type == variant.text_model_type)
    if (own := next((name for name in classes if name.endswith("ForCausalLM")), None)) is None:
        return None
    named = {"architectures": [own], "model_type": variant.text_model_type}
    outer = {key: config[key] for key in OUTER_ENTRIES if config.get(key) is not None}
    tying = {"tie_word_embeddings": not model.has_own_head}
    described = {"quantization_config": found} if (found := quantization_of(config)) else {}
    return ModelConfig(config).part(TEXT) | outer | tying | named | described


def _saved_name(model: Architecture, name: str, config: Json) -> str:
    name = model.saved_name(name)
    if TEXT in config and name.startswith("model.") and ".language_model." not in name:
        return name.replace("model.", "model.language_model.", 1)
    return name


def _tower_findings(towers: list[str], is_needed: bool) -> list[Finding]:
    findings = []
    if towers:
        message = f"only the text model is read, without {listing(towers)}"
        findings.append(Finding("dropped", "warning", message))
    if is_needed:
        message = (
            "transformers has this model only with a vision tower, which is not read from MLX; the "
            "folder runs on text, and loads with random weights in the tower"
        )
        findings.append(Finding("vision", "warning", message))
    return findings


def _of_unknown_model(config: Json, tensors: Mapping[str, Tensor]) -> Restored:
    """Most of mlx-lm's models differ from transformers' only in that their experts are stacked."""
    restored = Restored(config, {}, {}, {})
    for name, tensor in tensors.items():
        made = {name: tensor}
        if (found := _STACKED_EXPERTS.fullmatch(name)) and len(tensor.shape) > 1:
            mixture, kind, part, ending = found.groups()
            part = part if kind == "mlp" else _MIXTRAL_PARTS.get(part, part)
            names = (f"{mixture}.experts.{n}.{part}.{ending}" for n in range(tensor.shape[0]))
            rule = TensorRule(dict.fromkeys(names, tensor.shape[1:]), (name,), (Stack(),))
            made = rule.backward([tensor])
        restored.tensors |= made
        restored.source_names |= dict.fromkeys(made, (name,))
    message = (
        f"qtool does not know the architecture {config.get('model_type')!r:.60}, so apart from its "
        "experts the tensors keep MLX's names; see that transformers reports none as missing"
    )
    restored.findings.append(Finding("names", "note", message))
    return restored
