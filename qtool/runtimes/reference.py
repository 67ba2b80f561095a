"""Running the reference once, and scoring one candidate after another against it."""

from collections.abc import Callable, Iterable
from typing import IO

import numpy as np
import torch

from qtool.errors import QtoolError
from qtool.runtimes.scores import Scores
from qtool.runtimes.tasks.base import Sequences, TaskModel, TokenBatch, batches

#: A candidate, as a function from a batch to what `TaskModel.predictions` would yield for it.
Predictor = Callable[[TokenBatch], Iterable[torch.Tensor]]


class ReferenceRun:
    """The reference's outputs are kept in `spool`, a file, so that a long text needs no memory."""

    def __init__(self, model: TaskModel, sequences: Sequences, spool: IO[bytes]) -> None:
        self.model, self.sequences, self._spool = model, sequences, spool
        self.tokens = sum(map(len, sequences))
        with model.session.showing_progress(self.tokens):
            for batch in batches(sequences, model.session.device):
                np.save(spool, model.outputs(batch).cpu().numpy())

    def score_model(self, candidate: TaskModel) -> Scores:
        with self.model.session.showing_progress(self.tokens):
            return self.score(lambda batch: candidate.predictions(candidate.outputs(batch)))

    def score(self, predict: Predictor) -> Scores:
        model, compared = self.model, []
        self._spool.seek(0)
        for batch in batches(self.sequences, model.session.device):
            outputs = torch.from_numpy(np.load(self._spool)).to(model.session.device)
            compared.append(model.compare(batch, model.predictions(outputs), predict(batch)))
        scores = model.scores(torch.cat(compared, dim=1), len(self.sequences))
        if not scores.is_reference_finite:
            message = "the reference's predictions are NaN or infinite; try `qtool check`"
            raise QtoolError("nan", message, model.label)
        return scores
