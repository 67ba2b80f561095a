"""Causal language models: they predict each next token, and are scored by KL divergence."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

import numpy as np
import torch
import transformers
from torch.nn import functional

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.errors import QtoolError, counted
from qtool.notes import Notes
from qtool.runtimes.scores import TokenScores
from qtool.runtimes.streaming.loading import added_bos, empty_network
from qtool.runtimes.streaming.network import StreamedNetwork
from qtool.runtimes.tasks.base import DEFAULT_CONTEXT, ModelSetup, Sequences, TaskModel, TokenBatch
from qtool.runtimes.text import Text
from qtool.schemes.tensor import Tensor

#: Logits that are in memory at once.
_LOGITS_AT_ONCE = 1 << 23
#: More characters than nearly any token has, so that one pass of the tokenizer is usually enough.
_CHARACTERS_PER_TOKEN = 8
_GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
#: While this is set, the body returns it and does not run.
_known_body_output: ContextVar[Any] = ContextVar("known_body_output", default=None)


def language_model_class(config: Any, label: str) -> Any:
    """The auto class that builds this causal language model. Any other kind is refused."""
    classes = [str(name) for name in config.architectures or ()]
    generates = not classes or any(name.endswith(_GENERATING_CLASSES) for name in classes)
    # BERT and its kin have a causal class too, but see the whole text unless `is_decoder`.
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_encoder = is_masked and not getattr(config, "is_decoder", True)
    if generates and not is_encoder and not config.is_encoder_decoder:
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
    message = (
        f"'{classes[0] if classes else config.model_type}' is not a causal language model, nor has "
        "it the modules.json of sentence-transformers; `qtool compare` judges any weights"
    )
    raise QtoolError("unsupported", message, label)


class LanguageModel(TaskModel):
    """It runs in two steps, the body and then the head, since a batch's logits are too large."""

    head: torch.nn.Module
    starts_with_sink = True

    def __init__(self, setup: ModelSetup, tensors: Mapping[str, Tensor], label: str) -> None:
        super().__init__(setup, label)
        network = empty_network(language_model_class(setup.config, label), setup.config, label)
        self.head = network.get_output_embeddings()
        self.vocabulary: int = network.get_input_embeddings().weight.shape[0]
        self.head_rows: int = self.head.weight.shape[0]
        #: How many tokens go through the head at once.
        self.head_tokens = max(64, _LOGITS_AT_ONCE // self.vocabulary)
        self._body = _body_of(network)
        self._body.forward = partial(_unless_known, self._body.forward)
        self._body_output_type: Any = None
        needed = _text_parameters(network)
        self.streamed = StreamedNetwork(setup.session, network, needed, tensors, label)

    def with_weights(self, candidate: Checkpoint, tensors: Mapping[str, Tensor]) -> Self:
        return type(self)(self.setup, tensors, candidate.label)

    def window_length(self, tokens: int, context: int | None) -> int:
        if context is None:
            return min(DEFAULT_CONTEXT, tokens, self.max_positions or DEFAULT_CONTEXT)
        if context > tokens:
            raise QtoolError("usage", f"--tokens {tokens} does not fill one --context of {context}")
        if self.max_positions and context > self.max_positions:
            message = f"--context {context} is more than the model's {self.max_positions} positions"
            raise QtoolError("usage", message)
        return context

    def inputs(self, text: Text, tokens: int, context: int | None, notes: Notes) -> Sequences:
        """Whole windows. If the tokenizer adds BOS, that replaces the first token of each."""
        length, bos = self.window_length(tokens, context), added_bos(self.tokenizer)
        wanted = tokens // length * length
        found = self.tokenizer.encode(self.opening_of(text, wanted), add_special_tokens=False)
        found = found if bos is None else [bos, *found]
        has = f"the text has {counted(len(found), 'token')}"
        if len(found) < length:
            message = f"{has}, too short for one window of {length:,}; give a longer one"
            raise QtoolError("short_text", f"{message}, or fewer --tokens", text.label)
        taken = min(wanted, len(found)) // length * length
        if taken < wanted:
            used = f"{taken:,} are used in place of {wanted:,}"
            notes.add("short_text", "warning", f"{text.label}: {has}, so {used}")
        windows = [found[start : start + length] for start in range(0, taken, length)]
        if bos is not None:
            windows = [[bos, *window[1:]] for window in windows]
        self.require_known_tokens(windows)
        return windows

    def opening_of(self, text: Text, tokens: int) -> str:
        """Enough of the text that its first `tokens` are those of the whole."""
        size = _CHARACTERS_PER_TOKEN * (tokens + 64)
        while size < len(text.contents):
            # The last few tokens of a text that is cut off may not be the whole text's.
            if len(self.tokenizer.encode(text.contents[:size])) > tokens + 32:
                break
            size *= 4
        return text.contents[:size]

    def hidden_states(self, batch: TokenBatch) -> torch.Tensor:
        """The body's output, `[windows, tokens, width]`."""
        with self.streamed.running(batch.size):
            output = self._body(input_ids=batch.tokens, use_cache=False)
        self._body_output_type = type(output)
        states: torch.Tensor = output.last_hidden_state
        return states

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        """From hidden states `[tokens, width]`, with whatever scale or cap the model applies.

        Only the whole network knows those, so it is run with a body that returns the states.
        """
        output = self._body_output_type(last_hidden_state=states[None])
        tokens = torch.zeros((1, len(states)), dtype=torch.long, device=states.device)
        earlier = _known_body_output.set(output)
        try:
            with self.streamed.running():
                logits = self.streamed.network(input_ids=tokens, use_cache=False).logits
        finally:
            _known_body_output.reset(earlier)
        return logits[0]

    def outputs(self, batch: TokenBatch) -> torch.Tensor:
        """The states of each window's second half, but for the last: it has no next token."""
        return self.hidden_states(batch)[:, batch.tokens.shape[1] // 2 : -1].flatten(0, 1)

    def predictions(self, outputs: torch.Tensor) -> Iterator[torch.Tensor]:
        """The logarithms of probabilities, `[tokens, vocabulary]`."""
        with self.streamed.holding(self.head):
            for states in outputs.split(self.head_tokens):
                yield self.logits(states).log_softmax(-1)

    def compare(
        self, batch: TokenBatch, expected: Iterable[torch.Tensor], actual: Iterable[torch.Tensor]
    ) -> torch.Tensor:
        following = batch.tokens[:, batch.tokens.shape[1] // 2 + 1 :].reshape(-1, 1)
        runs = zip(following.split(self.head_tokens), expected, actual, strict=True)
        return torch.cat([_compare_tokens(*run) for run in runs], dim=1)

    def scores(self, compared: torch.Tensor, sequences: int) -> TokenScores:
        return TokenScores(*np.asarray(compared.double()).reshape(len(compared), sequences, -1))

    def run_forward(self, batch: TokenBatch) -> None:
        self.logits(self.hidden_states(batch).flatten(0, 1))

    def run_backward(
        self, batch: TokenBatch, watching: AbstractContextManager[Any], random: torch.Generator
    ) -> int:
        """The loss is the cross-entropy with labels that are sampled from the model itself."""
        gradients = []
        with watching:
            states = self.hidden_states(batch).flatten(0, 1)
        with self.streamed.holding(self.head):
            for part in states.detach().split(self.head_tokens):
                with watching:
                    logits = self.logits(part.requires_grad_())
                labels = sample(logits.detach(), random)
                loss = functional.cross_entropy(logits, labels, reduction="sum")
                gradients += torch.autograd.grad(loss, part)
        states.backward(torch.cat(gradients))
        return batch.size


def _unless_known(forward: Any, *args: Any, **kwargs: Any) -> Any:
    known = _known_body_output.get()
    return forward(*args, **kwargs) if known is None else known


def _body_of(network: Any) -> Any:
    """The module whose output goes to the head."""
    base = network.base_model
    if base is network:
        parts = network.children()
        base = next((p for p in parts if isinstance(p, transformers.PreTrainedModel)), None)
        base = network.get_decoder() if base is None else base
    return getattr(base, "decoder", base)


def _text_parameters(network: Any) -> list[str]:
    """The names of all parameters, less those of a vision or audio tower and its projector."""
    names = list(network.state_dict())
    if network.config.get_text_config() is network.config:
        return names
    text_modules = (network.get_decoder(), network.get_output_embeddings())
    prefixes = tuple(f"{name}." for name, part in network.named_modules() if part in text_modules)
    return names if network in text_modules else [n for n in names if n.startswith(prefixes)]


def _compare_tokens(
    targets: torch.Tensor, expected: torch.Tensor, actual: torch.Tensor
) -> torch.Tensor:
    """The fields of `TokenScores`, from the logarithms of both models' probabilities."""
    same_top = (expected.argmax(-1) == actual.argmax(-1)).float()
    surprise, reference_surprise = -actual.gather(1, targets), -expected.gather(1, targets)
    # Some models rule tokens out with an infinite logit, on both sides.
    terms = (expected - actual).masked_fill_(expected == -torch.inf, 0).mul_(expected.exp_())
    kl = terms.sum(-1).clamp_(min=0)
    return torch.stack([kl, same_top, surprise[:, 0], reference_surprise[:, 0]]).cpu()


def sample(logits: torch.Tensor, random: torch.Generator) -> torch.Tensor:
    """One token for each row. `torch.multinomial` draws a number for every entry, and is slow."""
    totals = logits.softmax(-1, dtype=torch.float32).cumsum_(-1)
    levels = torch.rand((len(logits), 1), generator=random).to(logits.device) * totals[:, -1:]
    return torch.searchsorted(totals, levels)[:, 0].clamp_(max=logits.shape[1] - 1)
