"""The rotary position embedding, and the ways in which it is stretched to a longer context."""

import math

import numpy as np

from qtool.kernels.operands import Data
from qtool.models.hyperparameters.base import Config, Hyperparameters

_YARN = {
    "extrapolation_factor": "yarn_ext_factor",
    "attn_factor": "yarn_attn_factor",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
}


def rope_of(config: Config) -> Config:
    """The rotation of the layers with full attention, in the spelling of transformers 5."""
    given = Config(config.part("rope_scaling") or config.part("rope_parameters"))
    given = Config(given.part("full_attention") or given.entries)
    outer = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    return Config(outer | {"rope_type": given.get("type", "default")} | given.entries)


def add_rope(found: Hyperparameters, config: Config, own: object = None) -> None:
    keys, rope = found.keys, rope_of(config)
    keys["rope.freq_base"] = rope.number("rope_theta")
    if (kind := rope.get("rope_type")) in ("default", own):
        return
    if kind == "dynamic":
        found.ignored.append("it has no dynamic rope scaling, which matters past the usual context")
        return
    rope.require("rope_type", "linear", "yarn")
    keys |= {"rope.scaling.type": str(kind), "rope.scaling.factor": rope.number("factor")}
    if kind == "yarn":
        keys["rope.scaling.original_context_length"] = rope.count(
            "original_max_position_embeddings", config.count("max_position_embeddings")
        )
        keys |= {
            f"rope.scaling.{new}": rope.number(old) for old, new in _YARN.items() if old in rope
        }
        if "truncate" in rope:
            keys["rope.scaling.yarn_truncate"] = bool(rope.get("truncate"))
        if "mscale" in rope and "mscale_all_dim" in rope:
            found.ignored.append("it does not apply YaRN's mscale")


def omit_usual_base(found: Hyperparameters) -> None:
    if found.keys["rope.freq_base"] == 10000:
        del found.keys["rope.freq_base"]


def llama3_factors(rope: Config, length: int) -> Data:
    """What each frequency is divided by: 1 for short waves, `factor` for long, blended between."""
    factor, trained = rope.number("factor", 8), rope.count("original_max_position_embeddings", 8192)
    low, high = rope.number("low_freq_factor", 1), rope.number("high_freq_factor", 4)
    exponents = np.arange(0, length, 2, dtype=np.float32) / np.float32(length)
    frequencies = 1 / (rope.number("rope_theta") ** exponents.astype(float)).astype(np.float32)
    waves = 1 / frequencies * np.float32(2 * math.pi)
    with np.errstate(all="ignore"):
        share = (1 / waves * np.float32(trained) - np.float32(low)) / np.float32(high - low)
        blended = 1 / ((1 - share) / np.float32(factor) + share)
    choices = [waves < trained / high, waves > trained / low]
    return np.select(choices, [1, factor], blended).astype(np.float32)
