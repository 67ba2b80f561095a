"""The rope of DeepSeek-V2's attention, whose scaling also changes the scale of the softmax.

transformers multiplies that scale by the square of `1 + 0.1 * mscale_all_dim * log(factor)`.
llama.cpp multiplies it by the square of `1 + yarn_log_multiplier * log(factor)`, and also by that
of its own factor on the rope. So a multiplier exists that makes them agree, whatever the config.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from qtool.models.rules.config import ModelConfig
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import Setting, are_alike
from qtool.models.rules.rotary import Rotary, yarn_magnitude
from qtool.models.rules.yarn import RopeWithYarnHabit

_MULTIPLIER, _MAGNITUDE = "rope.scaling.yarn_log_multiplier", "rope.scaling.attn_factor"


@dataclass(frozen=True)
class LatentRope(RopeWithYarnHabit):
    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        super().write(config, header)
        rotary = self.rotary(config)
        stretch = rotary.factor if rotary.kind in ("linear", "yarn") else 1
        implied = rotary.magnitude if rotary.kind == "yarn" else yarn_magnitude(stretch)
        missing = softmax_factor(rotary) / implied
        if stretch < 1 or (stretch == 1 and not are_alike(missing, 1.0)):
            header.refuse(
                f"the rope in config.json has rope_type {rotary.kind!r:.30} and a scale for "
                "attention that llama.cpp cannot do, so the file would load and be wrong"
            )
        elif not are_alike(missing, 1.0):
            header.put(_MULTIPLIER, (missing - 1) / math.log(stretch))
            # With a multiplier, llama.cpp leaves out the factor that YaRN usually puts on the rope.
            header.keys.pop(f"{header.architecture}.{_MAGNITUDE}", None)
            if not are_alike(rotary.magnitude, 1.0):
                header.put(_MAGNITUDE, rotary.magnitude)

    def read_scaling(self, header: HeaderReader, plain: Rotary) -> Rotary:
        rotary = super().read_scaling(header, plain)
        multiplier = _signed(ModelConfig({"multiplier": header.get(_MULTIPLIER)}), "multiplier")
        if rotary.kind == "default":
            return rotary
        if rotary.kind not in ("linear", "yarn") or rotary.factor <= 1:
            if rotary.magnitude != 1 or rotary.factor < 1:
                header.refuse("no config scales the rope and the attention as these keys do")
            return rotary
        implied = yarn_magnitude(rotary.factor)
        if rotary.kind == "yarn":
            implied = rotary.magnitude / implied if multiplier else rotary.magnitude
        factor = implied * (1 + multiplier * math.log(rotary.factor))
        weight = round((factor - 1) / (0.1 * math.log(rotary.factor)), 6)
        stated: dict[str, float] = {"mscale_all_dim": weight} if weight else {}
        if rotary.kind == "yarn" and weight > 0 and are_alike(implied, 1.0):
            stated["mscale"] = weight
        elif rotary.kind == "yarn":
            stated["attention_factor"] = implied
        return rotary.but(**stated)

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield from super().settings(config, context)
        factor = softmax_factor(self.rotary(config))
        yield Setting("the factor from mscale_all_dim", factor, f"{factor:.6g}")


def softmax_factor(rotary: Rotary) -> float:
    """transformers multiplies the scale of the softmax by the square of this."""
    if rotary.kind == "default":
        return 1.0
    return yarn_magnitude(rotary.factor, _signed(rotary.parameters, "mscale_all_dim"))


def _signed(config: ModelConfig, name: str) -> float:
    value = config.get(name, 0)
    if type(value) not in (int, float) or not abs(value) < 1e6:
        raise config.wrong(name, "a number")
    return float(value)
