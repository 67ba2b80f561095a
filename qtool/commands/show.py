"""`show`: one tensor's codes, parameters and values, and how the values are distributed."""

import math
import operator
from typing import Any

import numpy as np

from qtool.arrays import Array, Box, Gathered, InMemory, whole
from qtool.arrays.prefetch import prefetch
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.source import PathName
from qtool.commands.run import Run
from qtool.errors import QtoolError, blame, counted, listing
from qtool.inspection import slices
from qtool.inspection.distribution import ValueSummary, bin_counts, summary_scan
from qtool.inspection.scan import Scan, Summary, numbers, real_array
from qtool.inspection.slices import Selection
from qtool.kernels.operands import Data, Shape
from qtool.notes import Allow
from qtool.planning.entry import describe
from qtool.results.records import Record, Result
from qtool.scheduler import doing
from qtool.schemes.selection import Globs, require_readable, select
from qtool.schemes.settings import JsonSource
from qtool.schemes.tensor import Tensor

MAX_SHOWN = 100_000
_BINS = 64
_PARAMETERS = ("scale", "zero_point", "bias")


def show(
    src: PathName,
    *,
    slice: str | None = None,
    base: PathName | None = None,
    params: JsonSource | None = None,
    include: Globs = (),
    exclude: Globs = (),
    allow: Allow = None,
    threads: int | None = None,
) -> Result:
    """A part of the tensor `SRC::NAME`, with statistics and a histogram of the whole.

    `slice` is in Python's notation, as in "0:4,-8:". The scale and the zero point have an entry
    for each block of `scale_block_shape` that it touches: that is `block_shape`, unless the blocks
    are scattered or run across rows. In all of these NaN is None, and infinities are text.
    """
    with Run(threads, allow=allow) as run:
        run.sources.use_base(base, src)
        source = run.sources.open(src, run.options.params(params), needs_base=False)
        tensor = _chosen(source, include, exclude)
        require_readable([tensor])
        with blame(tensor.place):
            shape = real_array(tensor.data).shape
            selection = slices.corner(shape) if slice is None else slices.parse_slice(slice, shape)
            prefetch([tensor.data], keep=True)
            part = _part(tensor, selection)
        statistics = _outcome(run, summary_scan(tensor))
        histogram = _histogram(run, tensor, statistics)
        entry = Record(describe(tensor), **part, **statistics.record(), histogram=histogram)
        return run.result(statistics.record(), [entry])


def _chosen(checkpoint: Checkpoint, include: Globs, exclude: Globs) -> Tensor:
    names = select(checkpoint.tensors, include, exclude)
    if not names:
        raise QtoolError("no_match", "there is no tensor to show", checkpoint.label)
    if len(names) > 1:
        raise QtoolError(
            "usage",
            f"show takes one tensor, and there are {len(names):,} ({listing(names)}); "
            f"name one, as in '{checkpoint.label}::{names[0]}'",
            checkpoint.label,
        )
    return checkpoint.tensors[names[0]]


def _part(tensor: Tensor, selection: Selection) -> dict[str, Any]:
    sizes = [len(slices.indices_of(part)) for part in selection]
    if (count := math.prod(size or 1 for size in sizes)) > MAX_SHOWN:
        raise QtoolError(
            "limit",
            f"the slice spans {counted(count, 'value')}, and show prints at most {MAX_SHOWN:,}; "
            "narrow --slice, or write them all with: qtool dequantize SRC::NAME values.npy",
        )
    singly = (1,) * len(selection)
    part = dict.fromkeys(("slice", "codes", *_PARAMETERS, "scale_block_shape"), None) | {
        "slice": slices.spelled(selection),
        "values": _listed(real_array(tensor.data), selection, singly),
    }
    if scaled := tensor.codes:
        part["scale_block_shape"] = list(scaled.block_shape)
        part["codes"] = _listed(scaled.codes, selection, singly, raw=True)
        for role in _PARAMETERS:
            if parameter := getattr(scaled, role):
                part[role] = _listed(parameter, selection, scaled.block_shape)
    return part


def _listed(array: Array, selection: Selection, block_shape: Shape, raw: bool = False) -> Any:
    """As nested lists, the entries of an array that has one for each block."""
    for axis, (part, block) in enumerate(zip(selection, block_shape, strict=True)):
        array = Gathered(array, axis, InMemory(np.array(slices.blocks_of(part, block), np.int64)))
    data = array.load() if raw or not array.size else numbers(array, whole(array.shape))
    kept = [n for n, part in zip(array.shape, selection, strict=True) if isinstance(part, range)]
    items = data.astype(object)
    if data.dtype.kind == "f":
        items[np.isnan(data)] = None
        items[data == np.inf], items[data == -np.inf] = "inf", "-inf"
    return items.reshape(kept).tolist()


def _histogram(run: Run, tensor: Tensor, statistics: ValueSummary) -> Record | None:
    """Equal bins from the lowest finite value to the highest; one for each of a few integers."""
    if not statistics.size:
        return None
    low, high = statistics.low, statistics.high
    bins = _BINS if low < high else 1
    if isinstance(low, int):
        bins = min(bins, int(high) - low + 1)

    def count(array: Array, box: Box) -> Data:
        return bin_counts(numbers(array, box), low, high, bins)

    counts = _outcome(run, Scan(tensor, count, operator.add, np.zeros(bins, np.int64)))
    return Record(low=low, high=high, counts=counts.tolist())


def _outcome(run: Run, scan: Scan[Summary]) -> Summary:
    with doing(f"Reading {scan.tensor.file}"):
        run.scheduler.execute(scan.tasks(), scan.tensor.nbytes)
    if scan.problem:
        raise scan.problem
    return scan.summary
