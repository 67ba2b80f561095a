"""Kimi's delta attention (KDA): linear attention whose state decays channel by channel."""

from collections.abc import Iterator

from qtool.jsontext import Json
from qtool.models.rules.architecture import Rules
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.decoder import Layer
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import Key, KeyRule, Setting, shortest
from qtool.models.rules.steps import Exp, Negate, Reshape, Split

#: From each standard setting to its name in the `linear_attn_config` of a published model.
_PUBLISHED = {
    "linear_head_dim": "head_dim",
    "linear_num_heads": "num_heads",
    "linear_conv_kernel_dim": "short_conv_kernel_size",
    "linear_lower_bound": "gate_lower_bound",
}
_BOUND, _BOUND_KEY = "linear_lower_bound", "kda.gate_lower_bound"
_USUAL_BOUND = -5.0


def with_kda_settings(config: ModelConfig) -> ModelConfig:
    if "linear_attn_config" not in config:
        return config
    given = config.part("linear_attn_config")
    config |= {name: given[own] for name, own in _PUBLISHED.items() if own in given}
    if given.get("safe_gate", True) and _BOUND not in config:
        config |= {_BOUND: _USUAL_BOUND}
    return config


def _lower_bound(config: ModelConfig) -> float | None:
    """The least that the logarithm of the decay can be. Without one, a softplus gives that."""
    if (bound := config.get(_BOUND)) is None:
        return None
    if type(bound) not in (int, float) or not abs(bound) < 1e38:
        raise config.wrong(_BOUND, "a number")
    return float(bound)


class KdaHeads(KeyRule):
    _SIZES = (
        Key("kda.head_dim", "linear_head_dim"),
        Key("ssm.conv_kernel", "linear_conv_kernel_dim"),
    )

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        for rule in self._SIZES:
            rule.write(config, header)
        if (bound := _lower_bound(config)) is not None:
            header.put(_BOUND_KEY, bound)
        if (heads := config.count("linear_num_heads")) != config.heads:
            header.refuse(
                f"the linear attention in config.json has {heads} heads, but llama.cpp gives it "
                f"the {config.heads} of the other layers"
            )

    def read(self, header: HeaderReader, config: Json) -> None:
        for rule in self._SIZES:
            rule.read(header, config)
        config["linear_num_heads"] = config.get("num_attention_heads")
        config[_BOUND] = shortest(header.get(_BOUND_KEY))
        published = {own: config[name] for name, own in _PUBLISHED.items()}
        config["linear_attn_config"] = published | {"safe_gate": config[_BOUND] is not None}

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        for rule in self._SIZES:
            yield from rule.settings(config, context)
        yield Setting(_BOUND, _lower_bound(config))


def kda_rules(layer: Layer) -> Rules:
    """The tensors of `self_attn`. The forget gate `f` and the output gate `g` are of low rank."""
    config = layer.model.config
    heads, size = config.count("linear_num_heads"), config.count("linear_head_dim")
    width, inner = config.width, heads * size
    for part in "qkv":
        yield layer.weight(f"self_attn.{part}_proj", f"attn_{part}", (inner, width))
    yield from _convolutions(layer, (inner, 1, config.count("linear_conv_kernel_dim")))
    for gate in "fg":
        yield layer.weight(f"self_attn.{gate}_a_proj", f"ssm_{gate}_a", (size, width))
        yield layer.weight(f"self_attn.{gate}_b_proj", f"ssm_{gate}_b", (inner, size))
    yield layer.weight("self_attn.b_proj", "ssm_beta", (heads, width))
    yield layer.tensor("self_attn.A_log", "ssm_a", (heads,), Exp(), Negate())
    yield layer.tensor("self_attn.dt_bias", "ssm_dt.bias", (inner,))
    yield layer.norm("self_attn.o_norm", "ssm_norm", size)
    yield layer.weight("self_attn.o_proj", "attn_output", (width, inner))


def _convolutions(layer: Layer, shape: tuple[int, int, int]) -> Rules:
    """Queries, keys and values have one each, and transformers joins the three as it loads."""
    targets = tuple(f"ssm_conv1d_{part}.weight" for part in "qkv")
    # The converter adds an axis of length 1. llama.cpp needs none, and drops it when it quantizes.
    has_three_axes = layer.model.gguf_shape(layer.target(targets[0])) == shape
    steps = () if has_three_axes else (Reshape(shape, (1, *shape)),)
    if layer.model.stores(layer.source("self_attn.conv1d.weight")):
        joined = {"self_attn.conv1d.weight": (3 * shape[0], *shape[1:])}
        yield layer.rule(joined, targets, Split((shape[0],) * 3), *steps)
        return
    for part, target in zip("qkv", targets, strict=True):
        yield layer.tensor(f"self_attn.{part}_conv1d.weight", target, shape, *steps)
