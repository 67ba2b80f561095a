"""One run of a model for `calibrate`: on the user's text, its own writing or the bundled text."""

from typing import NamedTuple

import torch

from qtool.calibration.statistics import Measured
from qtool.notes import Notes
from qtool.runtimes.measuring import summary
from qtool.runtimes.tasks import generation
from qtool.runtimes.tasks.base import Sequences, TaskModel
from qtool.runtimes.tasks.bundled_text import bundled_text
from qtool.runtimes.tasks.language import LanguageModel
from qtool.runtimes.text import DEFAULT_CALIBRATION_TOKENS, Text


class Measurement(NamedTuple):
    measured: dict[str, Measured]  # by the name of the stored tensor
    unreached: list[str]  # matrices and experts that no token went through


class CalibrationRun:
    """Making it does all that is quick and may be refused; its methods do the long work."""

    def __init__(
        self, model: TaskModel, text: Text | None, *, tokens: int | None, seed: int, notes: Notes
    ) -> None:
        self.model = model
        self._random = torch.Generator().manual_seed(seed)
        self._sequences: Sequences | None = None
        wanted = tokens or DEFAULT_CALIBRATION_TOKENS
        if not text and isinstance(model, LanguageModel) and generation.can_write(model):
            self.text_kind = "own"
            length = model.window_length(wanted, None)
            self._lengths = [length] * (wanted // length)
        else:
            self.text_kind = "given" if text else "bundled"
            # The bundled text is shorter than the default, which is no reason for a warning.
            heard = notes if text or tokens else Notes()
            text = text or bundled_text(model.tokenizer)
            self._sequences = model.inputs(text, wanted, None, heard)
            self._lengths = [len(sequence) for sequence in self._sequences]
        self.tokens = sum(self._lengths)
        self.expected_bytes = summary.expected_bytes(model.streamed)

    def sequences(self) -> Sequences:
        """The token ids. If the model writes them, it does so at the first call."""
        model = self.model
        model.streamed.weights.fetch()
        if self._sequences is None:
            assert isinstance(model, LanguageModel)
            windows, length = len(self._lengths), self._lengths[0]
            with model.session.showing_progress(self.tokens):
                self._sequences = generation.generate(model, windows, length, self._random)
        return self._sequences

    def measure(self) -> Measurement:
        model, sequences = self.model, self.sequences()
        with model.session.showing_progress(summary.progress_tokens(self._lengths)):
            measured = summary.measure(model, sequences, self._random)
        return Measurement(measured, summary.unreached(model.streamed, measured))
