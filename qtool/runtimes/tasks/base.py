"""What `evaluate` and `calibrate` ask of a model, whatever it is for."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

import torch

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.errors import QtoolError
from qtool.notes import Notes
from qtool.runtimes.scores import Scores
from qtool.runtimes.streaming.network import StreamedNetwork
from qtool.runtimes.streaming.session import TorchSession
from qtool.runtimes.text import Text
from qtool.schemes.tensor import Tensor

#: Tokens that go through the layers at once. The weights are read again for each such batch.
BATCH_TOKENS = 2048
#: The length of a window, and the longest of a paragraph, unless `--context` gives another.
DEFAULT_CONTEXT = 512

#: The token ids of each window or paragraph.
Sequences = Sequence[Sequence[int]]


class ModelSetup(NamedTuple):
    """What a reference shares with its candidates."""

    session: TorchSession
    config: Any
    tokenizer: Any
    tokenizer_json: str | None  # the file of that name


class TokenBatch(NamedTuple):
    """Both are `[sequences, length]`. Shorter sequences are padded at their ends."""

    tokens: torch.Tensor
    mask: torch.Tensor  # false for padding

    @property
    def size(self) -> int:
        """The number of real tokens."""
        return int(self.mask.sum())


def batches(sequences: Sequences, device: torch.device, divisor: int = 1) -> Iterator[TokenBatch]:
    """The sequences in order, in batches of at most `BATCH_TOKENS / divisor` with the padding."""
    gathered: list[Sequence[int]] = []
    for sequence in sequences:
        longest = max(map(len, [sequence, *gathered]))
        if gathered and (len(gathered) + 1) * longest * divisor > BATCH_TOKENS:
            yield _padded(gathered, device)
            gathered = []
        gathered.append(sequence)
    if gathered:
        yield _padded(gathered, device)


def _padded(sequences: Sequences, device: torch.device) -> TokenBatch:
    rows = [torch.tensor(sequence, device=device) for sequence in sequences]
    padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
    return TokenBatch(tokens=padded.clamp(min=0), mask=padded >= 0)


class TaskModel(ABC):
    """A streamed network, with the inputs, loss and score of its task."""

    streamed: StreamedNetwork
    #: The last matrix, if it is so large that calibration should not multiply by it needlessly.
    head: torch.nn.Module | None = None
    #: Whether each sequence's first token is an attention sink, whose activations are far larger
    #: than any other's and would swamp an average.
    starts_with_sink = False

    def __init__(self, setup: ModelSetup, label: str) -> None:
        self.setup, self.label = setup, label
        self.session, self.tokenizer = setup.session, setup.tokenizer

    @abstractmethod
    def with_weights(self, candidate: Checkpoint, tensors: Mapping[str, Tensor]) -> Self:
        """The same network on a candidate's `tensors`, which have the reference's names."""

    @abstractmethod
    def inputs(self, text: Text, tokens: int, context: int | None, notes: Notes) -> Sequences:
        """The first `tokens` of the text, in sequences of at most `context`."""

    @abstractmethod
    def outputs(self, batch: TokenBatch) -> torch.Tensor:
        """Run the layers. The result is small enough to keep, and `predictions` finishes it."""

    @abstractmethod
    def predictions(self, outputs: torch.Tensor) -> Iterator[torch.Tensor]:
        """What is scored, in runs of rows that fit in memory."""

    @abstractmethod
    def compare(
        self, batch: TokenBatch, expected: Iterable[torch.Tensor], actual: Iterable[torch.Tensor]
    ) -> torch.Tensor:
        """From two models' predictions to `[fields of the scores, predictions]`."""

    @abstractmethod
    def scores(self, compared: torch.Tensor, sequences: int) -> Scores:
        """From the results of `compare` for all batches, joined."""

    @abstractmethod
    def run_forward(self, batch: TokenBatch) -> None:
        """Pass a batch through every matrix."""

    @abstractmethod
    def run_backward(
        self, batch: TokenBatch, watching: AbstractContextManager[Any], random: torch.Generator
    ) -> int:
        """Pass a batch forwards under `watching`, and the gradient of a random loss backwards.

        The expected square of that gradient is the curvature of the score. The result is the
        number of terms that the loss sums.
        """

    @property
    def max_positions(self) -> int | None:
        """The most tokens that the model takes at once, if it says."""
        stated = getattr(self.setup.config.get_text_config(), "max_position_embeddings", None)
        return stated if isinstance(stated, int) and stated > 0 else None

    def require_known_tokens(self, sequences: Sequences) -> None:
        rows = self.streamed.network.get_input_embeddings().weight.shape[0]
        if (highest := max(map(max, sequences))) >= rows:
            message = f"the tokenizer gives token {highest}, and the model has only {rows}"
            raise QtoolError("damaged", message, self.label)
