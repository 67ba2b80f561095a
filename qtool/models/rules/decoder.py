"""The keys and layers that most language models share with Llama."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from qtool.jsontext import Json
from qtool.kernels.operands import Shape
from qtool.models.gguf_names import EMBEDDING, HEAD
from qtool.models.rules import tensors
from qtool.models.rules.architecture import Architecture, Rules
from qtool.models.rules.attention import KeyValueHeads
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import ComputedKey, FixedSetting, Key, KeyRule, Setting
from qtool.models.rules.steps import InterleaveHalves, Join, PerPart, Reshape, Split, Stack, Step
from qtool.models.rules.tensors import TensorRule

#: sentence-transformers' ways of making one vector of many, with llama.cpp's numbers for them.
_POOLINGS = {"mean": 1, "cls": 2, "lasttoken": 3}


class VocabularyAndHead(KeyRule):
    """llama.cpp counts the tokenizer's tokens, and ties the output head if it finds none."""

    def read(self, header: HeaderReader, config: Json) -> None:
        tokens, embedding = header.keys.get("tokenizer.ggml.tokens"), header.tensors.get(EMBEDDING)
        if tokens and tokens.type == "string[]":
            listed = tokens.plain
            config["vocab_size"] = listed["length"] if isinstance(listed, dict) else len(listed)
        elif embedding and embedding.shape:
            config["vocab_size"] = embedding.shape[0]
        header.ignore("vocab_size")
        config["tie_word_embeddings"] = HEAD not in header.tensors


class Pooling(KeyRule):
    """How an embedder makes one vector of a text. `pooling` is from its `modules.json`."""

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        if (mode := config.get("pooling")) in _POOLINGS:
            header.put("pooling_type", _POOLINGS[mode])
        elif mode:
            header.refuse(f"llama.cpp has no pooling like this model's ({mode!s:.60})")

    def read(self, header: HeaderReader, config: Json) -> None:
        if classifier := [name for name in header.tensors if name.startswith("cls.")]:
            header.known.update(classifier)
            header.ignore("classifier.output_labels", "classifier.pooling_type", "pooling_type")
            header.refuse("it has a classifier, as rerankers do, and qtool knows only embedders")
        elif number := header.get("pooling_type"):
            config["pooling"] = next((m for m, n in _POOLINGS.items() if n == number), None)
            if not config["pooling"]:
                header.refuse(f"{header.full_name('pooling_type')} {number!r:.20} is not known")

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield Setting("pooling", config.get("pooling"))


LAYERS = Key("block_count", "num_hidden_layers")
CONTEXT = Key("context_length", "max_position_embeddings", is_cosmetic=True)
WIDTH = Key("embedding_length", "hidden_size")
FEED_FORWARD = Key("feed_forward_length", "intermediate_size", is_cosmetic=True)
HEADS = Key("attention.head_count", "num_attention_heads")
SIZES = (VocabularyAndHead(), LAYERS, CONTEXT, WIDTH, FEED_FORWARD, HEADS)
RMS_EPSILON = Key("attention.layer_norm_rms_epsilon", "rms_norm_eps", float)
#: How the keys of Llama's descendants begin.
DECODER = (*SIZES, KeyValueHeads(), RMS_EPSILON)
#: For models in which every query head has a key and a value head of its own.
UNGROUPED_HEADS = ComputedKey("attention.head_count_kv", lambda config: config.heads, written=False)
EXPERTS = (
    Key("expert_count", "num_local_experts"),
    Key("expert_used_count", "num_experts_per_tok"),
)
EXPERT_WIDTH = Key("expert_feed_forward_length", "moe_intermediate_size", is_cosmetic=True)
CAUSAL = Key("attention.causal", "is_causal", bool, default=True, omits_default=True)
SILU = FixedSetting("hidden_act", "silu", "swish")
#: llama.cpp computes the approximation with tanh, which differs by less than float16's rounding.
GELUS = ("gelu_pytorch_tanh", "gelu", "gelu_new", "gelu_fast")

#: From GGUF's word for each projection of a gated feed-forward network to its module.
GATED = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}


class Decoder(Architecture):
    """An embedding, a list of layers, a norm and an output head."""

    #: What is done to the weight of every norm.
    norm_steps: tuple[Step, ...] = ()
    #: Whether a restored folder has each layer's experts stacked, and not one by one.
    stacks_experts: bool = False
    #: Whether a new GGUF file has the experts' gate and up rows in one tensor.
    fuses_experts: bool = False
    #: The last norm's module within the root, and its name in GGUF.
    final_norm: tuple[str, str] = ("norm", "output_norm")

    @abstractmethod
    def layer_rules(self, layer: "Layer") -> Rules: ...

    def tensor_rules(self) -> Rules:
        yield self.embedding_rule()
        for number in range(self.config.layers):
            yield from self.layer_rules(Layer(self, number, f"{self.root}.layers.{number}"))
        yield from self.final_rules()
        yield from self.head_rules()

    def final_rules(self) -> Rules:
        """What lies between the last layer and the output head."""
        (module, target), width = self.final_norm, (self.config.width,)
        yield tensors.weight(f"{self.root}.{module}", target, width, *self.norm_steps)


@dataclass(frozen=True)
class Layer:
    """Makes the rules of one layer, from names within it: `mlp.up_proj` and `ffn_up`."""

    model: Decoder
    number: int  # in the GGUF file
    module: str  # its standard name
    draft: bool = False

    def source(self, name: str) -> str:
        return f"{self.module}.{name}"

    def target(self, name: str) -> str:
        return f"blk.{self.number}.{name}"

    def rule(
        self, sources: Mapping[str, Shape], targets: tuple[str, ...], *steps: Step
    ) -> TensorRule:
        named = {self.source(name): shape for name, shape in sources.items()}
        return TensorRule(named, tuple(map(self.target, targets)), steps, draft=self.draft)

    def tensor(self, source: str, target: str, shape: Shape, *steps: Step) -> TensorRule:
        return self.rule({source: shape}, (target,), *steps)

    def weight(self, module: str, target: str, shape: Shape, *steps: Step) -> TensorRule:
        return self.tensor(f"{module}.weight", f"{target}.weight", shape, *steps)

    def bias(
        self, module: str, target: str, length: int, *steps: Step, optional: bool = True
    ) -> TensorRule:
        """A bias is not `optional` if llama.cpp insists on it."""
        rule = self.tensor(f"{module}.bias", f"{target}.bias", (length,), *steps)
        return replace(rule, optional=optional)

    def linear(
        self, module: str, target: str, shape: Shape, *steps: Step, bias: object = False
    ) -> Rules:
        """A matrix `[outputs, inputs]`, and perhaps its bias. The steps apply to both."""
        yield self.weight(module, target, shape, *steps)
        if bias:
            yield self.bias(module, target, shape[0], *steps)

    def norm(self, module: str, target: str, length: int = 0, *steps: Step) -> TensorRule:
        """The weight of a norm, by default as long as the model is wide."""
        shape = (length or self.model.config.width,)
        return self.weight(module, target, shape, *self.model.norm_steps, *steps)

    def side_by_side(self, fused: str, *parts: TensorRule, by_default: bool = False) -> Rules:
        """The rules of matrices with the same input, whose rows GGUF may have in one, `fused`."""
        target, stores = self.target(f"{fused}.weight"), self.model.gguf_stores
        if stores(target) or (by_default and not stores(parts[0].targets[0])):
            sources = {name: shape for part in parts for name, shape in part.sources.items()}
            rows = tuple(shape[0] for shape in sources.values())
            steps = PerPart(*(part.steps for part in parts)), Join(rows)
            yield TensorRule(sources, (target,), steps, draft=self.draft)
        else:
            yield from parts

    def attention(
        self,
        module: str = "self_attn",
        *,
        output: str = "o_proj",
        interleaves: bool = False,
        gated: bool = False,
        bias: object = False,
        output_bias: object = False,
        query_steps: tuple[Step, ...] = (),
    ) -> Rules:
        """The four projections of attention.

        `interleaves` is for architectures to which llama.cpp gives the rope that it calls normal.
        If attention is `gated`, each query head's rows are followed by as many for its gate.
        """
        config = self.model.config
        heads = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
        rows = {part: count * config.head_dim for part, count in heads.items()}
        rows["q"] *= 2 if gated else 1
        steps: dict[str, tuple[Step, ...]] = {"q": query_steps, "k": (), "v": ()}
        for part in "qk" if interleaves else "":
            steps[part] = (InterleaveHalves(heads[part]), *steps[part])
        if self.model.gguf_stores(self.target("attn_qkv.weight")):
            joining = PerPart(*steps.values()), Join(tuple(rows.values()))
            matrices = {f"{module}.{p}_proj.weight": (n, config.width) for p, n in rows.items()}
            yield self.rule(matrices, ("attn_qkv.weight",), *joining)
            if bias:
                vectors = {f"{module}.{p}_proj.bias": (n,) for p, n in rows.items()}
                yield replace(self.rule(vectors, ("attn_qkv.bias",), *joining), optional=True)
        else:
            for part in "qkv":
                source, shape = f"{module}.{part}_proj", (rows[part], config.width)
                yield from self.linear(source, f"attn_{part}", shape, *steps[part], bias=bias)
        shape = (config.width, config.heads * config.head_dim)
        yield from self.linear(f"{module}.{output}", "attn_output", shape, bias=output_bias)

    def head_norms(self) -> Rules:
        """The norms of each head's query and key."""
        for part in "qk":
            yield self.norm(
                f"self_attn.{part}_norm", f"attn_{part}_norm", self.model.config.head_dim
            )

    def feed_forward(
        self,
        inner: int,
        module: str = "mlp",
        suffix: str = "",
        *,
        parts: Mapping[str, str] = GATED,
        bias: object = False,
    ) -> Rules:
        """A feed-forward network `inner` wide. A shared expert has the suffix `_shexp`."""
        for part, name in parts.items():
            shape = _projection_shape(part, inner, self.model.config.width)
            yield from self.linear(f"{module}.{name}", f"ffn_{part}{suffix}", shape, bias=bias)

    def router(self, module: str = "mlp.gate") -> TensorRule:
        config = self.model.config
        return self.weight(module, "ffn_gate_inp", (config.experts, config.width))

    def experts(
        self,
        inner: int,
        module: str = "mlp.experts",
        parts: Mapping[str, str] = GATED,
        *,
        width: int = 0,
    ) -> Rules:
        """The routed experts, which GGUF stacks. By default they take the model's whole `width`.

        A checkpoint has them one by one, or stacked with each one's gate rows above its up rows.
        A GGUF file may have gate and up rows in one tensor too.
        """
        count, width = self.model.config.experts, width or self.model.config.width
        both = (count, 2 * inner, width)
        targets = {part: f"ffn_{part}_exps.weight" for part in (*parts, "gate_up")}
        gguf_is_fused = self.model.gguf_stores(self.target(targets["gate_up"])) or (
            self.model.fuses_experts and not self.model.gguf_stores(self.target(targets["up"]))
        )

        def one_by_one(*chosen: str) -> dict[str, Shape]:
            return {
                f"{module}.{expert}.{parts[part]}.weight": _projection_shape(part, inner, width)
                for expert in range(count)
                for part in chosen
            }

        stores = self.model.stores
        is_stacked = self.model.stacks_experts and not any(
            stores(self.source(name)) for name in one_by_one("down")
        )
        remaining = list(parts)
        if "gate" in parts and (fused := self._stacked(f"{module}.gate_up_proj", is_stacked)):
            if gguf_is_fused:
                yield self.tensor(fused, targets["gate_up"], both)
            else:
                halves = Split((inner, inner), axis=1)
                yield self.rule({fused: both}, (targets["gate"], targets["up"]), halves)
            remaining = ["down"]
        elif "gate" in parts and gguf_is_fused:
            pairing = Reshape((2 * count, inner, width), both)
            yield self.rule(one_by_one("gate", "up"), (targets["gate_up"],), Stack(), pairing)
            remaining = ["down"]
        for part in remaining:
            if stacked := self._stacked(f"{module}.{part}_proj", is_stacked):
                shape = (count, *_projection_shape(part, inner, width))
                yield self.tensor(stacked, targets[part], shape)
            else:
                yield self.rule(one_by_one(part), (targets[part],), Stack())

    def _stacked(self, name: str, by_default: bool) -> str | None:
        stored = (n for n in (name, f"{name}.weight") if self.model.stores(self.source(n)))
        return next(stored, name if by_default else None)


def _projection_shape(part: str, inner: int, width: int) -> Shape:
    return (width, inner) if part == "down" else (inner, width)
