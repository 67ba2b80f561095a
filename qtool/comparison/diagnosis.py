"""The one cause of a suspect pair, from the search for faults and the search for wrong parts."""

from collections.abc import Sequence
from dataclasses import dataclass

from qtool.arrays import boxes
from qtool.arrays.pipeline import Execute, Task
from qtool.comparison.causes import evidence
from qtool.comparison.causes.faults import CLIP, CROSSED, FACTOR, ZEROS
from qtool.comparison.causes.hypothesis import FaultSums, Hypothesis
from qtool.comparison.causes.search import Case, search
from qtool.comparison.measure import MeasuredPair
from qtool.comparison.outcome import Method, Outcome
from qtool.comparison.pairing import Pair
from qtool.comparison.parts.damage import Damage, find_damage
from qtool.comparison.steps import has_even_steps
from qtool.errors import Finding
from qtool.kernels.codebook_structs import CODEBOOK_STRUCTS

#: Lines that were only scaled stay parallel to A's, even if rounding then blurs them.
_PARALLEL = 0.3
_ROWS, _COLUMNS = 0, 1
#: Tuning may grow or shrink a matrix by so much, to make up for the rounding of others.
_MOST_TUNED = 0.3
#: The share of a matrix that may lie in groups with a heavy column.
_FEW = 1 / 32


@dataclass
class _Suspect:
    case: Case
    measurement: MeasuredPair | None
    outcome: Outcome
    damage: Damage | None = None

    def seek_damage(self) -> None:
        if each := self.measurement:
            self.damage = find_damage(each.a, each.b, each.lines.outliers, self.outcome.sums)

    @property
    def needs_search(self) -> bool:
        if self.damage:
            return self.damage.finding.code != ZEROS.code
        return self.measurement is None or self.measurement.suspect


def diagnose(
    pairs: Sequence[tuple[Pair, MeasuredPair | None, Outcome]], method: Method, execute: Execute
) -> None:
    """Give a `cause` to each outcome that has one. A pair of two shapes has no measurement."""
    suspects = []
    for (_, a, b), each, outcome in pairs:
        assert a and b
        if each:
            case = Case(each.a, each.b, (a, b), outcome.worst or (), outcome.sums)
        else:
            case = Case(a.data, b.data, (a, b), tuple(n // 2 for n in a.shape))
        suspects.append(_Suspect(case, each, outcome))
    execute(
        Task(s.seek_damage, None, min(2 * s.case.a.size, 4 * boxes.PIECE), s.case.tensors[1].place)
        for s in suspects
    )
    search([suspect.case for suspect in suspects if suspect.needs_search], execute)
    for suspect in suspects:
        _conclude(suspect.case, suspect.damage, suspect.outcome, method)


def _conclude(case: Case, damage: Damage | None, outcome: Outcome, method: Method) -> None:
    """A fault that can be undone says more than a place does, if it accounts for that place."""
    folded_by, is_tuned = method.folded_by, method.is_tuned and len(case.a.shape) > 1
    follows_a = damage and damage.finding.code == "wrong_values" and damage.cosine > _PARALLEL
    if follows_a and (folded_by or is_tuned):
        damage = None
    if damage and _is_beside_a_heavy_column(damage, case):
        damage = None
    if case.verdict and not (is_tuned and _is_slight_factor(*case.verdict)):
        hypothesis, tally = case.verdict
        where = ""
        if damage and abs(tally.faulty_values - damage.values) < damage.values / 4:
            where = damage.place
        unit = " steps" if has_even_steps(case.tensors[1].scaled) else ""
        outcome.cause = evidence.finding(hypothesis, tally, case.a.shape, case.worst, unit, where)
        if folded_by and (axis := _scaled_axis(case)) is not None:
            undone = outcome.cause.message.rpartition("; ")[2]
            note = Finding(
                "folded_scales", "note", f"{folded_by} has scaled its channels; {undone}"
            )
            # The producer scales columns. Rows alone could be a fault, unless norms changed too.
            outcome.if_folded = note
            if axis == _COLUMNS:
                outcome.cause = note
        if damage and not outcome.if_folded and _undoes(hypothesis, tally, damage, outcome.sums.dd):
            return
    if damage:
        outcome.cause, outcome.if_folded, outcome.probe = damage.finding, None, damage.probe


def _is_slight_factor(hypothesis: Hypothesis, tally: FaultSums) -> bool:
    undone = tally.faulty_before - tally.faulty_after
    is_factor = hypothesis.fault.code == "wrong_scale" and not hypothesis.order
    return is_factor and undone < _MOST_TUNED**2 * tally.faulty_signal


def _is_beside_a_heavy_column(damage: Damage, case: Case) -> bool:
    """In IQ1 to IQ3, a column with a huge input decides its group's scale and points.

    Its few neighbours then keep little more than their signs.
    """
    has_codebook = any(tensor.type in CODEBOOK_STRUCTS for tensor in case.tensors)
    are_few_columns = damage.axis == _COLUMNS and damage.values <= _FEW * case.a.size
    by_chance = 4 / damage.values**0.5  # unrelated values would have a smaller cosine
    follows_a = damage.finding.code == "wrong_values" and damage.cosine > by_chance
    return has_codebook and are_few_columns and follows_a


def _undoes(hypothesis: Hypothesis, tally: FaultSums, damage: Damage, error: float) -> bool:
    """Whether it takes most of the damage away, and leaves error like that of the other lines."""
    rest = error - damage.error
    slack = 1e-3 * tally.signal * damage.values / tally.values
    # A factor for every row and column can bend to a few of them, but does nothing for the rest.
    is_crossed = hypothesis.fault is CROSSED
    limit = rest / 5 if is_crossed else min(error - 0.7 * damage.error, 5 * rest + slack)
    return hypothesis.fault is not CLIP and tally.after < limit


def _scaled_axis(case: Case) -> int | None:
    """Whether each row, or each column, has a positive factor of its own."""
    if case.verdict is None or len(case.a.shape) != 2:
        return None
    (hypothesis, tally), (rows, columns) = case.verdict, case.a.shape
    if hypothesis.fault is FACTOR and tally.low > 0:
        axes: dict[tuple[int, ...], int] = {(1, columns): _ROWS, (rows, 1): _COLUMNS}
        return axes.get(hypothesis.block_shape)
    return _COLUMNS if hypothesis.fault is CROSSED else None
