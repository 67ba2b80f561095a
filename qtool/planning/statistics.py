"""The statistics of a model, under the names that its tensors have in the output."""

from dataclasses import replace

from qtool.calibration.loading import Calibration
from qtool.calibration.reading import Entries
from qtool.checkpoints.reading.source import PathName
from qtool.layouts import writer_for
from qtool.planning.context import Context
from qtool.planning.model import PreparedModel


def matched(run: Context, model: PreparedModel, given: PathName | Entries) -> Calibration:
    """The model's writer also learns the range of each layer's inputs, if it may need that."""
    # GGUF's names are matched by the architecture's rules, which serve an imatrix too.
    origins = {} if model.destination.is_gguf else model.origins
    found = Calibration(run.sources, run.notes, given, model.source, model.tensors, origins)
    peaks = {name: each.input_peak for name, each in found.moments.items() if each.input_peak}
    set_input_peaks(model, peaks)
    return found


def set_input_peaks(model: PreparedModel, peaks: dict[str, float]) -> None:
    if (target := model.writer.target).activations:
        model.writer = writer_for(model.writer.name, replace(target, input_peaks=peaks))
