"""Putting a diagnosed cause into words, with the numbers that show it."""

from math import prod

import numpy as np

from qtool.arrays import grid_shape
from qtool.comparison.causes import faults
from qtool.comparison.causes.blocks import BlockSums
from qtool.comparison.causes.faults import Fault
from qtool.comparison.causes.fits import Fit
from qtool.comparison.causes.hypothesis import FaultSums, Hypothesis
from qtool.errors import Finding
from qtool.kernels.operands import Shape
from qtool.results.records import sqnr_db
from qtool.schemes.blocking import per_axis

_SIGNEDNESS = "signed codes were read as unsigned, or the reverse"


def hint(fault: Fault, blocks: BlockSums, fit: Fit) -> str:
    """How the fault may have come about, judging by its largest block in the window."""
    largest = np.where(fit.chosen, blocks.dd, -1).argmax()
    block = tuple(int(at) for at in np.unravel_index(largest, blocks.dd.shape))
    amount, members, scales = fit.amount[block], blocks.members(block), blocks.sample.scale
    scale = blocks.gap(block) if scales is None else abs(scales[members].flat[0])
    if fault in (faults.FACTOR, faults.FACTOR_AND_OFFSET):
        if abs(np.log(abs(amount))) < 0.8:
            return "the scale has the wrong sign" if amount < 0 else ""
        if scale == 1:
            lost = "scale was" if fault is faults.FACTOR else "scale and zero point were"
            return f"B holds the bare codes, so the {lost} dropped"
        return "the scale is inverted" if 0.7 < scale * scale / amount < 1.4 else ""
    if fault is faults.OFFSET:
        is_stepped = blocks.sample.step is not None
        steps = abs(amount) if is_stepped else faults.offset_in_gaps(blocks, fit)
        if steps < 1.5 or faults.is_one_step(blocks, fit):
            return "the zero point is off by one"
        is_unsigned = (blocks.sample.b >= 0).all() and (blocks.sample.a < 0).any()
        return "the zero point was dropped" if is_unsigned else "the zero point is wrong"
    if fault is faults.WRAP:
        bits = np.log2(amount if blocks.sample.step is not None else amount / scale)
        is_width = abs(bits - np.rint(bits)) < 0.1 and bits < 16.5
        return f"{_SIGNEDNESS} ({bits:.0f} bits)" if is_width else _SIGNEDNESS
    return ""


def undoing(sqnr: float) -> str:
    return f"undoing it gives {sqnr:.1f} dB" if sqnr < 120 else "undoing it removes the error"


def finding(
    hypothesis: Hypothesis, tally: FaultSums, shape: Shape, worst: Shape, unit: str, place: str
) -> Finding:
    """`unit` follows an offset: it is ' steps' where B has them. `place` is '' if none is known."""
    fault, where = hypothesis.fault, _where(hypothesis.block_shape, tally, shape, worst)
    where += f", at {place}" if place else ""
    sqnr = sqnr_db(tally.signal, tally.after)
    outcome = undoing(sqnr)
    if hypothesis.order:
        code, _, message = hypothesis.order
        if fault is faults.CODES_MOVED:
            outcome = f"the scales do not match either; undoing both gives {min(sqnr, 120):.1f} dB"
        what, _, advice = message.partition("; ")
        text = "; ".join(filter(None, [what, outcome, advice]))
        return Finding(code, "error", text) if code != "shape" else Finding(code, "note", message)
    if fault is faults.CLIP:
        share = 1 - tally.after / tally.before
        limits = _range(tally.low, tally.high, tally.high, fault)
        message = f"B stops at a magnitude of {limits} where A goes further"
        return Finding(fault.code, "warning", f"{message}; that is {share:.0%} of the error")
    if fault is faults.ZEROS:
        return Finding(fault.code, "error", f"B is zero {where}, and A is not")
    amounts = _range(tally.low, tally.high, tally.amounts / tally.faulty_values, fault)
    what = {
        faults.OFFSET: f"B is off by {amounts}{unit} {where}",
        faults.WRAP: f"A's low values wrap around its high ones, by {amounts}{unit} {where}",
        faults.FACTOR_AND_OFFSET: f"B is {amounts} times A plus an offset {where}",
        faults.CROSSED: "B is A times one factor per row and another per column, as when scales "
        "are applied along the wrong axis",
    }.get(fault, f"B is {amounts} times A {where}")
    return Finding(
        fault.code, "error", f"{': '.join(filter(None, [what, hypothesis.hint]))}; {outcome}"
    )


def _range(low: float, high: float, mean: float, fault: Fault) -> str:
    """Estimates for single blocks scatter a little, even where the true amounts are equal."""
    if high - low <= 0.04 * abs(mean):
        return format(mean, "#.4g" if fault.code == "wrong_scale" else "#.3g").rstrip(".")
    return f"{low:.3g} to {high:.3g}"


def _where(block_shape: Shape, tally: FaultSums, shape: Shape, worst: Shape) -> str:
    """Which blocks have the fault, such as `in 3 of 64 rows (worst row 7)`."""
    share, total = tally.faulty_values / tally.values, prod(grid_shape(shape, block_shape))
    if total == 1:
        return "throughout" if share > 0.995 else f"in {share:.0%} of the tensor"
    axis = next((k for k in range(len(shape)) if per_axis(shape, k) == block_shape), None)
    noun, detail = _block_in_words(block_shape, axis)
    count = max(1, round(share * total))
    if count == total:
        return f"in every {noun}{detail}"
    some = f"in {count:,} of {total:,} {noun}s{detail}"
    if not tally.has_worst:
        return some
    example = f"at {list(worst)}" if axis is None else f"{noun} {worst[axis]}"
    return f"{some} (worst {example})"


def _block_in_words(block_shape: Shape, channel_axis: int | None) -> tuple[str, str]:
    """A noun, and what follows it. There is a `channel_axis` if each block is a whole channel."""
    if channel_axis is not None and len(block_shape) == 2:
        return ("row", "column")[channel_axis], ""
    if channel_axis is not None:
        return "channel", f" of axis {channel_axis}"
    long_axes = [axis for axis, size in enumerate(block_shape) if size > 1]
    if len(long_axes) == 1:
        return "group", f" of {prod(block_shape)} along axis {long_axes[0]}"
    return "tile", " of " + "x".join(map(str, block_shape))
