"""TFLite: a flatbuffer of subgraphs, whose tensors carry their own scales and zero points.

The `tflite` package reads the tables through a map of the file. It checks nothing, so every
vector is located and bounded here; weights and parameters stay in the file.
"""

import mmap
import re
import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from qtool.arrays import Array, Stored, Unreadable
from qtool.arrays.boxes import MAX_RANK, checked_shape
from qtool.errors import QtoolError, blame, place_of
from qtool.extras import optional_package
from qtool.formats.base import Contents, as_text, require_count, require_size
from qtool.formats.graphs import Constant, Names
from qtool.kernels.dtypes import CARRIERS
from qtool.kernels.operands import Shape
from qtool.storage.datafile import DataFile

#: TensorType, from the schema.
_ELEMENTS = dict(
    enumerate(
        (
            *("float32", "float16", "int32", "uint8", "int64", "string", "bool", "int16"),
            *("complex64", "int8", "float64", "complex128", "uint64", "resource", "variant"),
            *("uint32", "uint16", "int4", "bfloat16"),
        )
    )
)
_NOT_NUMBERS = ("string", "resource", "variant")
_DETAILS = {1: "custom quantization", 2: "blockwise quantization", 3: "multi-axis quantization"}
_QUANTIZE, _DEQUANTIZE = 114, 6
_NEEDS = "its tables point to at least"

# Places of fields in their tables, from the schema: for vectors, whose position the package does
# not tell, and for a field that is newer than the package.
_BUFFER_DATA = 0
_TENSOR_SHAPE, _TENSOR_NAME, _TENSOR_EXTERNAL_BUFFER = 0, 3, 10
_SCALE, _ZERO_POINT = 2, 3
_CUSTOM_CODE = 1


class Quantization(NamedTuple):
    scale: Stored
    zero_point: Stored  # may be empty
    axis: int


class Weight(NamedTuple):
    """A constant. `parts` are its names in `Contents.arrays`: its own, then its parameters'."""

    constant: Constant
    quantization: Quantization | None
    parts: list[str]


class Computed(NamedTuple):
    """A quantized tensor with no data."""

    name: str
    element: str
    shape: Shape
    quantization: Quantization


@dataclass
class Model:
    """A file's `Contents.facts`. Inputs and outputs are those of the main subgraph."""

    weights: dict[str, Weight] = field(default_factory=dict)
    computed: list[Computed] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    custom_operators: list[str] = field(default_factory=list)


def read(file: DataFile) -> Contents:
    tflite = optional_package("tflite")
    with file.path.open("rb") as stream:
        view = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    try:
        return _Reader(file, view).read(tflite.Model.GetRootAs(view, 0))
    except (struct.error, TypeError) as error:  # how flatbuffers meets an offset out of range
        if needed := re.search(r"at least (\d+) bytes", str(error)):
            require_size(file, int(needed[1]), _NEEDS)
        raise QtoolError("damaged", f"the TFLite tables are damaged ({error})") from None
    finally:
        view.close()


class _Reader:
    def __init__(self, file: DataFile, view: mmap.mmap) -> None:
        self.file = file
        self.view = view
        self.model = Model()
        self.constant_names = Names()
        self.other_names = Names()
        self.listed: set[tuple[object, ...]] = set()
        self.tables = 0
        self.allowance = 4 * file.size

    def read(self, root: Any) -> Contents:
        if root.Version() != 3:
            message = f"this is TFLite schema version {root.Version()}; qtool reads 3"
            raise QtoolError("unsupported", message)
        operators = {}
        # Converters put these last, so reading them shows that the file is whole.
        for index in self.indices(root.OperatorCodesLength()):
            code = root.OperatorCodes(index)
            operators[index] = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
            if custom := self.text(code, _CUSTOM_CODE):
                self.model.custom_operators.append(custom)
        buffers = [self.buffer(root.Buffers(i), i) for i in self.indices(root.BuffersLength())]
        if not root.SubgraphsLength():
            raise QtoolError("damaged", "the TFLite model has no subgraph")
        for number in self.indices(root.SubgraphsLength()):
            graph = root.Subgraphs(number)
            count = graph.TensorsLength()
            names = {i: self.tensor(graph.Tensors(i), i, buffers) for i in self.indices(count)}
            if not number:
                self.find_ends(graph, names, operators)
        return Contents("tflite", self.file, self.arrays(), facts=self.model)

    def find_ends(self, graph: Any, names: dict[int, str], operators: dict[int, int]) -> None:
        """A float input or output is represented by the codes that it is converted to or from."""
        quantized = {computed.name for computed in self.model.computed}
        codes_of = {}
        for operator in map(graph.Operators, self.indices(graph.OperatorsLength())):
            kind = operators.get(operator.OpcodeIndex())
            if kind == _QUANTIZE:
                codes_of[operator.Inputs(0)] = operator.Outputs(0)
            elif kind == _DEQUANTIZE:
                codes_of[operator.Outputs(0)] = operator.Inputs(0)

        def named(index: int) -> str:
            own = names.get(index) in quantized
            return names.get(index if own else codes_of.get(index, index), "")

        self.model.inputs = [named(graph.Inputs(i)) for i in self.indices(graph.InputsLength())]
        self.model.outputs = [named(graph.Outputs(i)) for i in self.indices(graph.OutputsLength())]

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
        place = table._tab.Offset(4 + 2 * field)
        start, count = (table._tab.Vector(place), table._tab.VectorLen(place)) if place else (0, 0)
        require_size(self.file, start + count * CARRIERS[dtype].itemsize, _NEEDS)
        return Stored(self.file, start, (count,), dtype)

    def text(self, table: Any, field: int) -> str:
        text = self.vector(table, field, "uint8")
        self.spend(text.size)
        return as_text(self.view[text.offset : text.offset + text.size])

    def buffer(self, table: Any, index: int) -> Stored:
        if index % 16 == 0 and hasattr(mmap, "MADV_DONTNEED"):
            self.view.madvise(mmap.MADV_DONTNEED)  # each table brings in the weights around it
        if table.Offset() <= 1:
            return self.vector(table, _BUFFER_DATA, "uint8")
        require_size(self.file, table.Offset() + table.Size(), _NEEDS)
        return Stored(self.file, table.Offset(), (table.Size(),), "uint8")

    def tensor(self, table: Any, index: int, buffers: list[Stored]) -> str:
        """Note a constant or a quantized activation, and return its name."""
        name = self.text(table, _TENSOR_NAME) or f"tensor_{index}"
        element = _ELEMENTS.get(table.Type(), f"type {table.Type()}")
        with blame(place_of(self.file.label, name)):
            if (number := table.Buffer()) and number >= len(buffers):
                raise QtoolError("damaged", f"it uses buffer {number}, of {len(buffers)} in all")
            data = buffers[number] if buffers else Stored(self.file, 0, (0,), "uint8")
            quantization, unread = self.quantization(table), _unread_feature(table, element)
            if data.size or _is_external(table):
                if element not in _NOT_NUMBERS:
                    constant = _constant(data, element, self.shape(table), unread)
                    self.add(name, number, constant, quantization)
                return name
            name = self.other_names.unique(name)
            if quantization and not unread:
                self.model.computed.append(Computed(name, element, self.shape(table), quantization))
            return name

    def add(
        self, name: str, buffer: int, constant: Constant, quantization: Quantization | None
    ) -> None:
        """Subgraphs that share a weight each describe it; it is listed once."""
        identity: tuple[object, ...] = (name, buffer, constant.element, constant.shape)
        if quantization:
            scale, zero_point, axis = quantization
            spans = (self.view[v.offset : v.offset + v.nbytes] for v in (scale, zero_point))
            identity += (axis, *map(hash, spans))
        if identity not in self.listed:
            self.listed.add(identity)
            name = self.constant_names.unique(name)
            self.model.weights[name] = Weight(constant, quantization, [name])

    def shape(self, table: Any) -> Shape:
        lengths = self.vector(table, _TENSOR_SHAPE, "int32")
        if lengths.size > MAX_RANK:
            raise QtoolError("limit", f"rank {lengths.size} is over the limit of {MAX_RANK}")
        return checked_shape(struct.unpack_from(f"<{lengths.size}i", self.view, lengths.offset))

    def quantization(self, tensor: Any) -> Quantization | None:
        table = tensor.Quantization()
        if table is None or not table.ScaleLength():
            return None
        scale = self.vector(table, _SCALE, "float32")
        zero_point = self.vector(table, _ZERO_POINT, "int64")
        self.spend(scale.nbytes + zero_point.nbytes)
        return Quantization(scale, zero_point, table.QuantizedDimension())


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
    if quantization and (details := quantization.DetailsType()):
        return _DETAILS.get(details, f"quantization of kind {details}")
    if tensor.Sparsity():
        return "sparse storage"
    if _is_external(tensor):
        return "storage in an external buffer file"
    return "" if element in _ELEMENTS.values() else f"tensor {element}"
