"""`calibrate` stores what hooks on a whole model see, and its predictions come true."""

import json
import re

import numpy as np
import pytest

import qtool
from tests.support import torch_models
from tests.support.helpers import peak_megabytes, read_metadata, read_safetensors, refused, run
from tests.support.torch_models import PASSAGE

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


def calibrated(model, text, tokens=1024, **options):
    path = model.with_suffix(".safetensors")
    result = qtool.files.calibrate(model, path, text=text, tokens=tokens, threads=1, **options)
    return path, result


def entries_of(path):
    return json.loads(read_metadata(path)["qtool.statistics"])["tensors"]


@pytest.mark.parametrize(
    ("kind", "module", "name"),
    [
        ("llama", "model.layers.1.mlp.down_proj", None),
        ("llama", "model.layers.1.self_attn.v_proj", None),
        ("llama", "lm_head", None),
        ("gpt2", "transformer.h.0.mlp.c_fc", None),
        ("mixtral", "model.layers.0.mlp.gate", "model.layers.0.block_sparse_moe.gate"),
    ],
)
def test_moments_are_those_of_the_inputs(kind, module, name, text, tmp_path):
    model = torch_models.make(tmp_path / "model", kind)
    network, seen = torch_models.load(model), []
    network.get_submodule(module).register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    network(torch_models.windows_of(model, PASSAGE, 16, 64))
    inputs = seen[0].detach().double().numpy().reshape(16, 64, -1)
    counted = inputs if module == "lm_head" else inputs[:, 1:]
    ratios = correlations_of(counted.reshape(-1, inputs.shape[-1]))

    path, _ = calibrated(model, text)
    arrays, name = read_safetensors(path), f"{name or module}.weight"
    entry = entries_of(path)[name]
    assert entry["input_peak"] == pytest.approx(np.abs(inputs).max(), rel=0.02)
    assert entry.get("transposed", False) == (kind == "gpt2")
    np.testing.assert_allclose(arrays[f"{name}.moments"], (inputs**2).mean((0, 1)), rtol=0.04)
    np.testing.assert_allclose(arrays[entry["correlations"]], packed(ratios), atol=0.03)
    if len(ratios) > 256:
        directions = arrays[entry["directions"]] * arrays[entry["direction_scales"]]
        strongest = np.linalg.eigvalsh(ratios)[::-1][: len(ratios) // 8]
        np.testing.assert_allclose((directions**2).sum(0), strongest, rtol=0.06)
        assert np.linalg.eigvalsh(ratios - directions @ directions.T).min() > -0.2


def correlations_of(rows):
    products = rows.T @ rows
    return products / np.sqrt(np.outer(products.diagonal(), products.diagonal()))


def packed(ratios):
    spans = [ratios[at : at + 256, at : at + 256] for at in range(0, len(ratios), 256)]
    return np.concatenate([span[np.triu_indices(len(span), 1)] for span in spans])


@pytest.mark.parametrize("module", ["self_attn.k_proj", "mlp.down_proj"])
def test_gradients_are_those_of_a_plain_backward_pass(module, text, tmp_path, monkeypatch):
    import torch

    monkeypatch.setattr("qtool.runtimes.tasks.language.sample", lambda logits, _: logits.argmax(-1))
    monkeypatch.setattr("qtool.runtimes.measuring.watching.takes_gradients", lambda position: True)
    monkeypatch.setattr("qtool.runtimes.measuring.watching.fastest_dtype", lambda _: torch.float32)
    model, name = torch_models.make(tmp_path / "model"), f"model.layers.0.{module}"
    network, seen = torch_models.load(model), []
    network.get_submodule(name).register_forward_hook(lambda _, x, y: seen.extend([x[0], y]))
    logits = network(torch_models.windows_of(model, PASSAGE, 16, 64)).logits.flatten(0, 1)
    loss = torch.nn.functional.cross_entropy(logits, logits.argmax(-1), reduction="sum")
    inputs = seen[0].detach().flatten(0, 1).numpy()
    gradients = torch.autograd.grad(loss, seen[1])[0].flatten(0, 1).numpy()
    weighted = inputs * np.linalg.norm(gradients, axis=1, keepdims=True) / np.linalg.norm(gradients)

    stored = qtool.load(calibrated(model, text)[0])
    sensitivity = np.asarray(stored[f"{name}.weight.sensitivity"])
    np.testing.assert_allclose(sensitivity, (gradients**2).mean(0), rtol=1e-3)
    heavy = qtool.dequantize(stored[f"{name}.weight.heavy"], "float32")
    heaviest = np.argsort(-np.linalg.norm(weighted, axis=1))[:16]
    np.testing.assert_allclose(heavy, weighted[heaviest], rtol=0.01, atol=1e-5)
    if "k_proj" in module:
        rows = np.asarray(stored[f"{name}.weight.row_correlations"])
        directions = gradients / np.linalg.norm(gradients, axis=1, keepdims=True)
        np.testing.assert_allclose(rows, packed(correlations_of(directions)), atol=2e-3)


def test_each_layer_is_read_once_for_all_the_batches(text, tmp_path, monkeypatch):
    """And once more for each backward pass, of which there are two here."""
    from qtool.runtimes.streaming.weights import ParameterSource

    model, loads, load = torch_models.make(tmp_path / "model"), [], ParameterSource.load
    monkeypatch.setattr("qtool.runtimes.tasks.base.BATCH_TOKENS", 128)
    monkeypatch.setattr(ParameterSource, "load", lambda *a: loads.append(a[1]) or load(*a))
    calibrated(model, text, 512)
    assert loads.count("model.layers.0.mlp.up_proj.weight") == 1 + 2


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "mixtral"])
def test_the_predicted_kl_comes_true(kind, text, tmp_path):
    model = torch_models.make(
        tmp_path / "model", kind, **{"num_experts_per_tok": 4} if kind == "mixtral" else {}
    )
    path, _ = calibrated(model, text, 4096)
    out = tmp_path / "out.safetensors"
    plan = qtool.files.quantize(model, out, max_bits=7, choose_from="int6", calibration=path)
    actual = qtool.files.evaluate(model, out, text=text, tokens=2048, threads=1).candidates[0].kl
    assert plan.predicted_kl == pytest.approx(actual, rel=0.4)


def test_its_own_writing_follows_the_seed(text, tmp_path):
    model = torch_models.make(tmp_path / "model", adds_bos=True)
    files = [calibrated(model, None, 128, seed=seed)[0].read_bytes() for seed in (0, 0, 1)]
    assert files[0] == files[1] and files[0][-999:] != files[2][-999:]


@pytest.mark.parametrize("kind", torch_models.KINDS)
def test_it_writes_what_the_model_would(kind, text, tmp_path, monkeypatch):
    """With the likeliest token in place of a sampled one, a whole window predicts the same."""
    import torch

    from qtool.runtimes.tasks import generation

    model, written, write = torch_models.make(tmp_path / "model", kind), [], generation.generate
    monkeypatch.setattr(generation, "fastest_dtype", lambda device: torch.float32)
    monkeypatch.setattr(generation, "sample", lambda logits, random: logits.argmax(-1))
    monkeypatch.setattr(generation, "generate", lambda *a: written.append(write(*a)) or written[0])
    calibrated(model, None, 128)
    tokens = torch.tensor(written[0])
    assert tokens[0, 0] == 256
    assert (torch_models.load(model)(tokens).logits.argmax(-1)[:, :-1] == tokens[:, 1:]).all()


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_the_size_is_told_first_and_experts_keep_it_small(kind, text, tmp_path):
    model, path = torch_models.make(tmp_path / "model", kind), tmp_path / "stats.safetensors"
    told = run("calibrate", model, path, "--text", text, "--tokens=1024").err.splitlines()[0]
    kilobytes = float(re.fullmatch(r"qtool: note: .* about (\d+)kB", told)[1])
    assert path.stat().st_size == pytest.approx(1000 * kilobytes, rel=0.2)
    homes = {e.get("correlations") for n, e in entries_of(path).items() if ".0.mlp.experts." in n}
    assert len(homes) == 2  # one for all gate and up matrices; each down's own, or none


@pytest.mark.parametrize("stacked", [False, True])
def test_an_expert_that_no_token_reaches_is_quantized_plainly(stacked, text, tmp_path):
    model = torch_models.make(
        tmp_path / "model", "mixtral", change=torch_models.idle_expert, num_experts_per_tok=3
    )
    if stacked:
        torch_models.load(model).save_pretrained(model, save_original_format=False)
    path, result = calibrated(model, text)
    assert [note.code for note in result.notes] == ["no_statistics"]
    values = []
    for calibration in (path, None):
        out = tmp_path / "out.gguf"
        result = qtool.files.quantize(model, out, type="Q4_0", pure=True, calibration=calibration)
        notes = [note.message for note in result.notes if note.code == "no_statistics"]
        assert not calibration or ("6 tensors or experts" in notes[0] and "weight[3]" in notes[0])
        values.append(np.asarray(qtool.load(out)["blk.1.ffn_up_exps.weight"]).copy())
    assert [(ours == plain).all() for ours, plain in zip(*values, strict=True)] == [0, 0, 0, 1]


def test_a_model_that_cannot_fit_gets_the_bundled_text(text, tmp_path, monkeypatch):
    model, path = torch_models.make(tmp_path / "model"), tmp_path / "stats.safetensors"
    monkeypatch.setattr("qtool.runtimes.tasks.generation._available_memory", lambda device: 1000)
    assert "128 tokens of the bundled text" in run("calibrate", model, path, "--tokens=128").out


def test_a_model_that_can_write_gets_half_of_its_tokens_from_the_bundled_text(
    text, tmp_path, monkeypatch
):
    import transformers

    from qtool.runtimes.measuring import summary
    from qtool.runtimes.tasks.bundled_text import bundled_text

    model, seen, measure = torch_models.make(tmp_path / "model"), [], summary.measure
    monkeypatch.setattr("qtool.runtimes.tasks.language.DEFAULT_CONTEXT", 64)
    monkeypatch.setattr(summary, "measure", lambda *a: seen.extend(a[1]) or measure(*a))
    said = run("calibrate", model, tmp_path / "stats.safetensors", "--tokens=256").out
    assert "256 tokens of its own writing and the bundled text" in said
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = tokenizer.encode(bundled_text(tokenizer).contents, add_special_tokens=False)
    windows = [tokens[at : at + 64] for at in range(0, len(tokens) - 63, 64)]
    assert [window in windows for window in seen] == [False, False, True, True]
    assert seen[2:] == [windows[0], windows[len(windows) // 2]]


def test_a_chat_models_text_has_conversations(text, tmp_path):
    import transformers

    from qtool.runtimes.tasks.bundled_text import bundled_text, chat_openings

    torch_models.save_tokenizer(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert "\nUser: My sourdough" in bundled_text(tokenizer).contents[:4000]
    assert chat_openings(tokenizer) == []
    tokenizer.chat_template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    contents = bundled_text(tokenizer).contents
    assert "\n[user]My sourdough" in contents[:4000] and "@user" not in contents
    assert chat_openings(tokenizer)[0].endswith("What am I doing wrong?[assistant]")


def test_a_failure_loses_nothing(text, tmp_path):
    def spoil(model):
        model.model.layers[0].mlp.up_proj.weight[0, 0] = np.nan

    model = torch_models.make(tmp_path / "model", change=spoil)
    (path := tmp_path / "stats.safetensors").write_text("earlier")
    assert "NaN" in refused("calibrate", model, path, "--text", text, "--tokens=64")
    assert path.read_text() == "earlier"
    weights = (model / "model.safetensors").read_bytes()
    assert "source" in refused("calibrate", model, model / "model.safetensors")
    assert (model / "model.safetensors").read_bytes() == weights


def test_memory_does_not_grow_with_the_layers(text, tmp_path):
    def peak(layers):
        sizes = {"hidden_size": 384, "intermediate_size": 768, "max_position_embeddings": 512}
        sizes |= {"num_attention_heads": 6, "num_key_value_heads": 6, "head_dim": 64}
        model = torch_models.make(tmp_path / str(layers), num_hidden_layers=layers, **sizes)
        options = "--text", text, "--tokens=1024", "--threads=1"
        return peak_megabytes("calibrate", model, tmp_path / "stats.safetensors", *options)

    assert peak(48) < 1.08 * peak(6)
