"""`quantize --tune`: the options, and the model that runs while its tensors are encoded."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qtool.calibration import statistics
from qtool.calibration.loading import Calibration
from qtool.calibration.reading import entries_of
from qtool.checkpoints.reading.source import PathName
from qtool.errors import QtoolError
from qtool.formats.base import TUNED_ENTRY
from qtool.planning.context import Context
from qtool.planning.model import PreparedModel
from qtool.planning.statistics import matched
from qtool.runtimes.opening import opened_model
from qtool.runtimes.text import LEAST_CALIBRATION_TOKENS, Text, TextFile
from qtool.scheduler import doing
from qtool.schemes.recipe import Recipe
from qtool.schemes.settings import whole_number

if TYPE_CHECKING:
    from qtool.runtimes.measuring.calibration_run import CalibrationRun
    from qtool.runtimes.tuning.tuner import Tuned


@dataclass(frozen=True, kw_only=True)
class TuneOptions:
    text: Text | None
    tokens: int | None
    device: str

    @staticmethod
    def parse(
        run: Context, *, text: PathName | None, tokens: int | None, device: str | None
    ) -> "TuneOptions":
        if run.scheduler.cluster is not None:
            raise QtoolError("usage", "--tune runs the model on one machine; leave out --cluster")
        if tokens is not None:
            tokens = whole_number("--tokens", tokens, LEAST_CALIBRATION_TOKENS)
        passage = None if text is None else TextFile(run.sources, text)
        return TuneOptions(text=passage, tokens=tokens, device=device or "cpu")

    @contextmanager
    def opened(self, run: Context, model: PreparedModel) -> Iterator["Tuning"]:
        if model.prefix or model.source.container == "gguf":
            message = "--tune runs the model, so the source must be one model's Hugging Face folder"
            raise QtoolError("usage", message, model.source.label)
        model.header_entries[TUNED_ENTRY] = "true"
        with opened_model(model.source, self.device, run.scheduler.threads) as running:
            from qtool.runtimes.measuring.calibration_run import CalibrationRun

            inputs = CalibrationRun(running, self.text, tokens=self.tokens, seed=0, notes=run.notes)
            yield Tuning(run, model, inputs)


class Tuning:
    """The source as a model that runs. It is calibrated and tuned on the same tokens."""

    def __init__(self, run: Context, model: PreparedModel, inputs: "CalibrationRun") -> None:
        self._run, self._model, self._inputs = run, model, inputs

    def calibrated(self) -> Calibration:
        """What `qtool calibrate` would write, kept in scratch space."""
        run, model, inputs = self._run, self._model, self._inputs
        with doing(f"Calibrating {model.source.label}"):
            measured, stored = inputs.measure().measured, inputs.model.streamed.weights.tensors
        file = statistics.gathered(
            measured, stored, {"tokens": inputs.tokens}, run.scheduler.threads
        )
        return matched(run, model, entries_of(file))

    def tuned(self, recipes: Mapping[str, Recipe]) -> "Tuned":
        from qtool.runtimes.tuning.tuner import Tuner

        tuner = Tuner(self._inputs.model, self._model.tensors, self._model.origins, recipes)
        with doing(f"Tuning {self._model.source.label}"):
            return tuner.run(self._inputs.sequences())
