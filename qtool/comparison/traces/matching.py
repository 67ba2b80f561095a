"""Pairing a trace with a device's dumps, or with the trace of another form of its model."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from qtool.arrays import Array, Unreadable, reinterpret, reshape
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.comparison.pairing import Pair
from qtool.errors import QtoolError, blame, counted, listing
from qtool.kernels.operands import Shape
from qtool.layouts.shared.retyping import retyped
from qtool.layouts.shared.traces import Trace, trace_in
from qtool.notes import Notes
from qtool.schemes.scaled import Scaled
from qtool.schemes.settings import Rules, Settings
from qtool.schemes.tensor import Tensor

#: Operators that a quantizer removes, since the range of the codes before them does their work.
FOLDED = ("Relu", "Clip")

Tensors = dict[str, Tensor]


def traces_of(sides: Sequence[Checkpoint]) -> list[Trace | None]:
    traces = []
    for side in sides:
        with blame(side.label):
            traces.append(trace_in(side.metadata))
    return traces


def matched(
    notes: Notes, pairs: list[Pair], sides: Sequence[Checkpoint], rules: Sequence[Rules]
) -> list[Pair]:
    """The pairs again, in the order of execution, with all that a trace lets be paired."""
    traces = traces_of(sides)
    if not any(traces):
        return pairs
    ours = _in_order({pair.name: pair.a for pair in pairs if pair.a}, sides[0])
    theirs = _in_order({pair.name: pair.b for pair in pairs if pair.b}, sides[1])
    if traces[0] and traces[1]:
        if traces[0].runtime != traces[1].runtime:
            message = f"A was run by {traces[0].runtime}, and B by {traces[1].runtime}"
            notes.add("runtimes", "note", message)
        ours, theirs = _by_originals(notes, traces[1], theirs, traces[0], ours)[::-1]
        ours, theirs = _by_originals(notes, traces[0], ours, traces[1], theirs)
    elif traces[0]:
        ours, theirs = _with_dumps(notes, traces[0], ours, theirs, sides[1], rules[1])
    elif traces[1]:
        theirs, ours = _with_dumps(notes, traces[1], theirs, ours, sides[0], rules[0])
    first, second = (ours, theirs) if traces[0] else (theirs, ours)
    return [Pair(name, ours.get(name), theirs.get(name)) for name in _merged(first, second)]


def _in_order(tensors: Tensors, side: Checkpoint) -> Tensors:
    position = {name: at for at, name in enumerate(side.tensors)}
    return dict(sorted(tensors.items(), key=lambda item: position.get(item[1].name, 0)))


def _merged(first: Tensors, second: Tensors) -> list[str]:
    """The first's names in order. Each that only the second has follows the one before it there."""
    after: dict[str | None, list[str]] = {}
    latest = None
    for name in second:
        if name in first:
            latest = name
        else:
            after.setdefault(latest, []).append(name)
    return [each for name in first for each in (name, *after.get(name, ()))] + after.get(None, [])


def _by_originals(
    notes: Notes, trace: Trace, own: Tensors, other: Trace, others: Tensors
) -> tuple[Tensors, Tensors]:
    """Give a quantized model's codes the names of the float values that they stand for."""
    readers = Counter(name for step in other.steps for name in step.inputs)
    computed = {name for step in trace.steps for name in step.outputs}
    computed |= set(trace.originals.values())
    folded = {
        step.inputs[0]: step.outputs[0]
        for step in other.steps
        if step.op in FOLDED and step.inputs and step.outputs
        if readers[step.inputs[0]] == 1 and step.outputs[0] not in computed
    }
    renamed: Tensors = {}
    lent: Tensors = {}
    for name, tensor in own.items():
        original = trace.originals.get(tensor.name, name)
        original = folded.get(original, original)
        if name in others or original not in others:
            renamed[name] = tensor
        elif original in own or original in renamed:  # the floats are there too
            renamed[name], lent[name] = tensor, others[original]
        else:
            renamed[original] = tensor
    if changed := sum(name not in own for name in renamed) + len(lent):
        message = (
            f"paired {counted(changed, 'tensor')} of codes with the floats that they stand for"
        )
        notes.add("renamed", "note", message)
    both = others | lent
    return renamed, {name: both[name] for name in _merged(others, renamed) if name in both}


def _with_dumps(
    notes: Notes, trace: Trace, traced: Tensors, dumps: Tensors, side: Checkpoint, rules: Rules
) -> tuple[Tensors, Tensors]:
    aliases = _aliases(trace, traced)
    paired: Tensors = {}
    unplaced = []
    for name, dump in dumps.items():
        key = str(int(name)) if name.isascii() and name.isdigit() else _file_safe(name)
        partner = name if name in traced else aliases.get(key, name)
        if partner in paired:
            both = listing([paired[partner].name, dump.name])
            raise QtoolError("ambiguous", f"{both} would both pair with '{partner}'", side.label)
        if partner in traced:
            with blame(dump.place):
                dump = _described(dump, traced[partner], rules.get(dump.name))
        elif raw := _bytes_of(dump, rules.get(dump.name)):
            unplaced.append(name)
            dump = Tensor.plain(dump.name, raw, dump.file)
        paired[partner] = dump
    if unplaced:
        message = f"no tensor of the trace has the name or operator number of {listing(unplaced)}"
        notes.add("unpaired_dumps", "warning", message)
    # Devices dump what their operators make, and a number reaches only an operator's first output.
    optional = {*trace.inputs, *(name for step in trace.steps for name in step.outputs[1:])}
    is_lone = side.single and not traced.keys().isdisjoint(paired)
    wanted = (n for n, t in traced.items() if n in paired or not (is_lone or t.name in optional))
    return {name: traced[name] for name in wanted}, paired


def _aliases(trace: Trace, traced: Tensors) -> Mapping[str, str]:
    """A dump's other names: a number, `input`, `output`, or a name made safe for a file."""
    current = {tensor.name: name for name, tensor in traced.items()}
    counts = Counter(map(_file_safe, traced))
    aliases = {safe: name for name in traced if counts[safe := _file_safe(name)] == 1}
    ends = {"input": trace.inputs, "output": trace.outputs}
    others = {word: names[0] for word, names in ends.items() if len(names) == 1}
    others |= {str(step.number): step.outputs[0] for step in trace.steps if step.outputs}
    return {alias: current.get(name, name) for alias, name in others.items()} | aliases


def _file_safe(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", "_", name)


def _bytes_of(dump: Tensor, facts: Settings) -> Array | None:
    """The bytes of a dump about which nothing is known, other than the order of its axes."""
    data = dump.data
    if not isinstance(data, Unreadable) or data.error.code != "needs_params":
        return None
    return None if facts.said().keys() - {"permute"} else data.raw


def _described(dump: Tensor, model: Tensor, facts: Settings) -> Tensor:
    """The dump with whatever it lacks of the traced tensor's type, shape and parameters."""
    scaled = model.scaled
    stored = scaled.codes if scaled else model.data
    data = dump.data
    if model.problem:
        return dump
    if raw := _bytes_of(dump, facts):
        data = _from_bytes(
            data, raw, stored, scaled.element if scaled else model.type, facts.permute
        )
    elif dump.problem or dump.quantized:
        return dump
    elif data.shape == (model.size,):
        data = reshape(data, model.shape)
    if not scaled or (data.dtype, data.shape) != (stored.dtype, stored.shape):
        return replace(dump, data=data, type=data.dtype)
    data = Scaled(data, scaled.element, scaled.scale, scaled.block_shape, scaled.zero_point)
    return replace(dump, data=data, type=model.type, block_shape=model.block_shape)


def _from_bytes(dump: Array, raw: Array, stored: Array, type: str, axes: Shape | None) -> Array:
    """Bytes that are too few or too many stay flat, and so fail by their shape."""
    blank = Tensor.plain("", stored)
    if axes:
        blank.permuted(axes)  # refuses what is no order of these axes
        blank = blank.permuted(tuple(np.argsort(np.mod(axes, len(axes))).tolist()))
    try:
        data = retyped(dump, Settings(type, shape=blank.shape))
    except QtoolError:
        return raw if raw.size % stored.itemsize else reinterpret(raw, stored.dtype)
    return Tensor.plain("", data).permuted(axes).data if axes else data
