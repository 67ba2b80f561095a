"""The statistics file, in both directions. `docs/calibration.md` describes the format."""

import json
import math
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from qtool.arrays import Array, Box, View, extent
from qtool.calibration.column_squares import column_squares
from qtool.checkpoints.purposes import STATISTICS_KEY
from qtool.errors import QtoolError, blame
from qtool.formats.base import Contents
from qtool.jsontext import Json, parse_object
from qtool.kernels.operands import Data
from qtool.schemes.moments import SPAN, Moments
from qtool.schemes.tensor import Tensor

CONTAINER = "safetensors"
VERSION = 1

#: The header keeps the first 64 values of 8 matrices, so that another model can be told apart.
_SAMPLED_MATRICES, _SAMPLED_VALUES = 8, 64
_PAIRS_IN_SPAN = SPAN * (SPAN - 1) // 2


class Measured(NamedTuple):
    """One tensor's statistics as they are stored. Leading axes are those of a stack of experts."""

    moments: Data
    sensitivity: Data
    correlations: Data | None  # the same object for tensors that share them
    transposed: bool


class Statistics(NamedTuple):
    moments: dict[str, Moments]
    #: The first values of a few matrices.
    samples: dict[str, Data]


def packed_length(inputs: int) -> int:
    """How many correlations lie above the diagonals of the spans."""
    spans, rest = divmod(inputs, SPAN)
    return spans * _PAIRS_IN_SPAN + rest * (rest - 1) // 2


def first_values(matrix: Array) -> Data:
    return matrix.values((slice(0, 1), slice(0, min(_SAMPLED_VALUES, matrix.shape[1])))).ravel()


def serialized(
    measured: Mapping[str, Measured], model: Mapping[str, Tensor], facts: Json, threads: int
) -> bytes:
    """The whole file. `model` has the measured tensors, and `facts` go in the header."""
    from safetensors.numpy import save

    arrays: dict[str, Data] = {}
    entries: dict[str, Json] = {}
    correlation_names: dict[int, str] = {}  # by the identity of the array
    for name, own in measured.items():
        arrays[f"{name}.moments"] = own.moments
        arrays[f"{name}.sensitivity"] = own.sensitivity
        with blame(model[name].place):
            squares = column_squares(model[name].data, own.transposed, threads)
        arrays[f"{name}.column_squares"] = squares
        entries[name] = {"transposed": True} if own.transposed else {}
        if own.correlations is not None and own.correlations.size:
            shared = correlation_names.setdefault(id(own.correlations), f"{name}.correlations")
            arrays[shared], entries[name]["correlations"] = own.correlations, shared
    matrices = [name for name in measured if len(model[name].shape) == 2]
    for name in matrices[:: math.ceil(len(matrices) / _SAMPLED_MATRICES) or 1]:
        values = np.nan_to_num(first_values(model[name].data))
        entries[name]["sample"] = [float(f"{value:.3g}") for value in values]
    document = {"version": VERSION, **facts, "tensors": entries}
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    return save(contiguous, {STATISTICS_KEY: json.dumps(document, separators=(",", ":"))})


def read(contents: Contents) -> Statistics:
    """Check the header. The values are checked by whoever uses them."""
    document = parse_object(contents.metadata[STATISTICS_KEY], f"the header's '{STATISTICS_KEY}'")
    if (version := document.get("version")) != VERSION:
        message = f"these statistics have version {version!r:.20}, and this qtool reads {VERSION}"
        raise QtoolError("unsupported", f"{message}; upgrade qtool, or calibrate again")
    entries = document.get("tensors")
    if not isinstance(entries, dict) or not all(isinstance(e, dict) for e in entries.values()):
        message = f"the header's '{STATISTICS_KEY}' must list `tensors` as objects"
        raise QtoolError("damaged", message)
    return Statistics(
        {name: _moments(contents, name, entry) for name, entry in entries.items()},
        {name: _sample(name, e["sample"]) for name, e in entries.items() if "sample" in e},
    )


def _sample(name: str, values: Any) -> Data:
    if not isinstance(values, list) or not all(isinstance(v, float | int) for v in values):
        raise QtoolError("damaged", f"the sample of '{name}' must be a list of numbers")
    return np.array([max(-1e30, min(value, 1e30)) for value in values], np.float64)


def _moments(contents: Contents, name: str, entry: Json) -> Moments:
    def floats(key: object) -> Array:
        array = contents.arrays.get(key) if isinstance(key, str) else None
        if array is None or "float" not in array.dtype or not array.shape or not array.size:
            raise QtoolError("damaged", f"the statistics of '{name}' lack the float array {key!r}")
        return array

    diagonal, sensitivity = floats(f"{name}.moments"), floats(f"{name}.sensitivity")
    packed = floats(entry["correlations"]) if "correlations" in entry else None
    *stack, inputs = diagonal.shape
    lengths = [(packed_length(inputs),), (*stack, packed_length(inputs))]
    if list(sensitivity.shape[:-1]) != stack or (packed and packed.shape not in lengths):
        raise QtoolError("damaged", f"the arrays of '{name}' disagree about its shape")
    correlation = packed and _Unpacked(packed, inputs, contents.file.label)
    return Moments(diagonal, correlation, sensitivity, entry.get("transposed") is True)


class _Unpacked(View):
    """Upper triangles as whole symmetric spans, of which the last is padded with zeros."""

    __slots__ = ("inputs", "label")

    def __init__(self, source: Array, inputs: int, label: str) -> None:
        super().__init__(source, (*source.shape[:-1], -(-inputs // SPAN), SPAN, SPAN), "float32")
        self.inputs = inputs
        self.label = label

    def read(self, box: Box) -> Data:
        *stack, spans, rows, columns = box
        out = np.empty(extent(box), np.float32)
        for at, span in enumerate(range(spans.start, spans.stop)):
            size, start = min(SPAN, self.inputs - span * SPAN), span * _PAIRS_IN_SPAN
            table = np.zeros((*extent(tuple(stack)), packed_length(size) + 2), np.float32)
            table[..., 1] = 1
            if size > 1:
                run = slice(start, start + packed_length(size))
                table[..., 2:] = self.source.values((*stack, run))
            if not np.abs(table).max() <= 1:
                message = "a correlation is NaN, or not between -1 and 1; calibrate again"
                raise QtoolError("bad_statistics", message, self.label)
            out[..., at, :, :] = table.take(_places(size)[rows, columns], -1)
        return out


@cache
def _places(size: int) -> Data:
    """For each element of a span, its index in a table that holds 0, then 1, then the triangle."""
    places = np.zeros((SPAN, SPAN), np.intp)
    places[np.triu_indices(size, 1)] = 2 + np.arange(packed_length(size))
    places += places.T + np.eye(SPAN, dtype=np.intp)
    return places
