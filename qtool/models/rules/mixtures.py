"""Keys and tensors of mixtures of experts that are routed as DeepSeek's are.

The router scores every expert. A bias and groups of experts affect which are chosen, but not
their weights. Those are the chosen scores, perhaps made to sum to 1, times a scale.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from qtool.jsontext import Json
from qtool.models.rules.architecture import Rules
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.decoder import EXPERT_WIDTH, EXPERTS, Layer
from qtool.models.rules.drafts import draft_count
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import Key, KeyRule, Setting, one_for_all, shortest
from qtool.models.rules.tensors import TensorRule

#: For a `Variant` whose config counts its experts as DeepSeek's does.
ROUTED_EXPERTS = {"num_local_experts": "n_routed_experts"}
SELECTION_BIAS = "exp_probs_b.bias"
GATING = "expert_gating_func"
#: llama.cpp's numbers for the functions that turn a router's logits into scores.
GATINGS = {"softmax": 1, "sigmoid": 2, "sqrtsoftplus": 4}

NORMALIZED_WEIGHTS = Key("expert_weights_norm", "norm_topk_prob", bool, default=False)
SHARED_EXPERTS = Key("expert_shared_count", "n_shared_experts", may_be_zero=True, is_cosmetic=True)
LEADING_DENSE_LAYERS = Key(
    "leading_dense_block_count",
    "first_k_dense_replace",
    default=0,
    may_be_zero=True,
    is_cosmetic=True,
)


@dataclass(frozen=True)
class Gating(KeyRule):
    """The one function with which the model's class in transformers scores the experts."""

    function: str
    #: Whether llama.cpp assumes that function for the architecture if the key is absent.
    is_assumed: bool = False

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        header.put(GATING, GATINGS[self.function])

    def read(self, header: HeaderReader, config: Json) -> None:
        number, name = header.get(GATING), header.full_name(GATING)
        if not number and not self.is_assumed:
            header.reject(f"the key {name} is missing")
        elif number and number != GATINGS[self.function]:
            header.refuse(
                f"{name} is {number!r:.20}, but this architecture scores its experts with "
                f"{self.function}, which is {GATINGS[self.function]}"
            )


class ExpertScale(KeyRule):
    """The factor on the routed experts' output. llama.cpp takes 0 for 1."""

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        header.put("expert_weights_scale", config.number("routed_scaling_factor", 1))

    def read(self, header: HeaderReader, config: Json) -> None:
        config["routed_scaling_factor"] = shortest(header.get("expert_weights_scale") or 1.0)

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield Setting("routed_scaling_factor", config.number("routed_scaling_factor", 1))


class SwigluLimit(KeyRule):
    """The limit on the gate and up values of every feed-forward network."""

    _ROUTED, _OTHERS = "swiglu_clamp_exp", "swiglu_clamp_shexp"

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        limits = [config.number("swiglu_limit")] * (config.layers + draft_count(config))
        header.put(self._ROUTED, limits)
        header.put(self._OTHERS, limits)

    def read(self, header: HeaderReader, config: Json) -> None:
        limit = one_for_all(header.get(self._ROUTED))
        if (
            not limit
            or isinstance(limit, list)
            or one_for_all(header.get(self._OTHERS, limit)) != limit
        ):
            name = header.full_name(self._ROUTED)
            header.refuse(f"{name} and {self._OTHERS} must have one limit for all the layers")
            limit = header.fallbacks.get("swiglu_limit")
        config["swiglu_limit"] = shortest(limit)

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield Setting("swiglu_limit", config.number("swiglu_limit"))


class ExpertGroups(KeyRule):
    """Experts are chosen only from the best groups, which are ranked by their two best scores.

    llama.cpp does so for every architecture that has these keys. This comes after `EXPERTS`.
    """

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        groups, used = expert_groups(config)
        if problem := _problem_with_groups(config, groups, used):
            header.refuse(f"n_group and topk_group in config.json make {problem}")
        if groups < config.experts:
            header.put("expert_group_count", groups)
            header.put("expert_group_used_count", used)

    def read(self, header: HeaderReader, config: Json) -> None:
        groups, used = header.get("expert_group_count"), header.get("expert_group_used_count")
        if groups in (None, 0, 1):
            groups = used = 1
        config |= {"n_group": groups, "topk_group": used or groups}
        read = ModelConfig(config)
        groups, used = read.count("n_group"), read.count("topk_group")
        if 1 < groups <= used:
            header.reject(f"{header.full_name('expert_group_used_count')} must be below {groups}")
        elif problem := _problem_with_groups(read, groups, used):
            header.reject(f"{header.full_name('expert_group_count')} makes {problem}")

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        groups, used = expert_groups(config)
        yield Setting("n_group", (groups, used), f"{groups}, with topk_group {used}")


def expert_groups(config: ModelConfig) -> tuple[int, int]:
    """The number of groups, and of those that are used. Using them all is as good as having one."""
    groups = config.count("n_group", 1)
    used = config.count("topk_group", groups)
    return (groups, used) if used < groups else (1, 1)


def _problem_with_groups(config: ModelConfig, groups: int, used: int) -> str | None:
    if groups == 1:
        return None
    size = config.experts // groups
    if size < 2 or config.experts % groups:
        return f"{groups} groups of {config.experts} experts, but each needs as many, at least two"
    if used * size < config.count("num_experts_per_tok"):
        return f"only {used * size} experts available, which is fewer than a token takes"
    return None


def selection_bias(layer: Layer, source: str = "mlp.gate.e_score_correction_bias") -> TensorRule:
    """What is added to the scores when the experts are chosen."""
    return layer.tensor(source, SELECTION_BIAS, (layer.model.config.experts,))


def is_leading_dense(layer: Layer) -> bool:
    return layer.number < layer.model.config.count("first_k_dense_replace", 0, least=0)


def dense_or_mixture(layer: Layer, *, has_selection_bias: bool = True) -> Rules:
    """A layer's `mlp`: dense in the leading layers, and routed and shared experts in the rest."""
    config = layer.model.config
    if is_leading_dense(layer):
        yield from layer.feed_forward(config.count("intermediate_size"))
        return
    inner = config.count("moe_intermediate_size")
    yield layer.router()
    if has_selection_bias:
        yield selection_bias(layer)
    yield from layer.experts(inner)
    if shared := config.count("n_shared_experts", 0, least=0):
        yield from layer.feed_forward(inner * shared, "mlp.shared_experts", "_shexp")


def mlp_layer_types(config: ModelConfig) -> list[str]:
    """`first_k_dense_replace` as some configs spell it."""
    dense = config.count("first_k_dense_replace", 0, least=0)
    return ["dense" if number < dense else "sparse" for number in range(config.layers)]


def with_leading_dense_layers(config: ModelConfig, usual: int) -> ModelConfig:
    """For a class that goes by `mlp_layer_types`, and assumes `usual` dense layers without it."""
    if "mlp_layer_types" not in config:
        return config | {"first_k_dense_replace": min(usual, config.layers)}
    types = ["sparse" if kind == "sparse" else "dense" for kind in config.items("mlp_layer_types")]
    types = types[: config.layers]
    return config | {
        "mlp_layer_types": types,
        "first_k_dense_replace": [*types, "sparse"].index("sparse"),
    }


class DenseThenShared(KeyRule):
    """llama.cpp has dense layers only at the start, and runs a shared expert in all the others."""

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        types = mlp_layer_types(config)
        if config.get("mlp_layer_types", types) != types:
            header.refuse(
                "mlp_layer_types in config.json has a dense layer after one with experts, which "
                "llama.cpp cannot do for this architecture"
            )
        if "sparse" in types and not config.get("n_shared_experts"):
            header.refuse(
                "n_shared_experts in config.json is 0, but llama.cpp needs a shared expert in this "
                "architecture"
            )


#: All the keys for `dense_or_mixture`, but for the function that scores the experts.
KEYS = (
    *EXPERTS,
    ExpertGroups(),
    EXPERT_WIDTH,
    SHARED_EXPERTS,
    LEADING_DENSE_LAYERS,
    DenseThenShared(),
    ExpertScale(),
    NORMALIZED_WEIGHTS,
)
