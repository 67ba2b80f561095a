"""A Hugging Face folder as the config and tensors that mlx-lm's own converter would give it."""

from dataclasses import dataclass, field, replace

from qtool.arrays import Array
from qtool.conversion.converted import ModelFolder
from qtool.conversion.mlx.families import FAMILIES
from qtool.conversion.mlx.rules import in_dtype, mlx_rules
from qtool.conversion.mlx.settings import TEXT, mlx_config, setting_findings
from qtool.conversion.tensors import Origin, forward_rules
from qtool.conversion.to_gguf import model_and_tensors
from qtool.errors import Finding, listing
from qtool.jsontext import Json
from qtool.models.audit import Audit, audit_checkpoint
from qtool.models.identify import model_of_folder, variant_of_folder
from qtool.models.rules.steps import Permute, Split, Stack, Step, Transpose, run_forward
from qtool.models.rules.tensors import filled
from qtool.schemes.scaled import Scaled
from qtool.schemes.tensor import Tensor


@dataclass
class MlxModel:
    config: Json
    tensors: dict[str, Tensor]
    #: How each tensor was made, unless all are as in the source.
    origins: dict[str, Origin] = field(default_factory=dict)
    #: An error among them is a refusal, unless its code is allowed.
    findings: list[Finding] = field(default_factory=list)


def to_mlx(source: ModelFolder, dtype: str) -> MlxModel:
    """A model that is not known keeps its config and its names, with an error."""
    known = model_of_folder(source.config, source.tensors, source.files)
    variant = known and variant_of_folder(source.config, type(known))
    family = variant and FAMILIES.get(variant.text_model_type or variant.model_type)
    if not (variant and family):
        name = source.config.get("model_type") or source.config.get("architectures")
        message = (
            f"qtool cannot tell what mlx-lm would compute for the architecture {name!r:.80}; make "
            "a float folder with `mlx_lm.convert`, which qtool can then quantize"
        )
        refusal = Finding("settings", "error", message)
        return MlxModel(source.config, dict(source.tensors), findings=[refusal])

    model, tensors = model_and_tensors(source)
    audit = audit_checkpoint(model, tensors)
    config = mlx_config(source.config, model, variant, family)
    rules = mlx_rules(model, tensors, family, prefix=family.prefix if TEXT in config else "")
    made, origins = forward_rules(rules, tensors)
    for name, origin in origins.items():
        made[name] = _with_codes(in_dtype(made[name], origin.sources[0].type), origin)
    for rule in rules:
        if rule.optional and rule.targets[0] not in made:  # mlx-lm insists on every bias
            for name, shape in rule.target_shapes.items():
                made[name] = in_dtype(filled(name, shape, rule.absent_value), dtype)
    drafts = [n for rule in model.rules if rule.draft for n in rule.sources if n in tensors]
    findings = audit.findings() + setting_findings(model, family) + _left_out(audit, drafts)
    return MlxModel(config, made, origins, findings)


def _with_codes(tensor: Tensor, origin: Origin) -> Tensor:
    """Where the steps only move whole rows, a quantized tensor keeps its codes and scales."""
    arrays, steps = [source.data for source in origin.sources], list(origin.rule.steps)
    while steps and isinstance(steps[0], Transpose):
        arrays = steps.pop(0).forward(arrays)
    parts = [array for array in arrays if isinstance(array, Scaled)]
    forms = {(p.element, p.block_shape, p.scale.dtype, not p.zero_point, not p.bias) for p in parts}
    if not steps or len(parts) < len(arrays) or len(forms) > 1:
        return tensor
    first, position = parts[0], origin.rule.targets.index(tensor.name)
    is_in_rows = first.block_shape[:-1] == (1,) * (len(first.shape) - 1)
    if not (is_in_rows and first.has_own_table and all(map(_moves_rows, steps))):
        return tensor

    def moved(role: str) -> Array | None:
        own = [getattr(part, role) for part in parts]
        return own[0] and run_forward(steps, own)[position]

    codes, scale = moved("codes"), moved("scale")
    assert codes and scale
    blocks = (*[1] * (len(codes.shape) - 1), first.block_shape[-1])
    data = Scaled(codes, first.element, scale, blocks, moved("zero_point"), moved("bias"))
    return replace(tensor, data=data)


def _moves_rows(step: Step) -> bool:
    """Experts' rows are the second of three axes, and a matrix's the first of two."""
    return isinstance(step, Stack) or (isinstance(step, Split | Permute) and step.axis in (0, 1))


def _left_out(audit: Audit, drafts: list[str]) -> list[Finding]:
    findings = []
    if towers := audit.spare.get("tower"):
        message = f"mlx-lm runs only the text model, so that is written without {listing(towers)}"
        findings.append(Finding("dropped", "warning", message))
    if drafts := [*drafts, *audit.spare.get("draft", ())]:
        message = f"left out draft layers, which mlx-lm does not run: {listing(drafts)}"
        findings.append(Finding("dropped", "note", message))
    return findings
