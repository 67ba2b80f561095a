"""From lines that stand out to a finding with a place, or to nothing."""

from typing import NamedTuple

import numpy as np

from qtool.arrays import Array, Box
from qtool.comparison.causes.evidence import undoing
from qtool.comparison.parts.feedback import is_feedback, is_in_a_spent_block
from qtool.comparison.parts.lines import Outliers, as_lines, runs_of
from qtool.comparison.parts.moves import find_moves
from qtool.comparison.parts.places import movement, place
from qtool.comparison.parts.precision import is_rounding
from qtool.errors import Finding
from qtool.kernels.operands import Data, ErrorSums
from qtool.results.records import sqnr_db

#: Runs of wrong lines that are read again, the worst first. Any others go the way of most of these.
_MOST_TESTED = 8
_PROBED_LINES = 8
#: Calibration gives up columns that matter little. So those that keep this SQNR are wrong only if
#: the rest is better by this much.
_MOSTLY_RIGHT, _APART = 3.0, 20.0


class Damage(NamedTuple):
    """A part of B that is wrong."""

    finding: Finding
    place: str
    values: int
    error: float  # the squared error that it adds
    cosine: float  # between A and B there
    axis: int  # 0 if it is rows, and 1 if columns
    probe: Box | None = None  # some of it, as a matrix, if it may be from another tensor


def find_damage(a: Array, b: Array, suspects: list[Outliers], sums: ErrorSums) -> Damage | None:
    """Wrong rows disturb every column a little, so the axis that confines the error best wins."""
    found = filter(None, (_damage(a, b, outliers, sums) for outliers in suspects))
    return max(found, key=lambda each: each.error**2 / each.values, default=None)


def _damage(a: Array, b: Array, outliers: Outliers, sums: ErrorSums) -> Damage | None:
    shape, axis = a.shape, outliers.axis
    a, b = as_lines(a, axis), as_lines(b, axis)
    is_wrong = _unexplained(a, b, outliers)
    if is_wrong.any() and outliers.is_zero_in_b[is_wrong].all():
        moves = None
    else:
        moves = find_moves(a, b, outliers._replace(is_wrong=is_wrong))
    if moves:
        has_moved = np.isin(outliers.lines, moves.lines)
        if _unexplained(a, b, outliers._replace(is_wrong=has_moved)).any():
            is_wrong = has_moved
        else:  # coarse rounding can leave a line nearer to another than to itself
            moves = None
    if not is_wrong.any():
        return None
    lines = outliers.lines[is_wrong]
    aa, bb, dd = outliers.sums[:, is_wrong].sum(1).tolist()
    where, probe = place(shape, axis, lines), None
    if moves:
        outcome = undoing(sqnr_db(sums.aa, _rest(sums.dd, moves.error)))
        finding = Finding("misplaced", "error", f"{movement(shape, axis, moves)}; {outcome}")
    elif not bb:
        finding = Finding("all_zero", "error", f"B is zero in {where}, and A is not")
    else:
        rest = sqnr_db(max(0.0, sums.aa - aa), _rest(sums.dd, dd))
        if axis and sqnr_db(aa, dd) > max(_MOSTLY_RIGHT, rest - _APART):
            return None
        there = f"SQNR is {sqnr_db(aa, dd):.1f} dB there" if aa else "A is zero there"
        others = f"{rest:.1f} dB elsewhere" if rest < 120 else "the rest is equal"
        finding = Finding("wrong_values", "error", f"{where} are wrong: {there}, and {others}")
        run = max(runs_of(lines), key=len)[:_PROBED_LINES]
        probed = slice(run.start, run.stop)
        probe = (outliers.window, probed) if axis else (probed, outliers.window)
    cosine = (aa + bb - dd) / 2 / (aa * bb) ** 0.5 if aa * bb else 0.0
    return Damage(
        finding, where, lines.size * a.shape[1], moves.error if moves else dd, cosine, axis, probe
    )


def _rest(total: float, part: float) -> float:
    """Lines are summed in float32, which cannot tell a smaller rest from none."""
    return total - part if total - part > 1e-5 * total else 0.0


def _unexplained(a: Array, b: Array, outliers: Outliers) -> Data:
    """The wrong lines that neither rounding nor feedback explains. A run goes by its worst."""
    is_wrong: Data = outliers.is_wrong.copy()
    lines, errors = outliers.lines, outliers.errors
    starts = [
        (int(np.searchsorted(lines, run.start)), len(run)) for run in runs_of(lines[is_wrong])
    ]
    runs = sorted((slice(at, at + n) for at, n in starts), key=lambda run: -errors[run].max())
    worst_lines = [int(lines[run][errors[run].argmax()]) for run in runs[:_MOST_TESTED]]
    suspects, window = lines[is_wrong], outliers.window
    verdicts = [
        not is_rounding(a, b, line, window)
        and not is_feedback(a, b, line, suspects)
        and not (outliers.axis == 0 and is_in_a_spent_block(a, b, line, suspects, window))
        for line in worst_lines
    ]
    verdicts += [2 * sum(verdicts) > len(verdicts)] * len(runs[_MOST_TESTED:])
    for run, verdict in zip(runs, verdicts, strict=True):
        is_wrong[run] = verdict
    return is_wrong
