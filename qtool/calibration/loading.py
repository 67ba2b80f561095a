"""`--calibration`, for the commands that take it."""

from collections.abc import Iterable, Mapping

import numpy as np

from qtool.arrays import Array, whole
from qtool.calibration.matching import match
from qtool.calibration.reading import Entries, is_plausible, read_entries
from qtool.calibration.rearranging import rearranged
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.source import PathName
from qtool.checkpoints.side_input import open_file
from qtool.checkpoints.sources import Sources
from qtool.conversion.tensors import Origin
from qtool.errors import QtoolError, counted, listing
from qtool.kernels.operands import Data
from qtool.models.gguf_names import draft_prefixes
from qtool.models.roles import EMBEDDINGS, Role, role_of
from qtool.notes import Notes
from qtool.schemes.moments import Moments
from qtool.schemes.tensor import Tensor


class Calibration:
    """Statistics or an imatrix, refused unless they are sound and fit the model.

    `tensors` are the source's, or the same model's under the names of a GGUF file. Where they have
    been converted otherwise, `origins` say how.
    """

    def __init__(
        self,
        sources: Sources,
        notes: Notes,
        given: PathName | Entries,
        source: Checkpoint,
        tensors: Mapping[str, Tensor],
        origins: Mapping[str, Origin] | None = None,
    ) -> None:
        if isinstance(given, Entries):
            entries = given
        else:
            entries = read_entries(open_file(sources, given, "--calibration", is_plausible))
        self.label = entries.label
        #: Whether costs are in nats of KL. An imatrix does not say how much each output matters.
        self.predicts_kl = not entries.is_imatrix
        #: By the tensor's name. A stack may have zeros for some of its experts.
        self.moments: dict[str, Moments] = {}
        self._notes = notes
        self._drafts = ("mtp.", *draft_prefixes(tensors))
        self._idle: dict[str, list[str]] = {}
        found = _carried(entries, source, origins) if origins else match(entries, source, tensors)
        for name, moments in found.items():
            if moments.sensitivity:
                self._squares(name, moments.sensitivity)
            reached = self._squares(name, moments.diagonal).any(-1)
            if reached.any():
                self.moments[name] = moments
                self._idle[name] = [f"{name}[{expert}]" for expert in np.flatnonzero(~reached)]

    def _squares(self, name: str, array: Array) -> Data:
        values = array.values(whole(array.shape))
        if not np.isfinite(values).all() or values.min() < 0:
            message = f"the statistics of '{name}' hold NaN, infinity or a negative square"
            raise QtoolError("bad_statistics", f"{message}; calibrate again", self.label)
        return values

    def warn_of_missing(self, quantized: Iterable[str]) -> None:
        """A table that is looked up, such as one of positions, has no inputs to measure.

        llama-imatrix leaves out the output head as well, and so the embedding that may serve as it.
        """
        unmeasured = (Role.EMBEDDING,) if self.predicts_kl else (*EMBEDDINGS, Role.HEAD)
        expected = (name for name in quantized if role_of(name) not in unmeasured)
        missing = [part for name in expected for part in self._idle.get(name, [name])]
        if drafts := [name for name in missing if name.startswith(self._drafts)]:
            message = f"draft layers are not run, so are quantized plainly: {listing(drafts)}"
            self._notes.add("no_statistics", "note", message)
        if missing := [name for name in missing if not name.startswith(self._drafts)]:
            message = f"{self.label} has no statistics for {counted(len(missing), 'tensor')}"
            message += (
                f" or expert{'s' * (len(missing) > 1)}, quantized plainly: {listing(missing)}"
            )
            self._notes.add("no_statistics", "warning", message)


def _carried(
    entries: Entries, source: Checkpoint, origins: Mapping[str, Origin]
) -> dict[str, Moments]:
    """The statistics of the source's tensors, taken through the steps that convert those."""
    stored = {tensor.name: tensor for origin in origins.values() for tensor in origin.sources}
    measured = match(entries, source, stored)
    carried: dict[str, Moments] = {}
    for name, (rule, sources) in origins.items():
        statistics = [measured.get(tensor.name) for tensor in sources]
        if name == rule.targets[0] and any(statistics):
            if rule.steps:
                statistics = rearranged(rule.steps, [each.shape for each in sources], statistics)
            pairs = zip(rule.targets, statistics, strict=True)
            carried |= {target: moments for target, moments in pairs if moments}
    return carried
