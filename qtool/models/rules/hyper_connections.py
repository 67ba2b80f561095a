"""Manifold-constrained hyper-connections (mHC), as in DeepSeek-V4.

The residual stream has several copies. Around each attention and each feed-forward network, a
small matrix decides how they are read, written and mixed.
"""

from qtool.jsontext import Json
from qtool.models.rules.architecture import Rules
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.decoder import Layer
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import FixedSetting, Key

#: llama.cpp's kernels take no other number of copies.
STREAMS = 4
_PLACES, _PARTS = ("attn", "ffn"), ("fn", "base", "scale")
#: From the names in transformers' modules to those in published checkpoints.
SYNONYMS = {f"{place}_hc.{part}": f"hc_{place}_{part}" for place in _PLACES for part in _PARTS}


class _Streams(Key):
    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        super().write(config, header)
        FixedSetting(self.setting, STREAMS).write(config, header)

    def read(self, header: HeaderReader, config: Json) -> None:
        super().read(header, config)
        if config[self.setting] != STREAMS:
            header.reject(f"{header.full_name(self.key)} must be {STREAMS}")


KEYS = (
    _Streams("hyper_connection.count", "hc_mult"),
    Key("hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters"),
    Key("hyper_connection.epsilon", "hc_eps", float),
)


def layer_rules(layer: Layer) -> Rules:
    config = layer.model.config
    streams = config.count("hc_mult")
    weights = (2 + streams) * streams  # to read each stream, to write it, and to mix each pair
    shapes = {"fn": (weights, streams * config.width), "base": (weights,), "scale": (3,)}
    for place in _PLACES:
        for part, shape in shapes.items():
            yield layer.tensor(f"hc_{place}_{part}", f"hc_{place}_{part}.weight", shape)
