"""Whether error feedback, as in GPTQ or calibrated rounding, explains the error of a line.

Feedback makes up for the rounding of a matrix's loud inputs by changing the weights of quiet ones,
and where an input is thousands of times louder, by as much as those weights themselves. Such a
line still holds A, and what is added to it is a mix of other lines' errors. Damage is not.
"""

import numpy as np

from qtool.arrays import Array
from qtool.kernels.operands import Data

#: How many lines around the suspect are read, and how many values of each.
_LINES, _VALUES = 4096, 512
_LEAST_VALUES = 32
#: The share of A that the line must keep. It loses some where it is pushed to the type's limits.
_KEPT = 0.15
#: The share of its error that the others must predict, from at most so many of them.
_PREDICTED, _MOST_PREDICTORS = 0.4, 12
#: How many lines show whether a block is spent, and the longest that are read for that.
_NEIGHBOURS, _LONGEST_LINE = 32, 1 << 16
#: The error within such a block over that outside it: for the suspect, and for a usual line.
_CONFINED, _SPENT = 30.0, 5.0


@np.errstate(all="ignore")
def is_feedback(a: Array, b: Array, line: int, suspects: Data) -> bool:
    """`a` and `b` have the lines as rows. The `suspects`, `line` among them, predict nothing."""
    count, length = a.shape
    along = slice(0, min(length, _VALUES))
    ours, theirs = (_finite(side, slice(line, line + 1), along)[0] for side in (a, b))
    if length < _LEAST_VALUES or not ours @ theirs > _KEPT * (ours @ ours):
        return False
    first = max(0, min(line - _LINES // 2, count - _LINES))
    around = slice(first, min(first + _LINES, count))
    errors = _finite(b, around, along) - _finite(a, around, along)
    is_sound = ~np.isin(np.arange(around.start, around.stop), suspects)
    return _share_predicted(theirs - ours, errors[is_sound]) > _PREDICTED


@np.errstate(all="ignore")
def is_in_a_spent_block(a: Array, b: Array, line: int, suspects: Data, window: slice) -> bool:
    """Whether the line errs only within `window`, where most sound lines err more than usual too.

    Calibration spends the precision of a whole block on a massive input in it, in every row, and
    some rows pay far more than others. Damage to a row does not show in its neighbours.
    """
    count, length = a.shape
    if not 2 * (window.stop - window.start) <= length <= _LONGEST_LINE:
        return False
    first = max(0, min(line - _NEIGHBOURS // 2, count - _NEIGHBOURS))
    around, along = slice(first, min(first + _NEIGHBOURS, count)), slice(0, length)
    errors = np.square(_finite(b, around, along) - _finite(a, around, along))
    ratios = errors[:, window].mean(1) / np.delete(errors, window, axis=1).mean(1)
    is_sound = ~np.isin(np.arange(around.start, around.stop), suspects)
    if 2 * is_sound.sum() < len(ratios):
        return False
    return bool(ratios[line - first] > _CONFINED and np.median(ratios[is_sound]) > _SPENT)


def _finite(array: Array, lines: slice, along: slice) -> Data:
    values: Data = np.nan_to_num(array.values((lines, along)), posinf=0, neginf=0)
    return values


def _share_predicted(error: Data, others: Data) -> float:
    """The share of the error's energy that a few rows of `others` account for.

    They are chosen one by one (orthogonal matching pursuit) and fitted on the even positions,
    and judged on the odd ones, since some of so many rows fit anything.
    """
    others = others - others.mean(1, keepdims=True)  # an offset that lines share is no feedback
    norms = np.linalg.norm(others[:, ::2], axis=1)
    is_usable = (norms > 0) & (norms < np.inf)
    others = others[is_usable] / norms[is_usable, None]
    fitted, held_out = others[:, ::2], others[:, 1::2]
    chosen: list[int] = []
    left, best = error[::2], 0.0
    for _ in range(min(_MOST_PREDICTORS, len(others), len(left) // 8)):
        chosen.append(int(np.abs(np.einsum("ij,j", fitted, left)).argmax()))
        factors = np.linalg.lstsq(fitted[chosen].T, error[::2], rcond=None)[0]
        left = error[::2] - factors @ fitted[chosen]
        missed = error[1::2] - factors @ held_out[chosen]
        best = max(best, float(1 - (missed @ missed) / (error[1::2] @ error[1::2])))
    return best
