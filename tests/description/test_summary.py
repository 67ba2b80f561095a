"""What `inspect` says of a model."""

from qtool.files import inspect
from tests.support.described_models import rewritten
from tests.support.helpers import run
from tests.support.terminal import HOSTILE_NAMES, on_screen


def test_a_folder_and_its_gguf_file_are_described_alike(folder, file):
    for source in (folder, file):
        lines = [" ".join(line.split()) for line in run("inspect", source).out.splitlines()]
        assert "architecture: llama, 2 layers, width 64, 4 heads" in lines
        assert {"context: 64 tokens", "stop tokens: <|end|>", "chat template: yes"} < set(lines)
        model = inspect(source).model
        assert (model.vocabulary, model.tokenizer.tokens) == (320, 262)


def test_only_a_whole_source_is_a_model(folder):
    assert inspect(folder / "model.safetensors").model is None
    assert inspect(folder, include="*norm*").model is None


def test_all_lists_the_keys_and_keeps_them_text(file):
    odd = rewritten(file, {f"x.{name}": name for name in HOSTILE_NAMES})
    assert "rope.freq_base" not in run("inspect", odd).out
    for text in (run("inspect", odd, "--all").out, "\n".join(on_screen("inspect", odd, "--all"))):
        assert "llama.rope.freq_base = 500000.0" in text
        assert "tokenizer.ggml.tokens = (320 long)" in text
        assert "\x1b" not in text and "[bold red]markup[/]" in text
