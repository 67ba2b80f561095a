"""A budget's choice as `--rules`, which give the same output with no other option."""

import glob
from typing import Any

from qtool.arrays import Array
from qtool.kernels.dtypes import OUTPUT_FLOATS
from qtool.planning.output import Output
from qtool.planning.requests import Wanted
from qtool.results.records import Record
from qtool.schemes.settings import KEEP, OUTPUT_KEYS, Settings
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import TYPES


def as_rules(output: Output, wanted: Wanted) -> Record:
    """A tensor that the budget kept, or that was not selected, gets a rule that keeps it."""
    rules = Record()
    for model in output.models:
        selected = {tensor.name for tensor in model.selected}
        for name, tensor in model.tensors.items():
            settings = wanted.get(model.prefix + name)
            is_left_out = name not in selected and len(tensor.shape) >= 2
            if settings is None and (is_left_out or tensor.quantized):
                is_named = _own_type_keeps(tensor, model.destination.is_gguf)
                settings = Settings(type=tensor.type) if is_named else KEEP
            if settings:
                rules[glob.escape(model.prefix + name)] = _as_rule(settings)
    return rules


def _own_type_keeps(tensor: Tensor, into_gguf: bool) -> bool:
    """Whether a rule that names the tensor's own type leaves its bytes alone."""
    if tensor.quantized:
        is_writable = tensor.type in TYPES and bool(TYPES[tensor.type].block_type)
        return into_gguf and tensor.layout == "gguf" and is_writable
    return tensor.type in OUTPUT_FLOATS


def _as_rule(settings: Settings) -> Record:
    said = settings.said().items()
    return Record(
        (key, _as_json(value)) for key, value in said if key in OUTPUT_KEYS and key != "like"
    )


def _as_json(value: Any) -> Any:
    if isinstance(value, Array):
        return value.load().tolist()
    return list(value) if isinstance(value, tuple) else value
