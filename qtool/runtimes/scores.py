"""What a candidate's outputs lose beside the reference's, and the figures that sum that up."""

import math
from typing import NamedTuple

import numpy as np

from qtool.kernels.operands import Data
from qtool.results.records import finite

Figures = dict[str, float | None]


class TokenScores(NamedTuple):
    """Of a language model. The arrays are `[windows, scored tokens]`."""

    kl: Data
    same_top: Data
    surprise: Data  # minus the logarithm of the probability given to the text's next token
    reference_surprise: Data

    @property
    def is_reference_finite(self) -> bool:
        return bool(np.isfinite(self.reference_surprise).all())

    def reference_figures(self) -> Figures:
        return {"scored": self.kl.size, "perplexity": _perplexity(self.reference_surprise)}

    def figures(self) -> Figures:
        kl, windows = finite(self.kl.mean()), len(self.kl)
        figures: Figures = {"kl": kl, "kl_error": None, "kl_p99": None, "same_top": None}
        if kl is not None:
            figures["kl_p99"] = float(np.quantile(self.kl, 0.99))
            figures["same_top"] = float(self.same_top.mean())
            if windows > 1:
                figures["kl_error"] = float(self.kl.mean(1).std(ddof=1)) / math.sqrt(windows)
        return figures | {"perplexity": _perplexity(self.surprise)}


class EmbeddingScores(NamedTuple):
    """Of an embedder. The arrays have one value for each paragraph."""

    cosine: Data
    reference_length: Data

    @property
    def is_reference_finite(self) -> bool:
        return bool(np.isfinite(self.reference_length).all())

    def reference_figures(self) -> Figures:
        return {"paragraphs": self.cosine.size}

    def figures(self) -> Figures:
        return {"cosine": finite(self.cosine.mean()), "cosine_min": finite(self.cosine.min())}


Scores = TokenScores | EmbeddingScores


def _perplexity(surprise: Data) -> float | None:
    with np.errstate(over="ignore"):
        return finite(np.exp(surprise.mean()))
