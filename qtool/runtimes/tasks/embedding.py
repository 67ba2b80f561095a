"""sentence-transformers models: they make a vector of each paragraph, scored by its cosine."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import transformers
from torch.nn import functional

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.errors import QtoolError, counted
from qtool.models.sentence_transformers import DenseLayer, SentencePipeline
from qtool.notes import Notes
from qtool.runtimes.dense_layers import DenseWeights, dense_weights
from qtool.runtimes.scores import EmbeddingScores
from qtool.runtimes.streaming.loading import empty_network
from qtool.runtimes.streaming.network import StreamedNetwork
from qtool.runtimes.tasks.base import DEFAULT_CONTEXT, ModelSetup, Sequences, TaskModel, TokenBatch
from qtool.runtimes.text import Text
from qtool.schemes.tensor import Tensor

_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")


class Paragraph(NamedTuple):
    text: str  # cut off where its tokens end
    tokens: list[int]


class Embedder(TaskModel):
    def __init__(
        self,
        setup: ModelSetup,
        pipeline: SentencePipeline,
        dense: list[DenseWeights],
        tensors: Mapping[str, Tensor],
        label: str,
    ) -> None:
        super().__init__(setup, label)
        self._pipeline, self._dense = pipeline, dense
        self._texts: dict[tuple[int, ...], str] = {}
        is_pair = setup.config.is_encoder_decoder
        auto_class = transformers.AutoModelForTextEncoding if is_pair else transformers.AutoModel
        network = empty_network(auto_class, setup.config, label)
        # The dense layers join the network, so that they are measured and tuned as its own are.
        for layer, (weight, bias) in zip(pipeline.dense_layers, dense, strict=True):
            linear = torch.nn.Linear(layer.inputs, layer.outputs, bias is not None, device="meta")
            network.add_module(layer.module, linear)
            own = {layer.weight: weight, f"{layer.module}.bias": bias}
            tensors = {**tensors, **{name: each for name, each in own.items() if each}}
        # BERT's own pooler plays no part, and converters leave it out.
        needed = [name for name in network.state_dict() if not name.startswith("pooler.")]
        self.streamed = StreamedNetwork(setup.session, network, needed, tensors, label)

    def with_weights(self, candidate: Checkpoint, tensors: Mapping[str, Tensor]) -> Self:
        dense = dense_weights(candidate, self._pipeline, inherited=self._dense)
        taken = {tensor.name for layer in dense for tensor in layer if tensor}
        tensors = {name: tensor for name, tensor in tensors.items() if tensor.name not in taken}
        return type(self)(self.setup, self._pipeline, dense, tensors, candidate.label)

    def inputs(self, text: Text, tokens: int, context: int | None, notes: Notes) -> Sequences:
        paragraphs = self._paragraphs(text, tokens, context)
        self._texts |= {tuple(paragraph.tokens): paragraph.text for paragraph in paragraphs}
        sequences = [paragraph.tokens for paragraph in paragraphs]
        if (found := sum(map(len, sequences))) < tokens:
            message = f"{text.label}: its paragraphs have {counted(found, 'token')}"
            notes.add("short_text", "warning", f"{message}, which are used in place of {tokens:,}")
        self.require_known_tokens(sequences)
        return sequences

    def text_of(self, sequence: Sequence[int]) -> str:
        """The paragraph behind one of the `inputs`."""
        return self._texts[tuple(sequence)]

    def _paragraphs(self, text: Text, tokens: int, context: int | None) -> list[Paragraph]:
        """The first that have `tokens` in all; sorted by length, which keeps padding small."""
        limits = (self.tokenizer.model_max_length, self.max_positions)
        longest = self._pipeline.max_tokens or min(filter(None, limits))
        if context and context > longest:
            message = f"--context {context} is more than the {longest} tokens that the model takes"
            raise QtoolError("usage", message)
        longest = context or min(longest, DEFAULT_CONTEXT)
        found, total = [], 0
        for words in text.paragraphs():
            found.append(self._cut(words.lower() if self._pipeline.lower_case else words, longest))
            if (total := total + len(found[-1].tokens)) >= tokens:
                break
        return sorted(found, key=lambda paragraph: len(paragraph.tokens))

    def _cut(self, words: str, longest: int) -> Paragraph:
        """The text itself is cut, so that another runtime can be given the very same."""
        while len(tokens := self.tokenizer.encode(words)) > longest and len(words) > 1:
            words = words[: len(words) * longest // len(tokens)].rstrip()
        return Paragraph(words, tokens)

    def outputs(self, batch: TokenBatch) -> torch.Tensor:
        """The embeddings, `[paragraphs, width]`, whether or not the model normalizes them."""
        with self.streamed.running(batch.size):
            output = self.streamed.network(
                input_ids=batch.tokens, attention_mask=batch.mask.long(), use_cache=False
            )
            states = output.last_hidden_state.float()
            vectors = torch.cat([_pooled(states, batch.mask, m) for m in self._pipeline.pooling], 1)
            for layer in self._pipeline.dense_layers:
                vectors = self._through_dense(vectors, layer)
        return vectors

    def _through_dense(self, vectors: torch.Tensor, layer: DenseLayer) -> torch.Tensor:
        if layer.activation not in _ACTIVATIONS:
            message = f"{layer.folder} has the activation {layer.activation!r:.60}"
            raise QtoolError("unsupported", f"{message}, which qtool does not run", self.label)
        linear = self.streamed.network.get_submodule(layer.module)
        vectors = functional.normalize(vectors) if layer.after_normalizing else vectors
        return getattr(torch.nn, layer.activation)()(linear(vectors))

    def predictions(self, outputs: torch.Tensor) -> Iterator[torch.Tensor]:
        yield outputs

    def compare(
        self, batch: TokenBatch, expected: Iterable[torch.Tensor], actual: Iterable[torch.Tensor]
    ) -> torch.Tensor:
        ours, theirs = (torch.cat(list(vectors)).cpu().double() for vectors in (expected, actual))
        if ours.shape != theirs.shape:
            message = f"a candidate's embeddings have {theirs.shape[1]} values, and the"
            raise QtoolError("shape", f"{message} reference's {ours.shape[1]}")
        cosine = functional.cosine_similarity(ours, theirs, eps=1e-30).clamp(-1, 1)
        return torch.stack([cosine, ours.norm(dim=1)])

    def scores(self, compared: torch.Tensor, sequences: int) -> EmbeddingScores:
        return EmbeddingScores(*np.asarray(compared))

    def run_forward(self, batch: TokenBatch) -> None:
        self.outputs(batch)

    def run_backward(
        self, batch: TokenBatch, watching: AbstractContextManager[Any], random: torch.Generator
    ) -> int:
        """The loss is the unit vector's part along a random direction.

        One minus the cosine is half the squared distance between two unit vectors, which such
        parts estimate.
        """
        with watching:
            vectors = functional.normalize(self.outputs(batch).float())
        vectors.backward(torch.randn(vectors.shape, generator=random).to(vectors.device))
        return len(vectors)


def _pooled(states: torch.Tensor, mask: torch.Tensor, mode: str) -> torch.Tensor:
    """From `[paragraphs, tokens, width]` to `[paragraphs, width]`."""
    lengths, padding = mask.sum(1, keepdim=True), ~mask[..., None]
    if mode == "cls":
        return states[:, 0]
    if mode == "lasttoken":
        return states[torch.arange(len(states)), lengths[:, 0] - 1]
    if mode == "max":
        return states.masked_fill(padding, -torch.inf).amax(1)
    weights = mask * mask.cumsum(1) if mode == "weightedmean" else mask
    sums = (states.masked_fill(padding, 0) * weights[..., None]).sum(1)
    return sums / (lengths.sqrt() if mode == "mean_sqrt_len_tokens" else weights.sum(1, True))
