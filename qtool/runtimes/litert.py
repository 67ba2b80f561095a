"""TFLite models, on LiteRT's reference kernels."""

import importlib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from qtool.errors import QtoolError
from qtool.formats.base import Contents
from qtool.formats.graphs import Names
from qtool.formats.tflite.model import GraphTensor, Subgraph
from qtool.kernels.dtypes import integer_bits
from qtool.layouts.producers.tflite import COMPILED, codes_at_ends
from qtool.layouts.shared.traces import Trace, TracedOperator
from qtool.runtimes.graphs import Computed, GraphJob, Kept, Port, Program, copy, refusal
from qtool.schemes.tensor import Activation

#: How TensorFlow's converter names the tensor of a signature's input.
_SIGNATURE = re.compile(r"serving_default_(.+?)(:0)?", re.DOTALL)


def program(model: Contents, activations: Mapping[str, Activation]) -> Program:
    graph: Subgraph = model.facts.subgraphs[0]
    for operator in graph.operators:
        if operator.op in COMPILED:
            message = f"its operator '{operator.op}' runs only on {COMPILED[operator.op]}"
            raise QtoolError("unsupported", f"{message}; trace the model from before compiling")
    made = [*graph.inputs, *(index for operator in graph.operators for index in operator.outputs)]
    if strays := [index for index in made if index not in graph.values and index != -1]:
        raise QtoolError("damaged", f"it names tensor {strays[0]}, of {len(graph.values)} in all")
    unique = Names().unique
    names = {at: unique(graph.values[at].name) for at in dict.fromkeys(made) if at in graph.values}

    def named(indices: Sequence[int]) -> list[str]:
        return [names[index] for index in indices if index in names]

    steps = [
        TracedOperator(number, operator.op, "", named(operator.inputs), named(operator.outputs))
        for number, operator in enumerate(graph.operators)
    ]
    codes = codes_at_ends(graph)
    ports = [
        _port(names[at], at, graph.values[at], activations.get(names.get(codes[at], "")))
        for at in graph.inputs
        if at in names
    ]
    kept = {name: _kept(index, graph.values[index]) for index, name in names.items()}
    return Program(ports, Trace("", named(graph.inputs), named(graph.outputs), steps, {}), kept)


def _port(name: str, index: int, value: GraphTensor, codes: Activation | None) -> Port:
    shape = tuple(None if axis in value.varying else n for axis, n in enumerate(value.shape))
    alias = match[1] if (match := _SIGNATURE.fullmatch(name)) else ""
    codes = codes if codes and any(codes.scale) else None
    return Port(name, str(index), value.element, shape, codes, alias)


def _kept(index: int, value: GraphTensor) -> Kept:
    """A scale of 0 is TFLite's way of saying that integers are plain."""
    found = value.quantization
    if not found or not integer_bits(value.element) or not found.scale.load().any():
        return Kept(str(index))
    zero_point = found.zero_point if found.zero_point.size else None
    return Kept(str(index), found.scale, zero_point, found.axis)


def stage(model: Contents, keys: Sequence[str], folder: Path) -> Path:
    copy(model.file, folder / "model.tflite")
    return folder / "model.tflite"


def version() -> str:
    return f"LiteRT {importlib.import_module('ai_edge_litert').__version__}"


def execute(job: GraphJob) -> Iterator[Computed]:
    litert = importlib.import_module("ai_edge_litert.interpreter")
    is_loaded = False
    try:
        interpreter = litert.Interpreter(
            job.model,
            experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF,
            experimental_preserve_all_tensors=True,
        )
        declared = {str(port["index"]): port["shape"] for port in interpreter.get_input_details()}
        for key, _, shape, _ in job.feeds:
            if shape != tuple(declared[key]):
                interpreter.resize_tensor_input(int(key), shape, strict=True)
        is_loaded = True
        interpreter.allocate_tensors()
        for key, _, _, data in job.feeds:
            interpreter.set_tensor(int(key), data)
        interpreter.invoke()
    except (ValueError, RuntimeError) as error:
        raise _refusal(str(error), job, is_loaded) from None
    for key in job.keys:
        yield from _value(interpreter, key)


def _refusal(words: str, job: GraphJob, is_loaded: bool) -> QtoolError:
    if lacking := re.search(r"unresolved custom op: (.+?)\.\s|builtin opcode '(\w*)'", words):
        name = lacking[1] or lacking[2]
        message = f"the model needs the operator '{name}', which {version()} lacks"
        return QtoolError("unsupported", f"{message} among its reference kernels")
    # Its complaints run together, and it repeats one for every tensor that has the fault.
    first = words[:again] if (again := words.find(words[:30], 1)) > 0 else words
    return refusal(version(), re.sub(r"\.(?=[A-Z][a-z])", ". ", first), job, is_loaded)


def _value(interpreter: Any, key: str) -> Iterator[Computed]:
    """Its answer for a string, a resource or a tensor of no values is a ValueError or an object."""
    with suppress(ValueError):
        data = interpreter.get_tensor(int(key))
        if data.dtype.kind in "biufc":
            yield Computed(key, data.dtype.name, data.shape, data)
