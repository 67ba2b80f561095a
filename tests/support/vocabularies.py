"""A tokenizer's files as GGUF's keys, and those as a file that is only a vocabulary."""

import struct

from qtool.commands.run import Run
from qtool.conversion.tokenizers import describe_folder, tokenizer_keys
from qtool.conversion.tokenizers.from_keys import fitting_name
from qtool.formats.gguf.values import counted_text, value_of
from qtool.models.side_files import SideFiles
from tests.support.tokenizers import KINDS, save_documents, tokenizer_documents

#: A `model_type` that goes with each kind, where it is not Llama.
MODEL_TYPES = {
    "gpt2": "gpt2",
    "neox": "gpt_neox",
    "olmo2": "olmo2",
    "granite": "granite",
    "lfm2": "lfm2",
    "qwen2": "qwen2",
    "qwen35": "qwen3_5",
    "tekken": "mistral",
    "nemotron": "nemotron_h",
    "gpt-oss": "gpt_oss",
    "minimax": "minimax_m2",
    "deepseek": "deepseek_v3",
    "phi3": "phi3",
    "glm": "glm4_moe",
    "gemma": "gemma3_text",
    "gemma4": "gemma4_text",
    **{kind: kind for kind in ("modernbert", "roberta", "bert", "xlm-roberta")},
}
ROWS = 520


class TokenizerFolder:
    """A tokenizer of one of the `KINDS`, to be altered and then converted or described."""

    def __init__(self, path, kind, special=()):
        self.path, self.files = path, tokenizer_documents(kind, special=special)
        self.json, self.settings = self.files["tokenizer.json"], self.files["tokenizer_config.json"]
        self.model = self.json["model"]
        self.config = {"model_type": MODEL_TYPES.get(kind, "llama"), "vocab_size": ROWS}
        self.config["architectures"] = ["SomeForCausalLM" if KINDS[kind].turn else "SomeModel"]
        self.files["config.json"] = self.config

    def number(self, text):
        return next(t["id"] for t in self.json["added_tokens"] if t["content"] == text)

    def add(self, token):
        """Add a token to both of the files that list them, or replace the one of its number."""
        others = [other for other in self.json["added_tokens"] if other["id"] != token["id"]]
        self.json["added_tokens"] = sorted([*others, token], key=lambda token: token["id"])
        if (listed := self.settings.get("added_tokens_decoder")) is not None:
            listed[str(token["id"])] = {key: value for key, value in token.items() if key != "id"}
        return token["id"]

    def save(self):
        for old in self.path.glob("*.*"):
            old.unlink()
        save_documents(self.path, self.files)
        return SideFiles(self.path)

    def describe(self):
        return describe_folder(self.save(), self.config)

    def convert(self, pre=None):
        return model_keys(self.save(), self.config, pre)


def model_keys(files, config, pre=None):
    """The tokenizer's keys, with the two general ones that bear on it; and the findings."""
    keys, findings = tokenizer_keys(files, config, config["vocab_size"], pre)
    architecture = "llama" if describe_folder(files, config).generates else "bert"
    general = {"general.architecture": architecture, "general.name": fitting_name("Tiny", keys)}
    return {key: value_of(text) for key, text in general.items()} | keys, findings


def write_vocabulary(path, keys):
    header = struct.pack("<4sIQQ", b"GGUF", 3, 0, len(keys))
    header += b"".join(counted_text(key) + value.data for key, value in keys.items())
    path.write_bytes(header + bytes(-len(header) % 32))
    return path


def keys_in(path):
    with Run() as run:
        return run.open(path).files[0].facts.keys()


def messages(findings, severity="error"):
    """The findings of one severity as one text, each with its code."""
    return "\n".join(f"{f.code}: {f.message}" for f in findings if f.severity == severity)
