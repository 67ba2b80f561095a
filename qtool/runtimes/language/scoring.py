"""How far candidates' predictions lie from a reference's, token by token."""

from typing import NamedTuple

import numpy as np
import torch

from qtool.kernels.operands import Data
from qtool.runtimes.language.model import Model, batches


class Scores(NamedTuple):
    """Arrays of `[windows, scored tokens]`."""

    kl: Data
    same_top: Data
    surprise: Data  # minus the logarithm of the probability given to the text's next token
    reference_surprise: Data


def score(reference: Model, candidates: list[Model], tokens: Data) -> list[Scores]:
    """Judge the predictions made in the second half of each row of `tokens`, but for the last."""
    half = tokens.shape[1] // 2
    found: list[list[torch.Tensor]] = [[] for _ in candidates]
    for batch in batches(torch.from_numpy(tokens)):
        following = batch[:, half + 1 :].flatten().to(reference.context.device)
        expected = reference.hidden(batch)[:, half:-1].flatten(0, 1)
        for candidate, parts in zip(candidates, found, strict=True):
            actual = candidate.hidden(batch)[:, half:-1].flatten(0, 1)
            runs = (whole.split(reference.head_tokens) for whole in (expected, actual, following))
            with reference.holding(reference.head), candidate.holding(candidate.head):
                for ours, theirs, targets in zip(*runs, strict=True):
                    parts.append(_judge(reference.logits(ours), candidate.logits(theirs), targets))
    shape = (len(Scores._fields), len(tokens), -1)
    return [
        Scores(*torch.cat(parts, 1).numpy().astype(np.float64).reshape(shape)) for parts in found
    ]


def _judge(expected: torch.Tensor, actual: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    same_top = (expected.argmax(-1) == actual.argmax(-1)).float()
    p, q = expected.log_softmax(-1), actual.log_softmax(-1)
    surprises = [-logarithms.gather(1, targets[:, None])[:, 0] for logarithms in (q, p)]
    # Some models rule tokens out with an infinite logit, on both sides.
    terms = (p - q).masked_fill_(p == -torch.inf, 0).mul_(p.exp_())
    return torch.stack([terms.sum(-1).clamp_(min=0), same_top, *surprises]).cpu()
