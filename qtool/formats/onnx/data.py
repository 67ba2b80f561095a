"""Where an ONNX tensor's data is: in its message, elsewhere in the model, or in another file."""

import os
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from qtool.arrays import Array, InMemory, Stored, Unreadable
from qtool.arrays.boxes import checked_shape
from qtool.errors import QtoolError, blame
from qtool.formats.base import require_size
from qtool.formats.graphs import Constant, bit_width, byte_count
from qtool.formats.onnx.wire import IN_PLACE
from qtool.kernels.dtypes import CARRIERS, integer_bits
from qtool.storage.datafile import DataFile
from qtool.storage.location import Location
from qtool.storage.opening import open_data_file

#: TensorProto.DataType, from onnx.proto.
ELEMENTS = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    14: "complex64",
    15: "complex128",
    16: "bfloat16",
    17: "float8_e4m3fn",
    18: "float8_e4m3fnuz",
    19: "float8_e5m2",
    20: "float8_e5m2fnuz",
    21: "uint4",
    22: "int4",
    23: "float4_e2m1fn",
    24: "float8_e8m0fnu",
    25: "uint2",
    26: "int2",
}
STRING = 8
_EXTERNAL = 1

#: The typed field of an element, and its dtype. The others use `int32_data`.
_FIELDS = {
    **dict.fromkeys(("float32", "complex64"), ("float_data", "float32")),
    **dict.fromkeys(("float64", "complex128"), ("double_data", "float64")),
    **dict.fromkeys(("uint32", "uint64"), ("uint64_data", "uint64")),
    "int64": ("int64_data", "int64"),
}


class TensorData:
    """Turns the TensorProto messages of one model into constants."""

    def __init__(self, model: DataFile) -> None:
        self.model = model
        self.external: dict[str, DataFile] = {}

    def constant(self, tensor: Any) -> Constant:
        shape, element = checked_shape(list(tensor.dims)), ELEMENTS.get(tensor.data_type)
        if element is None:
            return unread(tensor.dims, f"data type {tensor.data_type}")
        if tensor.HasField("segment"):
            return unread(tensor.dims, "segmented tensor")
        notes = {entry.key: entry.value for entry in tensor.external_data}
        if tensor.data_location == _EXTERNAL:
            raw = self._external_bytes(notes, byte_count(element, shape))
        elif IN_PLACE in notes:
            offset, _, length = str(notes[IN_PLACE]).partition(",")
            raw = Stored(self.model, _count(offset), (_count(length),), "uint8")
        else:
            data = tensor.raw_data if tensor.HasField("raw_data") else _typed(tensor, element)
            raw = InMemory(np.frombuffer(data, np.uint8))
        return Constant.of_bytes(raw, element, shape)

    def _external_bytes(self, notes: dict[str, str], expected: int) -> Array:
        location = notes.get("location", "")
        if location not in self.external:
            self.external[location] = open_data_file(self._beside(location))
        file = self.external[location]
        offset, length = _count(notes.get("offset", "0")), _count(notes.get("length", expected))
        with blame(file.label):
            require_size(file, offset + length, "the model expects at least")
        return Stored(file, offset, (length,), "uint8")

    def _beside(self, location: object) -> Location:
        """A file in the model's folder, wherever that is."""
        model = self.model.path
        if not isinstance(location, str) or not location or "\0" in location:
            raise QtoolError("damaged", f"its external data has the location {location!r}")
        if isinstance(model, Path) and self.model.label != str(model):
            message = f"its data is in the file '{location}', which a pipe does not bring along"
            raise QtoolError("missing_shard", f"{message}; name the model's file instead")
        spelled = PureWindowsPath(location)
        if spelled.anchor or ".." in spelled.parts or _leads_away(model, location):
            message = f"its external data '{location}' lies outside the model's folder"
            raise QtoolError("outside_folder", f"{message}; move the file in beside the model")
        path = model.parent / location
        if not (os.path.isfile(path) if isinstance(path, Path) else path.is_file()):
            message = (
                f"its external data file '{location}' is missing; download it beside the model"
            )
            raise QtoolError("missing_shard", message)
        return path


def _leads_away(model: Location, location: str) -> bool:
    """Through a link. In a hub cache both files are links into one folder of blobs."""
    if not isinstance(model, Path):
        return False
    target = Path(os.path.realpath(model.parent / location))
    among_blobs = model.is_symlink() and target.parent == Path(os.path.realpath(model)).parent
    return not among_blobs and not target.is_relative_to(os.path.realpath(model.parent))


def unread(dims: Any, feature: str) -> Constant:
    """A constant that is listed, and refused if it is needed."""
    shape = checked_shape(list(dims))
    error = QtoolError("unsupported", f"ONNX's {feature} is not supported")
    return Constant(Unreadable(shape, feature, error), feature, shape)


def _typed(tensor: Any, element: str) -> bytes:
    """A typed field holds each element's bits, or each byte of packed ones, in a wider number."""
    field, dtype = _FIELDS.get(element, ("int32_data", "int32"))
    numbers = getattr(tensor, field)
    values = np.fromiter(numbers, dtype, len(numbers))
    if values.dtype.kind == "f":
        return values.tobytes()
    narrowed = values.astype(f"u{CARRIERS[element].itemsize}")
    is_whole = integer_bits(element) and bit_width(element) >= 8
    if is_whole and not np.array_equal(narrowed.view(element), values):
        raise QtoolError("damaged", f"its {field} has values outside the range of {element}")
    return narrowed.tobytes()


def _count(text: object) -> int:
    digits = str(text)
    if not (digits.isascii() and digits.isdigit() and len(digits) <= 20):
        raise QtoolError("damaged", f"its external data has the offset or length {text!r:.40}")
    return int(digits)
