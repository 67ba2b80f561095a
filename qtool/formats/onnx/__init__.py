"""ONNX: a graph of nodes, whose constants are initializers or the values of Constant nodes.

Subgraphs and functions are merged into one graph, in which every value has a name of its own.
"""

from collections import ChainMap
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from qtool.arrays import InMemory
from qtool.errors import QtoolError, blame, place_of
from qtool.extras import optional_package
from qtool.formats.base import Contents, as_text, require_count
from qtool.formats.graphs import Constant, Names
from qtool.formats.onnx.data import ELEMENTS, STRING, TensorData, unread
from qtool.formats.onnx.wire import without_weights
from qtool.storage.datafile import DataFile

#: From a name in the file to the name in the merged graph.
Scope = ChainMap[str, str]


class Node(NamedTuple):
    op: str  # in a domain other than ONNX's or onnxruntime's, "domain.op"
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    numbers: dict[str, int]  # its integer attributes
    alpha: float = 1.0
    perm: tuple[int, ...] = ()
    name: str = ""
    mode: str = ""  # its `quant_type`, where that is text
    #: Its position in the file's main graph, Constant nodes included; None in any other graph.
    number: int | None = None

    def input(self, position: int) -> str:
        """The name of an input; '' if it is left out."""
        return self.inputs[position] if position < len(self.inputs) else ""


class ValueInfo(NamedTuple):
    element: str | None
    shape: tuple[int | None, ...] | None


@dataclass
class Graph:
    """A file's `Contents.facts`."""

    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, Constant] = field(default_factory=dict)
    #: What Constant nodes hold that is no weight: a scalar such as an epsilon, or a shape.
    literals: set[str] = field(default_factory=set)
    declared: dict[str, ValueInfo] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    #: The files of external data, by the names that the model gives them.
    external: dict[str, DataFile] = field(default_factory=dict)


def read(file: DataFile) -> Contents:
    serialized = without_weights(file)
    model = optional_package("onnx").ModelProto()
    from google.protobuf.message import DecodeError

    try:
        model.ParseFromString(serialized)
    except (DecodeError, UnicodeDecodeError) as error:
        raise QtoolError("damaged", f"the ONNX model is damaged: {error}") from None
    del serialized
    if not model.HasField("graph") or (model.ir_version >= 3 and not model.opset_import):
        lacking = "list of operator sets" if model.HasField("graph") else "graph"
        message = f"the ONNX model ends after {file.size} bytes with no {lacking}; is it truncated?"
        raise QtoolError("truncated", message)
    merger = _Merger(file)
    merger.add_model(model)
    arrays = {name: constant.stored for name, constant in merger.graph.constants.items()}
    merger.graph.external = merger.data.external
    others = list(merger.data.external.values())
    return Contents("onnx", file, arrays, facts=merger.graph, others=others)


class _Merger:
    def __init__(self, file: DataFile) -> None:
        self.file = file
        self.graph = Graph()
        self.data = TensorData(file)
        self.names = Names()

    def add_model(self, model: Any) -> None:
        scope: Scope = ChainMap()
        self.add_graph(model.graph, scope)
        inputs = (scope[_text(value.name)] for value in model.graph.input if value.name)
        self.graph.inputs = [name for name in inputs if name not in self.graph.constants]
        self.graph.outputs = [scope.get(_text(value.name), "") for value in model.graph.output]
        for function in model.functions:
            scope = ChainMap()
            for name in function.input:
                self.define(name, scope)
            self.add_nodes(function.node, scope, is_main=False)

    def define(self, name: str | bytes, scope: Scope) -> str:
        """The name in the merged graph of a value that the innermost scope defines."""
        name = _text(name)
        if name and name not in scope.maps[0]:
            scope[name] = self.names.unique(name)
        return scope.get(name, "")

    def add_graph(self, graph: Any, scope: Scope) -> None:
        for tensor in graph.initializer:
            self.add_tensor(self.define(tensor.name, scope), tensor)
        for sparse in graph.sparse_initializer:
            self.add(self.define(sparse.values.name, scope), unread(sparse.dims, "sparse tensor"))
        for value in graph.input:
            self.define(value.name, scope)
        self.add_nodes(graph.node, scope, is_main=len(scope.maps) == 1)
        for value in (*graph.input, *graph.value_info, *graph.output):
            if name := scope.get(_text(value.name)):
                self.graph.declared[name] = _declared(value.type.tensor_type)

    def add_nodes(self, nodes: Any, scope: Scope, is_main: bool) -> None:
        # All outputs first: not every producer lists its nodes in order.
        outputs = [tuple([self.define(name, scope) for name in node.output]) for node in nodes]
        for position, (node, made) in enumerate(zip(nodes, outputs, strict=True)):
            op = _text(node.op_type)
            if node.domain not in ("", "ai.onnx", "com.microsoft"):
                op = f"{_text(node.domain)}.{op}"
            if op == "Constant" and made:
                for attribute in node.attribute:
                    self.add_value(made[0], attribute)
                continue
            inputs = tuple([scope.get(_text(name), _text(name)) for name in node.input])
            attributes = {attribute.name: attribute for attribute in node.attribute}
            numbers = {key: a.i for key, a in attributes.items() if a.type == a.INT or a.i}
            alpha = attributes["alpha"].f if "alpha" in attributes else 1.0
            perm = tuple(attributes["perm"].ints) if "perm" in attributes else ()
            mode = _text(attributes["quant_type"].s) if "quant_type" in attributes else ""
            name, number = _text(node.name), position if is_main else None
            self.graph.nodes.append(
                Node(op, inputs, made, numbers, alpha, perm, name, mode, number)
            )
            for attribute in node.attribute:
                for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    self.add_graph(graph, scope.new_child())

    def add_value(self, name: str, attribute: Any) -> None:
        """What a Constant node holds. Its integer forms are shapes and indices, never weights."""
        if attribute.HasField("t"):
            self.add_tensor(name, attribute.t)
        elif attribute.HasField("sparse_tensor"):
            self.add(name, unread(attribute.sparse_tensor.dims, "sparse tensor"))
        elif attribute.name in ("value_float", "value_floats") and not attribute.ref_attr_name:
            numbers = attribute.f if attribute.name == "value_float" else list(attribute.floats)
            values = np.array(numbers, np.float32)
            self.add(name, Constant(InMemory(values), "float32", values.shape))
        if name not in self.graph.constants or not self.graph.constants[name].shape:
            self.graph.literals.add(name)

    def add_tensor(self, name: str, tensor: Any) -> None:
        if tensor.data_type != STRING:
            with blame(place_of(self.file.label, name)):
                self.add(name, self.data.constant(tensor))

    def add(self, name: str, constant: Constant) -> None:
        if not name or name in self.graph.constants:
            fault = f"defines '{name}' twice" if name else "has a constant with no name"
            raise QtoolError("damaged", f"the ONNX graph {fault}")
        self.graph.constants[name] = constant
        require_count(len(self.graph.constants))


def _text(name: str | bytes) -> str:
    """Protocol buffers hand over bytes where a string is not UTF-8."""
    return name if isinstance(name, str) else as_text(name)


def _declared(tensor_type: Any) -> ValueInfo:
    lengths = (d.dim_value if d.dim_value > 0 else None for d in tensor_type.shape.dim)
    shape = tuple(lengths) if tensor_type.HasField("shape") else None
    return ValueInfo(ELEMENTS.get(tensor_type.elem_type), shape)
