"""Models whose configs or layers are unusual run as transformers itself runs them."""

import pytest

import qtool
from tests.support import torch_models
from tests.support.model_folders import edit_json
from tests.support.torch_models import PASSAGE

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

HEADS = {"num_key_value_heads": 1, "head_dim": 32}
MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 16}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
TEXT_MODELS = {
    "mistral": HEADS | {"sliding_window": 8},
    # Its config.json spells infinity as {"__float__": "Infinity"}.
    "bamba": MAMBA_2 | {"num_key_value_heads": 1, "attn_layer_indices": [1]},
    "mamba": {"state_size": 4, "time_step_rank": 8},
    "lfm2": {"num_key_value_heads": 1, "layer_types": ["conv", "full_attention"]},
    "llama4_text": HEADS | {"num_local_experts": 2, "intermediate_size_mlp": 96},
}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]}
#: The options of the text model, and of the vision tower.
MULTIMODAL_MODELS = {
    "mistral3": (
        HEADS | {"model_type": "mistral"},
        TOWER | {"model_type": "pixtral", "num_hidden_layers": 1, "head_dim": 16},
    ),
    "qwen3_vl": (
        HEADS | {"rope_parameters": ROPE},
        TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": []},
    ),
    "gemma3": (HEADS, TOWER | {"num_hidden_layers": 1, "image_size": 32, "patch_size": 2}),
}


def made(folder, kind):
    if kind in MULTIMODAL_MODELS:
        return torch_models.make_multimodal(folder, kind, *MULTIMODAL_MODELS[kind])
    torch_models.make(folder, kind, **TEXT_MODELS[kind])
    if kind == "mistral":  # which transformers then loads as Ministral
        edit_json(folder / "config.json", layer_types=["full_attention", "sliding_attention"])
    return folder


@pytest.mark.parametrize("kind", [*TEXT_MODELS, *MULTIMODAL_MODELS])
def test_evaluate_calibrate_and_tune(kind, text, tmp_path):
    model, options = made(tmp_path / "model", kind), {"text": text, "tokens": 128, "threads": 1}
    qtool.files.quantize(model, tmp_path / "int4", layout="qtool", type="int4")
    qtool.files.dequantize(tmp_path / "int4", tmp_path / "decoded")
    (entry,) = qtool.files.evaluate(model, tmp_path / "int4", context=64, **options).candidates
    windows = torch_models.windows_of(model, PASSAGE, 2, 64)
    expected = torch_models.judged_plainly(model, tmp_path / "decoded", windows)
    assert {key: entry[key] for key in expected} == pytest.approx(expected, rel=5e-3)

    result = qtool.files.calibrate(model, tmp_path / "stats.safetensors", **options)
    assert result.notes == []
    assert kind != "mamba" or any("dt_proj" in tensor.name for tensor in result.tensors)

    tuned = tmp_path / "tuned.safetensors"
    options |= {"tokens": 512}
    qtool.files.quantize(model, tuned, type="int4", tune=True, **options)
    after, before = qtool.files.evaluate(model, tuned, tmp_path / "int4", **options).candidates
    assert after.kl < 0.8 * before.kl


def test_the_gguf_file_of_a_multimodal_model_is_its_text_model(text, tmp_path):
    model = made(tmp_path / "model", "gemma3")
    qtool.files.convert(model, tmp_path / "model.gguf", no_vision=True)
    result = qtool.files.evaluate(model, tmp_path / "model.gguf", text=text, tokens=64, threads=1)
    assert result.ok and result.candidates[0].kl < 1e-6
