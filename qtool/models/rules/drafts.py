"""Draft layers, for multi-token prediction (MTP), which llama.cpp calls `nextn`.

They follow the model's own layers, and serve only speculative decoding. transformers does not load
them, so a fine-tune usually lacks them although its config still declares them. A GGUF file
therefore gets the draft layers whose tensors are all there, whatever the config says.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import count
from typing import ClassVar

from qtool.errors import Finding, counted
from qtool.jsontext import Json
from qtool.models.rules.architecture import Rules, Spare
from qtool.models.rules.config import MAX_LAYERS, ModelConfig
from qtool.models.rules.decoder import DECODER, LAYERS, Decoder, Layer
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import Key
from qtool.models.rules.tensors import TensorRule

#: The standard name of the setting that declares them. A variant may spell it otherwise.
DECLARED_DRAFTS = "num_nextn_predict_layers"
_KEPT_DRAFTS = "kept_draft_layers"
_KEY = "nextn_predict_layers"
_LAYER_NUMBER = re.compile(r"\w+\.layers\.(\d{1,9})\.")


def draft_count(config: ModelConfig) -> int:
    """How many draft layers the GGUF file has. A key with an item for each layer covers them."""
    return config.count(_KEPT_DRAFTS, 0, least=0)


class _LayersAndDrafts(Key):
    """`block_count` includes the draft layers, and `num_hidden_layers` does not."""

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        header.put(self.key, config.layers + draft_count(config))
        if draft_count(config):
            header.put(_KEY, draft_count(config))

    def read(self, header: HeaderReader, config: Json) -> None:
        super().read(header, config)
        blocks, drafts = ModelConfig(config).layers, header.get(_KEY, 0)
        if type(drafts) is not int or not 0 <= drafts < blocks:
            header.reject(f"{header.full_name(_KEY)} is {drafts!r:.20}, but must be below {blocks}")
            drafts = 0
        config[self.setting], config[DECLARED_DRAFTS] = blocks - drafts, drafts


LAYERS_AND_DRAFTS = _LayersAndDrafts(LAYERS.key, LAYERS.setting)
#: In place of `DECODER`, for a `DraftingDecoder`.
DRAFTING_DECODER = tuple(LAYERS_AND_DRAFTS if rule is LAYERS else rule for rule in DECODER)


class DraftingDecoder(Decoder):
    """A decoder that may have draft layers. By default they are stored as DeepSeek-V3 does it."""

    #: How many of them qtool writes at most. It is 0 where an older llama.cpp would refuse the
    #: file. Another converter's file that has more is still read.
    most_drafts: ClassVar[int] = MAX_LAYERS

    def __init__(
        self, config: ModelConfig, stored: Iterable[str] = (), in_gguf: Collection[str] = ()
    ) -> None:
        super().__init__(config, stored, in_gguf)
        self.config |= {_KEPT_DRAFTS: self._count_drafts()}

    # What an architecture may override.

    def draft_module(self, index: int) -> str:
        """The standard name of the module that holds a draft layer. The first has index 0."""
        return f"{self.root}.layers.{self.config.layers + index}"

    def draft_rules(self, layer: Layer) -> Rules:
        """An ordinary layer, and what joins the next token's embedding to the hidden state."""
        width, vocabulary = self.config.width, self.config.vocabulary
        yield from self.layer_rules(layer)
        yield layer.weight("eh_proj", "nextn.eh_proj", (width, 2 * width))
        yield layer.norm("enorm", "nextn.enorm")
        yield layer.norm("hnorm", "nextn.hnorm")
        yield from self.if_present(
            layer.weight("embed_tokens", "nextn.embed_tokens", (vocabulary, width)),
            layer.weight("shared_head.head", "nextn.shared_head_head", (vocabulary, width)),
            layer.norm("shared_head.norm", "nextn.shared_head_norm"),
        )

    def is_draft(self, name: str) -> bool:
        """Whether a tensor of this standard name belongs to a draft layer."""
        found = _LAYER_NUMBER.match(name)
        if found and _LAYER_NUMBER.match(f"{self.draft_module(0)}."):
            # Further layers that are no drafts mean that the config states too few.
            beyond = int(found[1]) - self.config.layers
            joins_inputs = self.stores(f"{found[0]}eh_proj.weight")
            return beyond >= 0 and (joins_inputs or beyond < self._declared_drafts)
        return name.startswith(f"{self.root}.mtp.")

    # What follows from those.

    def if_present(self, *rules: TensorRule) -> Rules:
        """Those of the rules whose tensors the checkpoint or the GGUF file at hand has."""
        for rule in rules:
            if any(map(self.stores, rule.sources)) or any(map(self.gguf_stores, rule.targets)):
                yield rule

    def tensor_rules(self) -> Rules:
        yield from super().tensor_rules()
        for index in range(draft_count(self.config)):
            yield from self._rules_of_draft(index)

    def spare(self, name: str) -> Spare | None:
        return super().spare(name) or ("draft" if self.is_draft(name) else None)

    @property
    def _declared_drafts(self) -> int:
        return self.config.count(DECLARED_DRAFTS, 0, least=0, most=MAX_LAYERS)

    def _rules_of_draft(self, index: int) -> Rules:
        layer = Layer(self, self.config.layers + index, self.draft_module(index), draft=True)
        for rule in self.draft_rules(layer):
            yield replace(rule, draft=True) if isinstance(rule, TensorRule) else rule

    def _count_drafts(self) -> int:
        declared, first = self._declared_drafts, self.config.layers
        if self.in_gguf:
            names = (f"blk.{number}.nextn.eh_proj.weight" for number in count(first))
            return max(
                declared, next(n for n, name in enumerate(names) if name not in self.in_gguf)
            )
        if not self._stored:
            return min(declared, self.most_drafts)
        whole = next(n for n in count() if n == self.most_drafts or not self._stores_draft(n))
        if whole < min(declared, self.most_drafts):
            message = (
                f"config.json declares {counted(declared, 'draft layer')} for multi-token "
                f"prediction, but the weights hold {whole or 'none'}; the output is the same"
            )
            self.findings.append(Finding("draft_layers", "note", message))
        return whole

    def _stores_draft(self, index: int) -> bool:
        rules = (rule for rule in self._rules_of_draft(index) if isinstance(rule, TensorRule))
        return all(rule.optional or all(map(self.stores, rule.sources)) for rule in rules)
