"""One run of a model for `calibrate`: on the user's text, or the bundled one and its own."""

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
        wanted = tokens or DEFAULT_CALIBRATION_TOKENS
        #: How many windows the model has yet to write, and how long each is.
        self._unwritten = self._length = 0
        if not text and isinstance(model, LanguageModel) and generation.can_write(model):
            # Its own writing has its languages, but may lack what it is poor at, such as code.
            self._length = model.window_length(wanted, None)
            self._sequences = _bundled_windows(model, wanted // self._length // 2, self._length)
            self._unwritten = wanted // self._length - len(self._sequences)
        else:
            # The bundled text is shorter than the default, which is no reason for a warning.
            heard = notes if text or tokens else Notes()
            self._sequences = model.inputs(
                text or bundled_text(model.tokenizer), wanted, None, heard
            )
        self.has_own_text = bool(self._unwritten)
        self.has_bundled_text = not text and bool(self._sequences)
        self._lengths = [self._length] * self._unwritten + list(map(len, self._sequences))
        self.tokens = sum(self._lengths)
        self.expected_bytes = summary.expected_bytes(model.streamed)

    def sequences(self) -> Sequences:
        """The token ids. If the model writes some, it does so at the first call."""
        model = self.model
        model.streamed.weights.fetch()
        if self._unwritten:
            assert isinstance(model, LanguageModel)
            with model.session.showing_progress(self._unwritten * self._length):
                own = generation.generate(model, self._unwritten, self._length, self._random)
            self._sequences, self._unwritten = [*own, *self._sequences], 0
        return self._sequences

    def measure(self) -> Measurement:
        model, sequences = self.model, self.sequences()
        with model.session.showing_progress(summary.progress_tokens(self._lengths)):
            measured = summary.measure(model, sequences, self._random)
        return Measurement(measured, summary.unreached(model.streamed, measured))


def _bundled_windows(model: LanguageModel, count: int, length: int) -> Sequences:
    """Up to so many windows, from all over the bundled text."""
    text = bundled_text(model.tokenizer)
    most_tokens = len(text.contents.encode())
    windows = model.inputs(text, most_tokens, length, Notes())
    count = min(count, len(windows))
    return [windows[at * len(windows) // count] for at in range(count)]
