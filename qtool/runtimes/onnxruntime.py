"""ONNX models, on onnxruntime's CPU kernels, with no optimization of the graph."""

import ctypes
import importlib
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType

import numpy as np

from qtool.arrays import Array
from qtool.errors import QtoolError
from qtool.formats.base import Contents
from qtool.formats.graphs import byte_count
from qtool.formats.onnx import Graph
from qtool.formats.onnx.data import ELEMENTS
from qtool.formats.onnx.wire import more_outputs
from qtool.layouts.producers.onnx.activations import UNDECLARED
from qtool.layouts.producers.onnx.flow import Flow
from qtool.layouts.shared.traces import Trace, TracedOperator
from qtool.runtimes.graphs import Computed, GraphJob, Kept, Port, Program, copy, refusal
from qtool.schemes.tensor import Activation

_DATA_TYPES = {element: number for number, element in ELEMENTS.items()}
_LACKING = re.compile(
    r"error: :?(\S+?)\(-?\d+\) is not a registered|No Op registered for (\S+)"
    r"|Could not find an implementation for (\S+?)\("
)
#: Its exceptions begin with a status, and may give a place in its own source.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h):\d+ (\S+ )?\S+\(.*?\)( const)? "
)


def program(model: Contents, activations: Mapping[str, Activation]) -> Program:
    graph: Graph = model.facts
    flow = Flow(graph)

    def parameter(value: str) -> Array | str | None:
        constant = graph.constants.get(flow.wiring.constant(value))
        return constant.elements() if constant else value or None

    kept = {}
    for name, value in flow.values.items():
        use = flow.codes.get(value)
        own = (parameter(use.scale), parameter(use.zero_point), use.axis, use.group) if use else ()
        kept[name] = Kept(value, *own)
    steps = [
        TracedOperator(
            node.number or 0, node.op, node.name, flow.named(node.inputs), flow.named(node.outputs)
        )
        for node in flow.nodes
    ]
    ports = [
        Port(name, name, element or "not a tensor of numbers", shape, activations.get(name))
        for name in graph.inputs
        for element, shape in [graph.declared.get(name, UNDECLARED)]
    ]
    trace = Trace("", graph.inputs, flow.named(graph.outputs), steps, flow.originals())
    return Program(ports, trace, kept)


def stage(model: Contents, keys: Sequence[str], folder: Path) -> Path:
    graph: Graph = model.facts
    for location, file in graph.external.items():
        copy(file, folder / location)
    path = folder / f"{uuid.uuid4().hex}.onnx"  # a name that no file of external data has
    outputs = set(graph.outputs)
    copy(model.file, path, more_outputs(key for key in keys if key not in outputs))
    return path


def _package() -> ModuleType:
    """onnxruntime, which reports its use to Microsoft unless told not to before it starts."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # this is the child process
    package = importlib.import_module("onnxruntime")
    package.disable_telemetry_events()  # for builds that use Windows' own tracing
    return package


def version() -> str:
    return f"onnxruntime {_package().__version__}"


def execute(job: GraphJob) -> Iterator[Computed]:
    from qtool.runtimes.onnx_unsigned import make_products_unsigned

    ort = _package()
    make_products_unsigned(job.model)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = job.threads
    feeds = {
        key: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(data, _DATA_TYPES[element])
        for key, element, _, data in job.feeds
    }
    session = None
    try:
        session = ort.InferenceSession(job.model, options, ["CPUExecutionProvider"])
        values = session.run_with_ort_values(job.keys, feeds) if job.keys else []
    except Exception as error:  # its own have no base class of their own
        raise _refusal(str(error), job, session is not None) from None
    # NumPy has no dtype for many of ONNX's, so each value is taken as bytes.
    for key, value in zip(job.keys, values, strict=True):
        if value.has_value() and value.is_tensor() and value.element_type() in ELEMENTS:
            element, shape = ELEMENTS[value.element_type()], tuple(value.shape())
            data = ctypes.string_at(value.data_ptr(), byte_count(element, shape))
            yield Computed(key, element, shape, np.frombuffer(data, np.uint8))


def _refusal(words: str, job: GraphJob, is_loaded: bool) -> QtoolError:
    if lacking := _LACKING.search(words):
        name = next(filter(None, lacking.groups()))
        message = f"the model needs the operator '{name}', which {version()} lacks"
        return QtoolError("unsupported", f"{message} for this operator set and these types")
    return refusal(version(), _NOISE.sub("", words), job, is_loaded)
