"""Whether llama.cpp runs a GGUF file as transformers runs the folder that it was made from."""

import json
from functools import cached_property
from pydoc_data.topics import topics

import numpy as np

from qtool import files
from tests.support import llama_cpp
from tests.support.tokenizers import AWKWARD

MAX_KL = 1e-4
PROSE = " ".join((topics["types"] + topics["specialnames"]).split())
SENTENCES = ("Short.", PROSE[:200].strip())
#: The largest distance between two embeddings of length one that are the same but for rounding.
MAX_DISTANCE = 3e-3
INDENTED = "def the(a, b):\n    if a:\n        return  b\t# 1234\n\nend"
CONVERSATION = (
    {"role": "user", "content": "What is the time?"},
    {"role": "assistant", "content": "It is late."},
    {"role": "user", "content": "Thanks"},
)


class Reference:
    """A model folder as transformers runs it, in float32."""

    def __init__(self, folder, model_class="AutoModelForCausalLM"):
        self.folder, self.model_class = folder, model_class

    @cached_property
    def _loaded(self):
        import torch
        import transformers

        model_class = getattr(transformers, self.model_class)
        config_class = type(transformers.AutoConfig.from_pretrained(self.folder))
        if config_class is not getattr(model_class, "config_class", None):
            model_class = transformers.AutoModelForCausalLM  # as for Mistral with `layer_types`
        # Only eager attention applies soft caps and sinks.
        return model_class.from_pretrained(
            self.folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )

    @property
    def model(self):
        return self._loaded[0]

    @property
    def loading_faults(self):
        """The weights that were missing, unexpected or of the wrong shape."""
        return {kind: sorted(names) for kind, names in self._loaded[1].items() if names}

    @cached_property
    def tokenizer(self):
        import transformers

        return transformers.AutoTokenizer.from_pretrained(self.folder)

    def logits(self, ids):
        import torch

        with torch.no_grad():
            return self.model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].numpy()

    def decode(self, ids, **options):
        """With no decoder transformers only lists the pieces, so SentencePiece's stands in."""
        from tokenizers import decoders

        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if backend is None or backend.decoder is not None:
            return self.tokenizer.decode(ids, **options)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        return decoders.Sequence(steps).decode(self.tokenizer.convert_ids_to_tokens(ids))

    def prose(self, tokens):
        """A text of about so many tokens."""
        ids = self.tokenizer.encode(PROSE[: 10 * tokens], add_special_tokens=False)
        text = self.decode(ids[:tokens]).strip()
        # Unless the tokens or the vocabulary are a multiple of four, llama-results can abort.
        while len(self.tokenizer.encode(text)) % 4:
            text = text[:-1].rstrip()
        return text

    def chat(self):
        """A conversation under the chat template, or None if there is no template."""
        if not self.tokenizer.chat_template:
            return None
        options = {"tokenize": False, "add_generation_prompt": True}
        return self.tokenizer.apply_chat_template(list(CONVERSATION), **options)

    def stop_tokens(self):
        """The ids that the folder's files state to end a text."""
        stated = [self.tokenizer.eos_token_id]
        for name in ("config.json", "generation_config.json"):
            if (path := self.folder / name).is_file():
                settings = json.loads(path.read_text())
                for part in (settings, settings.get("text_config", {})):
                    ids = part.get("eos_token_id")
                    stated += ids if isinstance(ids, list) else [ids]
        return set(stated) - {None}


def sentence_embeddings(folder):
    import torch
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
    return model.encode(list(SENTENCES), batch_size=1, normalize_embeddings=True)


def findings_in(result):
    """The findings and notes anywhere in a command's result."""
    if isinstance(result, dict) and "severity" in result:
        yield result
    elif isinstance(result, dict | list):
        for part in result.values() if isinstance(result, dict) else result:
            yield from findings_in(part)


def context_length(path):
    keys = files.inspect(path).metadata
    return keys[f"{keys['general.architecture']}.context_length"]


def kl_by_token(expected, actual):
    """The KL divergence between the predictions of two arrays of logits, row by row."""
    assert expected.shape == actual.shape
    p, q = (
        logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
        for logits in (expected.astype(np.float64), actual.astype(np.float64))
    )
    return (np.exp(p) * (p - q)).sum(-1)


def assert_same_predictions(expected, actual):
    kl = kl_by_token(expected, actual)
    wrong = np.flatnonzero(~(kl < MAX_KL))
    if wrong.size:
        raise AssertionError(
            f"the KL is up to {kl.max():.2g}, and too large at {wrong.size} of {kl.size} tokens, "
            f"first at token {wrong[0]}"
        )


def assert_predicts_alike(reference, path, build=llama_cpp.B9222, tokens=96):
    """The file's predictions are the reference's, for so many tokens or all of its context."""
    ids, logits = llama_cpp.predictions(path, reference.prose(tokens), build, max(256, tokens + 32))
    within = context_length(path)
    assert_same_predictions(reference.logits(ids[:within]), logits[:within])


def assert_tokenizes_alike(reference, path, build=llama_cpp.B9222, texts=(AWKWARD, PROSE[:400])):
    for text in texts:
        assert llama_cpp.tokenize(path, text, build) == reference.tokenizer.encode(text), text


def assert_prints_alike(reference, path, build=llama_cpp.B9222):
    """Tokens turn into the same text, but for the space that SentencePiece puts first."""
    ids = reference.tokenizer.encode(INDENTED, add_special_tokens=False)
    expected = reference.decode(ids, clean_up_tokenization_spaces=False)
    actual = llama_cpp.printed(path, INDENTED, build)
    assert actual.removeprefix(" ") == expected.removeprefix(" ")


def assert_stops_alike(reference, path, build=llama_cpp.B9222):
    """Every stated token stops the file. llama.cpp may add special ones that it knows by name."""
    stops, stated = llama_cpp.stop_tokens(path, build), reference.stop_tokens()
    assert stated <= stops
    assert stops - stated <= set(reference.tokenizer.added_tokens_decoder)
