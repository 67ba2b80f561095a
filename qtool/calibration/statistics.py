"""The statistics file, in both directions. `docs/calibration.md` describes the format."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import IO, Any, NamedTuple

import numpy as np

from qtool.arrays import (
    Array,
    Box,
    Cast,
    InMemory,
    Mapped,
    Stacked,
    View,
    broadcast,
    extent,
    reshape,
)
from qtool.calibration.column_squares import column_squares
from qtool.checkpoints.purposes import STATISTICS_KEY
from qtool.errors import QtoolError, blame
from qtool.formats.safetensors.writing import SafetensorsSink
from qtool.jsontext import Json, parse_object
from qtool.kernels.operands import Data
from qtool.schemes.moments import SPAN, Moments
from qtool.schemes.tensor import Tensor

CONTAINER = "safetensors"
VERSION = 1

#: The header keeps the first 64 values of 8 matrices, so that another model can be told apart.
_SAMPLED_MATRICES, _SAMPLED_VALUES = 8, 64
_MOST_DIRECTIONS = 256
_PAIRS_IN_SPAN = SPAN * (SPAN - 1) // 2


class Correlations(NamedTuple):
    """Between a matrix's inputs, as they are stored. The arrays may wait in scratch space."""

    within_spans: Array  # float16 [pairs]
    directions: Array | None = None  # int8 [inputs, count]
    direction_scales: Array | None = None  # float32 [count]

    @staticmethod
    def stacked(experts: Sequence["Correlations | None"]) -> "Correlations":
        """An expert that has none gets zeros."""

        def stack(arrays: list[Array | None]) -> Array:
            like = next(filter(None, arrays))
            zeros = broadcast(InMemory(np.zeros((), like.dtype)), like.shape)
            return Stacked([array or zeros for array in arrays])

        fields = len([*filter(None, next(filter(None, experts)))])
        return Correlations(*(stack([own and own[at] for own in experts]) for at in range(fields)))


class Measured(NamedTuple):
    """One tensor's statistics as they are stored. Leading axes are those of a stack of experts."""

    moments: Data
    sensitivity: Data
    correlations: Correlations | None  # the same object for tensors that share them
    transposed: bool
    input_peak: float = 0.0  # 0 for an embedding, which has no inputs
    heavy: Array | None = None  # bfloat16 [tokens, inputs]
    light_moments: Data | None = None  # what the other tokens add to those
    row_correlations: Array | None = None  # float16 [pairs]


class StatisticsFile(NamedTuple):
    """What the file holds."""

    label: str
    header: str  # JSON
    arrays: Mapping[str, Array]

    def laid_out(self) -> SafetensorsSink:
        tensors = [Tensor.plain(name, array) for name, array in self.arrays.items()]
        return SafetensorsSink(tensors, {STATISTICS_KEY: self.header})


class Statistics(NamedTuple):
    moments: dict[str, Moments]
    #: The first values of a few matrices.
    samples: dict[str, Data]
    #: The sums of the weights' squares, for each input, and for each output of queries and keys.
    column_squares: dict[str, Array]
    row_squares: dict[str, Array]


def packed_length(inputs: int) -> int:
    """How many correlations lie above the diagonals of the spans."""
    spans, rest = divmod(inputs, SPAN)
    return spans * _PAIRS_IN_SPAN + rest * (rest - 1) // 2


def direction_count(inputs: int) -> int:
    """How many of the strongest directions are kept. One span needs none, as it is exact."""
    return 0 if inputs <= SPAN else min(_MOST_DIRECTIONS, inputs // 8)


def correlation_bytes(inputs: int) -> int:
    return 2 * packed_length(inputs) + (inputs + 4) * direction_count(inputs)


def first_values(matrix: Array) -> Data:
    return matrix.values((slice(0, 1), slice(0, min(_SAMPLED_VALUES, matrix.shape[1])))).ravel()


def gathered(
    measured: Mapping[str, Measured], model: Mapping[str, Tensor], facts: Json, threads: int
) -> StatisticsFile:
    """`model` has the measured tensors; `facts` go in the header."""
    arrays: dict[str, Array] = {}
    entries: dict[str, Json] = {}
    first_users: dict[int, str] = {}  # by the identity of the correlations
    for name, own in measured.items():
        with blame(model[name].place):
            squares = column_squares(model[name].data, own.transposed, threads)
        arrays[f"{name}.moments"] = InMemory(own.moments)
        arrays[f"{name}.sensitivity"] = InMemory(own.sensitivity)
        arrays[f"{name}.column_squares"] = InMemory(squares)
        entries[name] = {"transposed": True} if own.transposed else {}
        entries[name] |= {"input_peak": own.input_peak} if own.input_peak else {}
        if own.heavy and own.light_moments is not None:
            arrays[f"{name}.heavy"] = own.heavy
            arrays[f"{name}.light_moments"] = InMemory(own.light_moments)
        if own.row_correlations and own.row_correlations.size:
            arrays[f"{name}.row_correlations"] = own.row_correlations
            squares = column_squares(model[name].data, not own.transposed, threads)
            arrays[f"{name}.row_squares"] = InMemory(squares)
        if own.correlations and own.correlations.within_spans.size:
            first = first_users.setdefault(id(own.correlations), name)
            keys = ("correlations", "directions", "direction_scales")
            for key, array in zip(keys, own.correlations, strict=True):
                if array:
                    arrays[f"{first}.{key}"], entries[name][key] = array, f"{first}.{key}"
    matrices = [name for name in measured if len(model[name].shape) == 2]
    for name in matrices[:: math.ceil(len(matrices) / _SAMPLED_MATRICES) or 1]:
        values = np.nan_to_num(first_values(model[name].data))
        entries[name]["sample"] = [float(f"{value:.3g}") for value in values]
    document = {"version": VERSION, **facts, "tensors": entries}
    return StatisticsFile("the calibration", json.dumps(document, separators=(",", ":")), arrays)


def write(file: SafetensorsSink, stream: IO[bytes]) -> None:
    file.open(stream)
    for array in file.arrays.values():
        file.write(array.load())
    file.finish()


def read(contents: StatisticsFile) -> Statistics:
    """Check the header. The values are checked by whoever uses them."""
    document = parse_object(contents.header, f"the header's '{STATISTICS_KEY}'")
    if (version := document.get("version")) != VERSION:
        message = f"these statistics have version {version!r:.20}, and this qtool reads {VERSION}"
        raise QtoolError("unsupported", f"{message}; upgrade qtool, or calibrate again")
    entries = document.get("tensors")
    if not isinstance(entries, dict) or not all(isinstance(e, dict) for e in entries.values()):
        message = f"the header's '{STATISTICS_KEY}' must list `tensors` as objects"
        raise QtoolError("damaged", message)
    moments = {name: _moments(contents, name, entry) for name, entry in entries.items()}
    if isinstance(tokens := document.get("tokens"), int) and tokens > 0:
        moments = {name: replace(own, tokens=tokens) for name, own in moments.items()}

    def squares(suffix: str, like: str) -> dict[str, Array]:
        """Those that fit. A file that lacks them serves all the same, by its names."""
        found = {name: contents.arrays.get(f"{name}.{suffix}") for name in moments}
        shapes = {name: getattr(own, like).shape for name, own in moments.items()}
        return {n: a for n, a in found.items() if a and a.shape == shapes[n] and "float" in a.dtype}

    return Statistics(
        moments=moments,
        samples={name: _sample(name, e["sample"]) for name, e in entries.items() if "sample" in e},
        column_squares=squares("column_squares", like="diagonal"),
        row_squares=squares("row_squares", like="sensitivity"),
    )


def _sample(name: str, values: Any) -> Data:
    if not isinstance(values, list) or not all(isinstance(v, float | int) for v in values):
        raise QtoolError("damaged", f"the sample of '{name}' must be a list of numbers")
    return np.array([max(-1e30, min(value, 1e30)) for value in values], np.float64)


def _moments(contents: StatisticsFile, name: str, entry: Json) -> Moments:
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
    label, peak = contents.label, entry.get("input_peak")
    moments = Moments(
        diagonal=diagonal,
        correlation=packed and _Unpacked(packed, inputs, label),
        sensitivity=sensitivity,
        transposed=entry.get("transposed") is True,
        input_peak=peak if isinstance(peak, float) and 0 < peak < math.inf else None,
    )

    def shaped(array: Array | None, *shape: int) -> Array:
        if array is None or array.shape != shape:
            raise QtoolError("damaged", f"the arrays of '{name}' disagree about its shape")
        return array

    if packed and "directions" in entry:
        scales, leading = floats(entry.get("direction_scales")), packed.shape[:-1]
        count, codes = scales.shape[-1], contents.arrays.get(str(entry["directions"]))
        codes = Cast(shaped(codes, *leading, inputs, count), "float32")
        scales = reshape(shaped(scales, *leading, count), (*leading, 1, count))
        scales = broadcast(Cast(scales, "float32"), codes.shape)
        moments = replace(moments, directions=Mapped(np.multiply, "float32", codes, scales))
    if f"{name}.heavy" in contents.arrays:
        heavy, light = floats(f"{name}.heavy"), floats(f"{name}.light_moments")
        heavy, light = shaped(heavy, heavy.shape[0], inputs), shaped(light, inputs)
        moments = replace(moments, diagonal=light, heavy=heavy)
    if f"{name}.row_correlations" in contents.arrays:
        outputs = sensitivity.shape[-1]
        rows = shaped(floats(f"{name}.row_correlations"), packed_length(outputs))
        moments = replace(moments, row_correlation=_Unpacked(rows, outputs, label))
    return moments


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
