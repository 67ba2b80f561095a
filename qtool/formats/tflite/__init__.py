"""TFLite: a flatbuffer of subgraphs, whose tensors carry their own scales and zero points.

The `tflite` package reads the tables through a map of the file. It checks nothing, so every
vector is located and bounded here; weights and parameters stay in the file.
"""

import mmap
import re
import struct
from typing import Any

from qtool.arrays import Array, Stored, Unreadable
from qtool.arrays.boxes import checked_shape
from qtool.errors import QtoolError, blame, place_of
from qtool.extras import optional_package
from qtool.formats.base import Contents, as_text, require_count, require_size
from qtool.formats.graphs import Constant, Names
from qtool.formats.tflite.model import (
    GraphTensor,
    Operator,
    Quantization,
    Subgraph,
    TfliteModel,
    Weight,
)
from qtool.kernels.dtypes import CARRIERS
from qtool.kernels.operands import Shape
from qtool.storage.datafile import DataFile

#: TensorType, from the schema.
_ELEMENTS = dict(
    enumerate(
        (
            *("float32", "float16", "int32", "uint8", "int64", "string", "bool", "int16"),
            *("complex64", "int8", "float64", "complex128", "uint64", "resource", "variant"),
            *("uint32", "uint16", "int4", "bfloat16", "int2", "uint4"),
        )
    )
)
_NOT_NUMBERS = ("string", "resource", "variant")
_DETAILS = {1: "custom quantization", 2: "blockwise quantization", 3: "multi-axis quantization"}
_BLOCKWISE = 2
_NEEDS = "its tables point to at least"

# Places of fields in their tables, from the schema: for vectors, whose position the package does
# not tell, and for fields that are newer than the package.
_BUFFER_DATA = 0
_TENSOR_SHAPE, _TENSOR_NAME, _TENSOR_SIGNATURE, _TENSOR_EXTERNAL_BUFFER = 0, 3, 7, 10
_SCALE, _ZERO_POINT = 2, 3
_BLOCK_SCALES, _BLOCK_ZERO_POINTS, _BLOCK_SIZE, _BLOCK_SHAPE = range(4)
_CUSTOM_CODE = 1
_INPUTS, _OUTPUTS = 1, 2  # of a subgraph and of an operator alike


def read(file: DataFile) -> Contents:
    tflite = optional_package("tflite")
    try:
        with file.mapped() as view:
            return _Reader(file, view).read(tflite.Model.GetRootAs(view, 0))
    except (struct.error, TypeError) as error:  # how flatbuffers meets an offset out of range
        if needed := re.search(r"at least (\d+) bytes", str(error)):
            require_size(file, int(needed[1]), _NEEDS)
        raise QtoolError("damaged", f"the TFLite tables are damaged ({error})") from None


class _Reader:
    def __init__(self, file: DataFile, view: mmap.mmap) -> None:
        self.file = file
        self.view = view
        self.model = TfliteModel()
        self.constant_names = Names()
        self.other_names = Names()
        self.listed: dict[tuple[object, ...], str] = {}
        self.buffers: list[Stored] = []
        self.tables = 0
        self.allowance = 4 * file.size

    def read(self, root: Any) -> Contents:
        if root.Version() != 3:
            message = f"this is TFLite schema version {root.Version()}; qtool reads 3"
            raise QtoolError("unsupported", message)
        # Converters put these last, so reading them shows that the file is whole.
        codes = {
            i: self.code(root.OperatorCodes(i)) for i in self.indices(root.OperatorCodesLength())
        }
        self.buffers = [self.buffer(root.Buffers(i), i) for i in self.indices(root.BuffersLength())]
        if not root.SubgraphsLength():
            raise QtoolError("damaged", "the TFLite model has no subgraph")
        for graph in map(root.Subgraphs, self.indices(root.SubgraphsLength())):
            self.model.subgraphs.append(self.subgraph(graph, codes))
        return Contents("tflite", self.file, self.arrays(), facts=self.model)

    def code(self, table: Any) -> tuple[str, bool]:
        """An operator's name, and whether it is a custom one."""
        if custom := self.text(table._tab, _CUSTOM_CODE):
            return custom, True
        number = max(table.BuiltinCode(), table.DeprecatedBuiltinCode())
        names = optional_package("tflite").utils.BUILTIN_OPCODE2NAME
        return names.get(number, f"BUILTIN_{number}"), False

    def subgraph(self, graph: Any, codes: dict[int, tuple[str, bool]]) -> Subgraph:
        values = {i: self.tensor(graph, i) for i in self.indices(graph.TensorsLength())}
        for index in values:
            for at in filter(values.__contains__, self.block_parameters(graph, index).values()):
                self.model.parameters.add(values[at].name)
        operators = [
            Operator(*codes.get(table.OpcodeIndex(), ("UNKNOWN", True)), *self.ends(table))
            for table in map(graph.Operators, self.indices(graph.OperatorsLength()))
        ]
        return Subgraph(values, operators, *self.ends(graph))

    def ends(self, table: Any) -> tuple[Shape, Shape]:
        return self.integers(table._tab, _INPUTS), self.integers(table._tab, _OUTPUTS)

    def arrays(self) -> dict[str, Array]:
        arrays: dict[str, Array] = {}
        for name, (constant, quantization, parts) in self.model.weights.items():
            arrays[name] = constant.stored
            for role in ("scale", "zero_point") if quantization else ():
                parts.append(self.constant_names.unique(f"{name}_{role}"))
                arrays[parts[-1]] = getattr(quantization, role)
        return arrays

    def spend(self, nbytes: int) -> None:
        """Many tables can point to the same bytes, which would let a small file take for ever."""
        self.allowance -= nbytes
        if self.allowance < 0:
            message = f"its tables describe far more than its {self.file.size} bytes can hold"
            raise QtoolError("damaged", message)

    def indices(self, count: int) -> range:
        self.spend(4 * count)
        self.tables += count
        require_count(self.tables // 2)  # a constant has two: its tensor and its buffer
        return range(count)

    def vector(self, table: Any, field: int, dtype: str) -> Stored:
        place = table.Offset(4 + 2 * field)
        start, count = (table.Vector(place), table.VectorLen(place)) if place else (0, 0)
        require_size(self.file, start + count * CARRIERS[dtype].itemsize, _NEEDS)
        return Stored(self.file, start, (count,), dtype)

    def text(self, table: Any, field: int) -> str:
        text = self.vector(table, field, "uint8")
        self.spend(text.size)
        return as_text(self.view[text.offset : text.offset + text.size])

    def integers(self, table: Any, field: int) -> Shape:
        vector = self.vector(table, field, "int32")
        self.spend(vector.size)
        return struct.unpack_from(f"<{vector.size}i", self.view, vector.offset)

    def buffer(self, table: Any, index: int) -> Stored:
        if index % 16 == 0 and hasattr(mmap, "MADV_DONTNEED"):
            self.view.madvise(mmap.MADV_DONTNEED)  # each table brings in the weights around it
        if table.Offset() <= 1:
            return self.vector(table._tab, _BUFFER_DATA, "uint8")
        require_size(self.file, table.Offset() + table.Size(), _NEEDS)
        return Stored(self.file, table.Offset(), (table.Size(),), "uint8")

    def tensor(self, graph: Any, index: int) -> GraphTensor:
        """Describe a tensor, and list it among the weights if it has data."""
        table = graph.Tensors(index)
        name, element = self.text(table._tab, _TENSOR_NAME) or f"tensor_{index}", _element(table)
        with blame(place_of(self.file.label, name)):
            data, unread = self.data(table), _unread_feature(table, element)
            quantization = self.quantization(table)
            if not data.size and not _is_external(table):
                signature = self.integers(table._tab, _TENSOR_SIGNATURE)
                varying = tuple(axis for axis, length in enumerate(signature) if length < 0)
                shape = tuple(max(n, 0) for n in self.integers(table._tab, _TENSOR_SHAPE))
                name, quantization = self.other_names.unique(name), None if unread else quantization
                return GraphTensor(name, element, False, shape, varying, quantization)
            if element not in _NOT_NUMBERS:
                if not unread and _blockwise(table):
                    quantization = self.blocks(graph, index)
                    unread = "" if quantization else "blockwise quantization with no stored scales"
                constant = _constant(data, element, self.shape(table), unread)
                name = self.add(name, table.Buffer(), constant, quantization)
            return GraphTensor(name, element, True)

    def data(self, tensor: Any) -> Stored:
        if (number := tensor.Buffer()) and number >= len(self.buffers):
            raise QtoolError("damaged", f"it uses buffer {number}, of {len(self.buffers)} in all")
        return self.buffers[number] if self.buffers else Stored(self.file, 0, (0,), "uint8")

    def add(
        self, name: str, buffer: int, constant: Constant, quantization: Quantization | None
    ) -> str:
        """Subgraphs that share a weight each describe it; it is listed once, under this name."""
        identity: tuple[object, ...] = (name, buffer, constant.element, constant.shape)
        if quantization:
            identity += (*quantization[2:], *map(self.identity, quantization[:2]))
        if identity not in self.listed:
            name = self.listed[identity] = self.constant_names.unique(name)
            self.model.weights[name] = Weight(constant, quantization, [name])
        return self.listed[identity]

    def identity(self, parameter: Any) -> object:
        """Equal for equal parameters. Those with axes lie in buffers, which subgraphs share."""
        if not isinstance(parameter, Stored):
            return parameter
        if len(parameter.shape) > 1:
            return parameter.offset, parameter.shape, parameter.dtype
        self.spend(parameter.nbytes)
        return hash(self.view[parameter.offset : parameter.offset + parameter.nbytes])

    def shape(self, tensor: Any) -> Shape:
        return checked_shape(self.integers(tensor._tab, _TENSOR_SHAPE))

    def quantization(self, tensor: Any) -> Quantization | None:
        table = tensor.Quantization()
        if table is None or not table.ScaleLength():
            return None
        scale = self.vector(table._tab, _SCALE, "float32")
        zero_point = self.vector(table._tab, _ZERO_POINT, "int64")
        return Quantization(scale, zero_point, table.QuantizedDimension())

    def block_parameters(self, graph: Any, index: int) -> dict[int, int]:
        """The tensors that hold a blockwise tensor's parameters, by their field."""
        if not (details := _blockwise(graph.Tensors(index))):
            return {}
        found = {at: self.integer(details, at) for at in (_BLOCK_SCALES, _BLOCK_ZERO_POINTS)}
        # A writer that knows no zero points leaves their field out, and it then reads as 0.
        first = graph.Tensors(0)
        is_zero_point = index and "int" in _element(first) and not _is_quantized(first)
        if not found[_BLOCK_ZERO_POINTS] and not (is_zero_point and self.data(first).size):
            del found[_BLOCK_ZERO_POINTS]
        return {field: at for field, at in found.items() if at >= 0}

    def integer(self, table: Any, field: int) -> int:
        place = table.Offset(4 + 2 * field)
        return int(struct.unpack_from("<i", self.view, table.Pos + place)[0]) if place else 0

    def blocks(self, graph: Any, index: int) -> Quantization | None:
        """Blocks run along the last axis, whatever `quantized_dimension` says."""
        parameters: dict[int, Array] = {_BLOCK_ZERO_POINTS: Stored(self.file, 0, (0,), "int64")}
        for field, at in self.block_parameters(graph, index).items():
            table = graph.Tensors(at) if at < graph.TensorsLength() else None
            if not table or _is_quantized(table) or _unread_feature(table, _element(table)):
                return None
            if not self.data(table).size or _element(table) in _NOT_NUMBERS:
                return None
            constant = Constant.of_bytes(self.data(table), _element(table), self.shape(table))
            parameters[field] = constant.elements()
        if _BLOCK_SCALES not in parameters:
            return None
        tensor = graph.Tensors(index)
        details, rows = _blockwise(tensor), self.shape(tensor)[:-1]
        in_rows = (*[1] * len(rows), self.integer(details, _BLOCK_SIZE))
        block_shape = self.integers(details, _BLOCK_SHAPE) or in_rows
        return Quantization(
            parameters[_BLOCK_SCALES], parameters[_BLOCK_ZERO_POINTS], 0, block_shape
        )


def _element(tensor: Any) -> str:
    return _ELEMENTS.get(tensor.Type(), f"type {tensor.Type()}")


def _is_quantized(tensor: Any) -> bool:
    table = tensor.Quantization()
    return bool(table and (table.ScaleLength() or table.DetailsType()))


def _blockwise(tensor: Any) -> Any:
    """The table of a blockwise tensor's details, else None."""
    table = tensor.Quantization()
    return table.Details() if table and table.DetailsType() == _BLOCKWISE else None


def _constant(data: Stored, element: str, shape: Shape, unread: str) -> Constant:
    if not unread:
        return Constant.of_bytes(data, element, shape)
    error = QtoolError("unsupported", f"TFLite's {unread} is not supported")
    return Constant(Unreadable(shape, element, error, data), element, shape)


def _is_external(tensor: Any) -> bool:
    return bool(tensor._tab.Offset(4 + 2 * _TENSOR_EXTERNAL_BUFFER))


def _unread_feature(tensor: Any, element: str) -> str:
    """What the tensor uses that qtool does not read; '' if nothing."""
    quantization = tensor.Quantization()
    if quantization and (details := quantization.DetailsType()) and not _blockwise(tensor):
        return _DETAILS.get(details, f"quantization of kind {details}")
    if tensor.Sparsity():
        return "sparse storage"
    if _is_external(tensor):
        return "storage in an external buffer file"
    return "" if element in _ELEMENTS.values() else f"tensor {element}"
