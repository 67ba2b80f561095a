"""The differences between two checkpoints' descriptions, graded by what their weights show."""

from collections.abc import Sequence

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.comparison.pairing import Pair, pair_up
from qtool.comparison.ties import lost_heads
from qtool.description import may_be_a_model
from qtool.description.comparing import differences
from qtool.description.reading import description_of
from qtool.errors import Finding
from qtool.notes import ALLOWABLE, Notes


def description_findings(
    a: Checkpoint, b: Checkpoint, pairs: Sequence[Pair] | None = None
) -> list[Finding]:
    """How B's description differs from that of the reference A, before `--allow` is applied.

    Give the `pairs` of tensors if they are at hand.
    """
    if not (may_be_a_model(a) and may_be_a_model(b)):
        return []
    found = differences(*(description_of(side, with_projector=True) for side in (a, b)))
    found += lost_heads(pairs or ())
    if any(map(_is_excusable, found)):
        from qtool.comparison.relatives import is_relative

        pairs = pair_up(Notes(), a, b, []) if pairs is None else pairs
        if is_relative(pairs, has_folded_scales=bool(a.folded_by or b.folded_by)):
            message = (
                "B's weights differ from A's as a fine-tune's would, not as a conversion's, so "
                "the differences between their descriptions are only warnings"
            )
            found = [f._replace(severity="warning") if _is_excusable(f) else f for f in found]
            found.append(Finding("relative", "note", message))
    return found


def _is_excusable(finding: Finding) -> bool:
    return finding.severity == "error" and finding.code in ALLOWABLE
