"""Leaving an ONNX model's weights in the file while the rest of it is parsed.

Protocol buffers can only be parsed whole. So the messages that lead to large `raw_data` are
copied field by field, and that data is replaced by a note of where it lies.
"""

from collections.abc import Iterable

from qtool.errors import QtoolError
from qtool.formats.base import require_size
from qtool.formats.cursor import Cursor
from qtool.storage.datafile import DataFile

#: The key, in a tensor's `external_data`, of the note: "offset,length" in the model's own file.
IN_PLACE = "qtool.in_place"

MAX_FIELDS = 4_000_000
MAX_DEPTH = 64

#: For each message, the fields that can lead to a tensor; from onnx.proto.
_WAYS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
_RAW_DATA, _EXTERNAL_DATA = 9, 13
_GRAPH, _OUTPUT = 7, 12
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_SMALL = 2048


def without_weights(file: DataFile) -> bytes:
    """The serialized model, with `IN_PLACE` notes for its large data."""
    return _Copier(file).message("model", file.size, 0)


def more_outputs(names: Iterable[str]) -> bytes:
    """Bytes to append to a model to make these values outputs: a message's repeats are merged."""
    return _sized(_GRAPH, b"".join(_sized(_OUTPUT, _sized(1, name.encode())) for name in names))


class _Copier(Cursor):
    def __init__(self, file: DataFile) -> None:
        super().__init__(file, 1 << 14)
        self.fields = 0

    def message(self, kind: str, end: int, depth: int) -> bytes:
        out = bytearray()
        while self.position < end:
            self.fields += 1
            if self.fields > MAX_FIELDS or depth > MAX_DEPTH:
                limits = f"{MAX_FIELDS:,} fields, nested {MAX_DEPTH} deep"
                raise QtoolError("limit", f"the ONNX model is over the limit of {limits}")
            start = self.position
            number, length = self.field(end if depth else None)
            stop = self.position + length
            if length > _SMALL and number in _WAYS[kind]:
                out += _sized(number, self.message(_WAYS[kind][number], stop, depth + 1))
            elif length > _SMALL and (kind, number) == ("tensor", _RAW_DATA):
                place = f"{self.position},{length}".encode()
                out += _sized(_EXTERNAL_DATA, _sized(1, IN_PLACE.encode()) + _sized(2, place))
                self.position = stop
            else:
                self.position = start
                out += self.take(stop - start)
        return bytes(out)

    def field(self, end: int | None) -> tuple[int, int]:
        """The next field's number, and how many of its bytes remain."""
        start = self.position
        number, wire = divmod(self.varint(), 8)
        if not number or wire not in (_VARINT, _SIZED, *_FIXED_BYTES):
            raise _damaged(start)
        value = 0 if wire in _FIXED_BYTES else self.varint()
        length = value if wire == _SIZED else _FIXED_BYTES.get(wire, 0)
        if end is not None and self.position + length > end:
            raise _damaged(start)
        require_size(self.file, self.position + length, "its contents need at least")
        return number, length

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            (byte,) = self.take(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise _damaged(self.position)


def _damaged(position: int) -> QtoolError:
    return QtoolError("damaged", f"the ONNX model is damaged at byte {position:,}")


def _sized(number: int, data: bytes) -> bytes:
    return _varint(number << 3 | _SIZED) + _varint(len(data)) + data


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
