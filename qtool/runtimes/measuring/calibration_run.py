"""One run of a model for `calibrate`, on a text or on what the model writes itself."""

from typing import NamedTuple

import torch

from qtool.calibration.statistics import Measured
from qtool.errors import QtoolError
from qtool.notes import Notes
from qtool.runtimes.measuring import summary
from qtool.runtimes.tasks import generation
from qtool.runtimes.tasks.base import Sequences, TaskModel
from qtool.runtimes.tasks.language import LanguageModel
from qtool.runtimes.text import TextFile


class Measurement(NamedTuple):
    measured: dict[str, Measured]  # by the name of the stored tensor
    unreached: list[str]  # matrices and experts that no token went through


class CalibrationRun:
    """Making it does all that is quick and may be refused; `measure` does the long work."""

    def __init__(self, model: TaskModel, text: TextFile | None, tokens: int, notes: Notes) -> None:
        self._model = model
        self._sequences: Sequences | None = None
        if text:
            self._sequences = model.inputs(text, tokens, None, notes)
            self._lengths = [len(sequence) for sequence in self._sequences]
        elif isinstance(model, LanguageModel):
            generation.require_memory(model)
            length = model.window_length(tokens, None)
            self._lengths = [length] * (tokens // length)
        else:
            message = "an embedder cannot write its own text; give it one with --text"
            raise QtoolError("usage", message, model.label)
        self.tokens = sum(self._lengths)
        self.expected_bytes = summary.expected_bytes(model.streamed)

    def measure(self, seed: int) -> Measurement:
        model, sequences, lengths = self._model, self._sequences, self._lengths
        random = torch.Generator().manual_seed(seed)
        work = summary.progress_tokens(lengths) + (self.tokens if sequences is None else 0)
        model.streamed.weights.fetch()
        with model.session.showing_progress(work):
            if sequences is None:
                assert isinstance(model, LanguageModel)
                sequences = generation.generate(model, len(lengths), lengths[0], random)
            measured = summary.measure(model, sequences, random)
        return Measurement(measured, summary.unreached(model.streamed, measured))
