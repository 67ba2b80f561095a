"""One run of `evaluate`: the reference once, and then each candidate in its runtime."""

from collections.abc import Mapping
from contextlib import ExitStack
from tempfile import TemporaryFile

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.errors import QtoolError, listing
from qtool.notes import Notes
from qtool.runtimes.activations import declared_activations
from qtool.runtimes.llama_cpp import judging
from qtool.runtimes.reference import ReferenceRun
from qtool.runtimes.scores import Scores
from qtool.runtimes.streaming.rounding import round_inputs
from qtool.runtimes.tasks.base import Sequences, TaskModel
from qtool.runtimes.text import TextFile
from qtool.scheduler import doing
from qtool.schemes.tensor import Tensor


class Evaluation:
    """`close` it, to free the scratch files in which the reference's outputs are kept."""

    def __init__(
        self,
        model: TaskModel,
        source: Checkpoint,
        text: TextFile,
        sequences: Sequences,
        notes: Notes,
    ) -> None:
        self._model, self._text, self._sequences, self._notes = model, text, sequences, notes
        self._scratch_files = ExitStack()
        self._runs: dict[str, ReferenceRun] = {}
        self._round_activations(model, source)

    def close(self) -> None:
        self._scratch_files.close()

    def paired(self, candidate: Checkpoint, tensors: Mapping[str, Tensor]) -> TaskModel:
        """The model on a candidate's tensors, which must be all that it needs, and no others."""
        model = self._model.with_weights(candidate, tensors)
        weights, also_unused = model.streamed.weights, set(self._model.streamed.weights.unused)
        extra = [n for n in weights.unused if n not in also_unused and not weights.is_disposable(n)]
        if extra:
            message = f"nothing in {self._model.label} pairs with {listing(extra)}"
            raise QtoolError("unpaired", message, candidate.label)
        self._round_activations(model, candidate)
        return model

    def _round_activations(self, model: TaskModel, checkpoint: Checkpoint) -> None:
        declared = declared_activations(checkpoint)
        self._notes.relay(declared.findings)
        round_inputs(model.streamed, declared.roundings)

    def require_llama_cpp(self) -> None:
        judging.require_programs(self._model)

    def score_in_transformers(self, candidate: TaskModel) -> Scores:
        candidate.streamed.weights.fetch()
        return self._run_on(self._sequences).score_model(candidate)

    def score_in_llama_cpp(self, candidate: Checkpoint) -> judging.LlamaCppVerdict:
        return judging.judge(candidate, self._model, self._text, self._sequences, self._run_on)

    def _run_on(self, sequences: Sequences) -> ReferenceRun:
        """The reference runs once on any sequences, however many candidates ask for them."""
        if (key := repr(sequences)) not in self._runs:
            self._model.streamed.weights.fetch()
            spool = self._scratch_files.enter_context(TemporaryFile(prefix="qtool-"))  # noqa: SIM115
            with doing(f"Running {self._model.label}"):
                self._runs[key] = ReferenceRun(self._model, sequences, spool)
        return self._runs[key]
