"""The rotary position embedding (rope) as transformers computes it from a config."""

import math
from dataclasses import dataclass

import numpy as np

from qtool.jsontext import Json
from qtool.kernels.operands import Data
from qtool.models.rules.config import FULL, SLIDING, ModelConfig

ORIGINAL_CONTEXT = "original_max_position_embeddings"
ROPE_TYPES = ("default", "dynamic", "linear", "yarn", "llama3", "longrope", "proportional")
#: llama.cpp's converter divides a frequency by this to switch it off.
NO_ROTATION = 1e30


def with_rope_parameters(config: ModelConfig) -> ModelConfig:
    """The config with all that concerns the rope in `rope_parameters`, as in transformers 5."""
    given = config.part("rope_scaling") or config.part("rope_parameters")
    outer = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}

    def completed(rope: Json) -> Json:
        stated = {name: value for name, value in rope.items() if value is not None}
        return outer | {"rope_type": rope.get("type") or "default"} | stated

    if by_layer_type := [kind for kind in (FULL, SLIDING) if kind in given]:
        rope = {kind: completed(ModelConfig(given).part(kind)) for kind in by_layer_type}
    else:
        rope = completed(given)
        if ORIGINAL_CONTEXT in config:
            rope[ORIGINAL_CONTEXT] = config.get(ORIGINAL_CONTEXT)
    return config | {"rope_parameters": rope, "rope_scaling": None}


@dataclass(frozen=True)
class Rotary:
    """One rope. Pair `i` of a head turns by `base ** (-2 i / dims) / divisors[i]` a token."""

    parameters: ModelConfig
    dims: int  # how many of each head's values are rotated
    context: int

    @property
    def kind(self) -> str:
        return str(self.parameters.get("rope_type", "default"))

    @property
    def base(self) -> float:
        return self.parameters.number("rope_theta")

    @property
    def original_context(self) -> int:
        return self.parameters.count(ORIGINAL_CONTEXT, self.context)

    @property
    def factor(self) -> float:
        """By how much the context is stretched."""
        implied = self.context / self.original_context if self.kind in ("yarn", "longrope") else 1
        return self.parameters.number("factor", implied)

    def but(self, **changes: object) -> "Rotary":
        return Rotary(self.parameters | changes, self.dims, self.context)

    @property
    def magnitude(self) -> float:
        """The factor on the rotated parts of queries and keys."""
        given = self.parameters
        if self.kind not in ("yarn", "longrope"):
            return 1.0
        if "attention_factor" in given:
            return given.number("attention_factor")
        if self.kind == "longrope":
            return math.sqrt(1 + math.log(max(self.factor, 1), max(self.original_context, 2)))
        if given.get("mscale") and given.get("mscale_all_dim"):
            of_all = yarn_magnitude(self.factor, given.number("mscale_all_dim"))
            return yarn_magnitude(self.factor, given.number("mscale")) / of_all
        return yarn_magnitude(self.factor)

    def frequencies(self, long: bool = False) -> Data:
        frequencies: Data = self.base ** -(np.arange(0, self.dims, 2) / self.dims)
        return frequencies / self.divisors(long)

    def divisors(self, long: bool = False) -> Data:
        """Only `longrope` has others for a text that is `long`, beyond the original context.

        Dynamic scaling sets in past the stated context, so it has none.
        """
        pairs = (self.dims + 1) // 2
        if self.kind == "longrope":
            return self.parameters.numbers("long_factor" if long else "short_factor", pairs)
        if self.kind == "llama3":
            return self._llama3_divisors()
        if self.kind == "yarn":
            return self._yarn_divisors()
        divisors = np.full(pairs, self.factor if self.kind in ("linear", "proportional") else 1.0)
        if self.kind == "proportional":
            share = self.parameters.number("partial_rotary_factor", 1)
            divisors[int(share * self.dims // 2) :] = NO_ROTATION
        return divisors

    def _yarn_divisors(self) -> Data:
        """1 for pairs that turn often in the original context, and `factor` for the slowest."""

        def pair_that_turns(times: float) -> float:
            wavelengths = self.original_context / (2 * math.pi * times)
            return self.dims * math.log(wavelengths) / (2 * math.log(self.base) or 1)

        given = self.parameters
        first = pair_that_turns(given.number("beta_fast") if given.get("beta_fast") else 32)
        last = pair_that_turns(given.number("beta_slow") if given.get("beta_slow") else 1)
        if given.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.dims - 1)
        stretched = np.clip(
            (np.arange((self.dims + 1) // 2) - first) / (last - first or 1e-3), 0, 1
        )
        divisors: Data = 1 / (stretched / self.factor + 1 - stretched)
        return divisors

    def _llama3_divisors(self) -> Data:
        """1 for short waves, `factor` for long ones, and a blend between.

        The float32 arithmetic gives the same bits as llama.cpp's converter.
        """
        given, f32 = self.parameters, np.float32
        factor, trained = given.number("factor", 8), self.original_context
        low, high = given.number("low_freq_factor", 1), given.number("high_freq_factor", 4)
        exponents = np.arange(0, self.dims, 2, dtype=f32) / f32(self.dims)
        with np.errstate(all="ignore"):
            frequencies = 1 / (self.base ** exponents.astype(float)).astype(f32)
            waves = 1 / frequencies * f32(2 * math.pi)
            share = (1 / waves * f32(trained) - f32(low)) / f32(high - low)
            blended = 1 / ((1 - share) / f32(factor) + share)
        choices = [waves < trained / high, waves > trained / low]
        return np.select(choices, [1, factor], blended).astype(f32)

    def __str__(self) -> str:
        text = f"base {self.base:.10g} on {self.dims} values of a head"
        if self.kind in ("default", "dynamic"):
            return text
        stretch = float(self.divisors(long=True).max()) if self.kind in ROPE_TYPES else self.factor
        text += f", {self.kind} scaling by up to {stretch:.4g}"
        if self.kind == "yarn":
            text += f" from {self.original_context} tokens"
            unusual = [n for n in ("beta_fast", "beta_slow", "truncate") if n in self.parameters]
            text += "".join(f", {name} {self.parameters.get(name)}" for name in unusual)
        return text + (f", attention factor {self.magnitude:.4g}" if self.magnitude != 1 else "")


def yarn_magnitude(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))
