"""mlx-lm runs qtool's MLX folder as transformers runs the source, and the folder comes back."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from qtool import files
from qtool.conversion.mlx.families import FAMILIES
from qtool.errors import QtoolError
from qtool.models.architectures import ARCHITECTURES
from tests.architectures.case import changed
from tests.architectures.families import CASES
from tests.architectures.families.deepseek import ATTENTION
from tests.architectures.specimen import Specimen, only
from tests.support import mlx_lm
from tests.support.judging import Reference, findings_in

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

#: Cases with settings that no release has and that mlx-lm cannot follow, each with a remedy.
REFUSED = {
    "gptneox": {"intermediate_size": 256},
    "granite4-hybrid": {"mamba_n_groups": 1},
}
BY_NAME = {case.name: case for case in CASES}
TOWER = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}
TOWER |= {"intermediate_size": 16, "patch_size": 2}
MIXED = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
#: Each is a case, another class, and a function from the case's config to that class's.
RELATIVES = {
    "ministral": ("mistral", "MinistralForCausalLM", lambda config: config | MIXED),
    "youtu": ("deepseek-v3", "YoutuForCausalLM", lambda _: ATTENTION | {"pad_token_id": None}),
    "fused-experts": ("deepseek-v3", "DeepseekV3ForCausalLM", dict),
    "kimi": (
        "deepseek-v3",
        "Kimi_K25ForConditionalGeneration",
        lambda config: {
            "text_config": config,
            "vision_config": TOWER | {"pos_emb_height": 2, "pos_emb_width": 2},
            "projection_hidden_size": 16,
        },
    ),
    "solar": ("glm4moe", "SolarOpenForCausalLM", lambda c: c | {"partial_rotary_factor": 1.0}),
    "lfm2-vl": (
        "lfm2",
        "Lfm2VlForConditionalGeneration",
        lambda config: {"text_config": config, "vision_config": TOWER, "projector_hidden_size": 16},
    ),
    "gemma4-unified-text": (
        "gemma4-unified",
        "Gemma4UnifiedForCausalLM",
        lambda c: c["text_config"],
    ),
}


@pytest.fixture(scope="module")
def remedied(tmp_path_factory):
    """A function from a specimen to one that mlx-lm can run."""

    @cache
    def of(specimen):
        if not (changes := REFUSED.get(specimen.case.name)):
            return specimen
        root = tmp_path_factory.mktemp("remedied")
        with pytest.raises(QtoolError, match=next(iter(changes))):
            files.quantize(specimen.folder, root / "refused", layout="mlx")
        return Specimen(replace(specimen.case, config=changed(specimen.case.config, changes)), root)

    return of


def family_of(case):
    variants = ARCHITECTURES[case.architecture].variants
    listed = [variant for variant in variants if case.model_class in variant.classes]
    text_type = case.config.get("text_config", {}).get("model_type")
    variant = next((each for each in listed if each.text_model_type == text_type), listed[0])
    return variant.text_model_type or variant.model_type


def relative(name):
    like, model_class, config_of = RELATIVES[name]
    saving = {"save_original_format": name not in ("fused-experts", "youtu")}
    own = {"model_class": model_class, "config": config_of(BY_NAME[like].config), "saving": saving}
    return replace(BY_NAME[like], **own, publish=None, vision=None)


def is_known(case):
    return not case.embedder and family_of(case) in FAMILIES


def largest_difference(actual, expected):
    return np.abs(actual - expected).max() / expected.std()


def errors_in(result):
    return [finding for finding in findings_in(result) if finding["severity"] == "error"]


def assert_computes_alike(specimen, tmp_path):
    """In float32, so that the config and the names are all that can differ."""
    files.dequantize(specimen.folder, wide := tmp_path / "wide", dtype="float32", cast="floats")
    result = files.convert(wide, folder := tmp_path / "mlx", layout="mlx")
    ids = mlx_lm.prose_ids(specimen.reference, tokens=48)  # more than any window of the cases
    exact = mlx_lm.exact_tokens(result, len(ids))
    actual, expected = mlx_lm.logits(folder, ids), specimen.reference.logits(ids)
    assert largest_difference(actual[:exact], expected[:exact]) < 2e-3


@only(is_known)
def test_mlx_lm_computes_what_transformers_does(specimen, remedied, tmp_path):
    assert_computes_alike(remedied(specimen), tmp_path)


@pytest.mark.parametrize("name", RELATIVES)
def test_models_and_forms_that_have_no_case(name, tmp_path):
    pytest.importorskip("transformers")
    assert_computes_alike(Specimen(relative(name), tmp_path), tmp_path)


def test_every_family_is_run():
    """But for `kimi_k2`, which is another name for `deepseek_v3`."""
    cases = [*CASES, *map(relative, RELATIVES)]
    assert set(map(family_of, cases)) >= FAMILIES.keys() - {"kimi_k2"}


@only(is_known)
def test_a_quantized_folder_runs_and_comes_back(specimen, remedied, tmp_path):
    """The cases take the types in turn."""
    type = mlx_lm.TYPES[CASES.index(specimen.case) % len(mlx_lm.TYPES)]
    specimen = remedied(specimen)
    files.quantize(specimen.folder, folder := tmp_path / "mlx", layout="mlx", type=type)
    assert mlx_lm.generated(folder, "Hello there", tokens=2)
    assert not errors_in(files.check(folder))
    compared = files.compare(specimen.folder, folder, min_sqnr=4, allow_missing=True)
    assert compared.ok, errors_in(compared)
    files.dequantize(folder, back := tmp_path / "back", dtype="float32")
    restored = Reference(back, json.loads((back / "config.json").read_text())["architectures"][0])
    missing = restored.loading_faults.pop("missing_keys", [])
    assert [name for name in missing if ".language_model." in name or "vis" not in name] == []
    assert restored.loading_faults.keys() <= {"missing_keys"}
    ids = mlx_lm.prose_ids(specimen.reference, tokens=12)
    assert largest_difference(mlx_lm.logits(folder, ids), restored.logits(ids)) < 2e-3


@only(lambda case: not is_known(case))
def test_any_other_model_is_refused(specimen, tmp_path):
    with pytest.raises(QtoolError, match=r"mlx-lm.*--allow .*settings"):
        files.quantize(specimen.folder, tmp_path / "mlx", layout="mlx")


def test_tuning_reaches_stacked_experts(specimens, tmp_path):
    specimen = specimens("qwen3moe")
    options = {"layout": "mlx", "type": "uint3"}
    files.quantize(specimen.folder, plain := tmp_path / "plain", **options)
    tuning = {"tune": True, "text": specimen.text, "tokens": 2048}
    result = files.quantize(specimen.folder, tuned := tmp_path / "tuned", **options, **tuning)
    assert result.summary.tuned >= 2 * (4 + 3 * 4)  # each layer's attention, and its experts
    scores = files.evaluate(specimen.folder, plain, tuned, text=specimen.text, tokens=512)
    assert scores.ok
    assert scores.candidates[1].kl < 0.9 * scores.candidates[0].kl


def test_a_gguf_file_with_a_table_of_frequencies(specimens, tmp_path):
    specimen = specimens("llama3")
    files.convert(specimen.exact, f"{tmp_path}/mlx/", layout="mlx")
    ids = mlx_lm.prose_ids(specimen.reference, tokens=48)
    actual, expected = mlx_lm.logits(tmp_path / "mlx", ids), specimen.reference.logits(ids)
    assert largest_difference(actual, expected) < 2e-3
