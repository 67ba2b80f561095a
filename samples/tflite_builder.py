"""Writing small TFLite models with the `tflite` package, for the device sample and the tests."""

from dataclasses import dataclass, field

import flatbuffers
import numpy as np
import tflite

NEWER_TYPES = {"INT2": 19, "UINT4": 20}


@dataclass
class Tensor:
    name: str
    type: str  # a name in tflite.TensorType
    shape: tuple
    data: bytes = b""
    scale: object = ()
    zero_point: object = ()
    axis: int = 0
    #: Further fields of its table and of its quantization, as `tflite` spells them.
    more: dict = field(default_factory=dict)
    more_quantization: dict = field(default_factory=dict)


@dataclass
class Operator:
    code: str  # a name in tflite.BuiltinOperator, or else a custom operator
    inputs: list
    outputs: list
    options: tuple = ()  # the name of a table, such as "Conv2DOptions", and its fields


@dataclass
class Subgraph:
    tensors: list
    operators: list = ()
    inputs: list = ()
    outputs: list = ()


def build(*subgraphs, outside=False):
    """The bytes of a model. `outside` puts the data after the flatbuffer, as large models do."""
    datas = list(dict.fromkeys([b"", *(t.data for graph in subgraphs for t in graph.tensors)]))
    if not outside:
        return _Builder(subgraphs, datas).model(None)
    start = len(_Builder(subgraphs, datas).model(2))
    return _Builder(subgraphs, datas).model(start) + b"".join(datas)


class _Builder(flatbuffers.Builder):
    def __init__(self, subgraphs, datas):
        super().__init__(1024)
        self.subgraphs = subgraphs
        self.datas = datas
        self.codes = list(dict.fromkeys(op.code for graph in subgraphs for op in graph.operators))

    def table(self, kind, **fields):
        getattr(tflite, f"{kind}Start")(self)
        for name, value in fields.items():
            getattr(tflite, f"{kind}Add{name}")(self, value)
        return self.EndObject()

    def numbers(self, values, dtype="int32"):
        return self.CreateNumpyVector(np.array(values, dtype).reshape(-1))

    def tables(self, offsets):
        self.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.PrependUOffsetTRelative(offset)
        return self.EndVector()

    def model(self, data_start):
        codes = self.tables([self.code(code) for code in self.codes])
        subgraphs = self.tables([self.subgraph(graph) for graph in self.subgraphs])
        buffers = []
        for data in self.datas:
            if data and data_start:
                buffers.append(self.table("Buffer", Offset=data_start, Size=len(data)))
                data_start += len(data)
            else:
                self.Prep(16, len(data))
                buffers.append(self.table("Buffer", Data=self.CreateByteVector(data)))
        fields = {"OperatorCodes": codes, "Subgraphs": subgraphs, "Buffers": self.tables(buffers)}
        self.Finish(self.table("Model", Version=3, **fields), b"TFL3")
        return bytes(self.Output())

    def code(self, name):
        number = getattr(tflite.BuiltinOperator, name, tflite.BuiltinOperator.CUSTOM)
        is_custom = number == tflite.BuiltinOperator.CUSTOM
        custom = {"CustomCode": self.CreateString(name)} if is_custom else {}
        return self.table(
            "OperatorCode", BuiltinCode=number, DeprecatedBuiltinCode=min(number, 127), **custom
        )

    def subgraph(self, graph):
        return self.table(
            "SubGraph",
            Tensors=self.tables([self.tensor(tensor) for tensor in graph.tensors]),
            Operators=self.tables([self.operator(operator) for operator in graph.operators]),
            Inputs=self.numbers(graph.inputs),
            Outputs=self.numbers(graph.outputs),
        )

    def tensor(self, tensor):
        def built(fields):
            return {key: value(self) if callable(value) else value for key, value in fields.items()}

        quantization = self.table(
            "QuantizationParameters",
            Scale=self.numbers(tensor.scale, "float32"),
            ZeroPoint=self.numbers(tensor.zero_point, "int64"),
            QuantizedDimension=tensor.axis,
            **built(tensor.more_quantization),
        )
        fields = {
            "Name": self.CreateString(tensor.name),
            "Type": getattr(tflite.TensorType, tensor.type, NEWER_TYPES.get(tensor.type)),
            "Shape": self.numbers(tensor.shape),
            "Buffer": self.datas.index(tensor.data),
            "Quantization": quantization,
        }
        return self.table("Tensor", **fields | built(tensor.more))

    def operator(self, operator):
        fields = {}
        if operator.options:
            kind, options = operator.options
            fields["BuiltinOptionsType"] = getattr(tflite.BuiltinOptions, kind)
            fields["BuiltinOptions"] = self.table(kind, **options)
        return self.table(
            "Operator",
            OpcodeIndex=self.codes.index(operator.code),
            Inputs=self.numbers(operator.inputs),
            Outputs=self.numbers(operator.outputs),
            **fields,
        )
