"""Adding a LoRA to the weight of a linear layer, an embedding, a convolution or experts."""

from collections.abc import Iterator, Mapping
from math import prod

from qtool.arrays import Array, crop, reshape, transpose
from qtool.checkpoints.adapters.arrays import LowRankUpdated, Renormalized
from qtool.checkpoints.adapters.changes import LowRank, ModuleChange
from qtool.checkpoints.adapters.config import AdapterConfig
from qtool.checkpoints.adapters.names import BaseNames
from qtool.errors import QtoolError
from qtool.jsontext import Json
from qtool.kernels.operands import Shape
from qtool.models.config import values_of

#: GPT-2's layers that store `[inputs, outputs]`, and the models in which those names mean that.
_CONV1D_LAYERS = ("c_attn", "c_fc", "c_fc2", "c_proj", "q_attn")
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
#: The parameters of a module of fused experts, in its order, and the matrices that each joins.
_EXPERT_PARAMETERS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}
#: The first peft that is sure to take the last axis of fused experts for their inputs.
_PEFT_WITH_INPUTS_LAST = (0, 20)


def wrong_base(fault: str) -> QtoolError:
    return QtoolError("wrong_base", f"{fault}; is this the model that the adapter was trained on?")


def _require_rank(found: float, name: str, config: AdapterConfig) -> None:
    if found != config.rank(name):
        message = f"it gives '{name}' rank {config.rank(name)}, but its LoRA has rank {found:g}"
        raise QtoolError("damaged", message, config.label)


def _mismatch(name: str, found: Shape, needed: Shape) -> QtoolError:
    return wrong_base(f"'{name}' is {list(found)} in the base, but its LoRA fits {list(needed)}")


def updated_weight(
    weight: Array, module: str, lora: LowRank, config: AdapterConfig, base_config: Json
) -> Array:
    """The weight of an ordinary module, with the LoRA added."""
    name = f"{module}.weight"
    if min(len(lora.a.shape), len(lora.b.shape)) < 2 or lora.b.shape[1] != lora.a.shape[0]:
        shapes = f"{list(lora.a.shape)} and {list(lora.b.shape)}"
        raise QtoolError("damaged", f"the factors of '{module}', {shapes}, cannot be multiplied")
    (rank, *inputs), outputs = lora.a.shape, lora.b.shape[0]
    target = name if config.targets_parameter(name) else module
    _require_rank(rank, target, config)
    # A convolution is a matrix whose rows hold the kernels for all the inputs.
    a, b = reshape(lora.a, (rank, prod(inputs))), reshape(lora.b, (outputs, rank))
    inputs_first = lora.is_embedding or _is_conv1d(module, config, base_config)
    needed = (*inputs, outputs) if inputs_first else (outputs, *inputs)
    if weight.shape != needed:
        raise _mismatch(name, weight.shape, needed)
    left, right = (transpose(a), transpose(b)) if inputs_first else (b, a)
    matrix = reshape(weight, (left.shape[0], right.shape[1]))
    merged: Array = LowRankUpdated(matrix, left, right, config.scale(target))
    if lora.magnitudes:
        if lora.magnitudes.size != outputs:
            message = f"'{module}' has {outputs} outputs, but {lora.magnitudes.size} magnitudes"
            raise QtoolError("damaged", message)
        merged = Renormalized(merged, reshape(lora.magnitudes, (outputs,)), int(inputs_first))
    return reshape(merged, weight.shape)


def _is_conv1d(module: str, config: AdapterConfig, base_config: Json) -> bool:
    """peft goes by the module's class, and saves `fan_in_fan_out` as the last module needed it."""
    types = values_of(base_config, "model_type")
    if not types:
        return config.fan_in_fan_out
    has_conv1d = config.fan_in_fan_out or any(each in _CONV1D_MODELS for each in types)
    return has_conv1d and module.rpartition(".")[2] in _CONV1D_LAYERS


def updated_experts(
    change: ModuleChange, base: Mapping[str, Array], names: BaseNames, config: AdapterConfig
) -> Iterator[tuple[str, Array]]:
    """The base's tensors for a module of fused experts, by name, with the LoRAs added.

    The base may store each parameter as one stack, or as a matrix or two for each expert.
    """
    module = change.module
    targeted = [name for name in _EXPERT_PARAMETERS if config.targets_parameter(f"{module}.{name}")]
    if "gate_up_proj" in targeted and "up_proj" in targeted:
        targeted.remove("up_proj")
    if len(targeted) != len(change.updates):
        raise wrong_base(f"the base has no weight for the LoRA of '{module}'")
    stacks = {name: names.find(f"{module}.{name}") for name in _EXPERT_PARAMETERS}
    shapes = {name: base[stored].shape for name, stored in stacks.items() if stored}
    for parameter, lora in zip(targeted, change.updates, strict=True):
        name = f"{module}.{parameter}"
        if stored := stacks[parameter]:
            if len(shapes[parameter]) != 3:
                raise wrong_base(f"'{stored}' is no stack of experts")
            count, *matrix = shapes[parameter]
            inputs_first = _stores_inputs_first(shapes)
            left, right = _factors(name, lora, count, tuple(matrix), inputs_first, config)
            yield stored, LowRankUpdated(base[stored], left, right, config.scale(name))
        else:
            yield from _updated_one_by_one(module, parameter, lora, base, names, config)


def _stores_inputs_first(shapes: dict[str, Shape]) -> bool:
    """Whether stacks of experts are `[experts, inputs, outputs]`, as gpt-oss has them."""
    gate_up, down = shapes.get("gate_up_proj"), shapes.get("down_proj")
    return bool(gate_up and down and gate_up[1:] == (down[-1], 2 * down[-2]))


def _factors(
    name: str, lora: LowRank, count: int, matrix: Shape, inputs_first: bool, config: AdapterConfig
) -> tuple[Array, Array]:
    """Stacks of left and right factors, whose products are `count` matrices of shape `matrix`.

    `lora.a` is `[experts * rank, n]` and `lora.b` is `[m, rank * experts]`. Whether `m` is the
    rows or the columns varies with the model and with peft's version, so the shapes decide.
    """
    rank = config.rank(name)
    if len(lora.a.shape) != 2 or lora.b.shape[1:] != lora.a.shape[:1]:
        raise QtoolError("damaged", f"the factors of '{name}' cannot be multiplied")
    fitting = lora.b.shape[0], lora.a.shape[1]
    if lora.a.shape[0] != rank * count or matrix not in (fitting, fitting[::-1]):
        raise _mismatch(name, (count, *matrix), (lora.a.shape[0] // rank, *fitting))
    a = reshape(lora.a, (count, rank, fitting[1]))
    b = transpose(reshape(lora.b, (fitting[0], rank, count)), (2, 0, 1))
    is_square = matrix[0] == matrix[1]
    if is_square and not inputs_first and () < config.peft_version < _PEFT_WITH_INPUTS_LAST:
        message = (
            f"the experts' matrices in '{name}' are square, and versions of peft as old as this "
            "adapter's disagree on which way round their LoRA goes; merge it with that peft"
        )
        raise QtoolError("unsupported", message)
    is_transposed = inputs_first if is_square else matrix != fitting
    return (transpose(a, (0, 2, 1)), transpose(b, (0, 2, 1))) if is_transposed else (b, a)


def _updated_one_by_one(
    module: str,
    parameter: str,
    lora: LowRank,
    base: Mapping[str, Array],
    names: BaseNames,
    config: AdapterConfig,
) -> Iterator[tuple[str, Array]]:
    name, parts = f"{module}.{parameter}", _EXPERT_PARAMETERS[parameter]
    experts: list[list[str]] = []  # for each, the names of its matrices
    while True:
        found = [names.find(f"{module}.{len(experts)}.{part}.weight") for part in parts]
        if None in found:
            break
        experts.append(list(filter(None, found)))
    shapes = {base[stored].shape for expert in experts for stored in expert}
    if len(shapes) != 1 or len(shape := shapes.pop()) != 2:
        raise wrong_base(f"the base has no experts' matrices of one shape for '{name}'")
    rows, columns = shape
    left, right = _factors(name, lora, len(experts), (rows * len(parts), columns), False, config)
    rank, scale = config.rank(name), config.scale(name)
    for number, expert in enumerate(experts):
        own_right = _matrix_of(right, number, slice(0, rank))
        for position, stored in enumerate(expert):
            own_left = _matrix_of(left, number, slice(position * rows, (position + 1) * rows))
            yield stored, LowRankUpdated(base[stored], own_left, own_right, scale)


def _matrix_of(stack: Array, number: int, rows: slice) -> Array:
    part = crop(stack, (slice(number, number + 1), rows, slice(0, stack.shape[2])))
    return reshape(part, part.shape[1:])
