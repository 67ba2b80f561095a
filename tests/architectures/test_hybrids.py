"""What only the families with recurrent layers need: Granite, LFM and Nemotron-H."""

from dataclasses import replace

import numpy as np
import pytest

from qtool import files
from qtool.formats.gguf.values import value_of
from qtool.models.identify import model_of_folder, model_of_gguf
from tests.architectures.case import changed
from tests.architectures.families import CASES
from tests.architectures.families.lfm import FIRST_LFM3
from tests.architectures.specimen import Specimen
from tests.support.model_folders import edit_tensors

pytestmark = pytest.mark.filterwarnings("ignore")

BY_NAME = {case.name: case for case in CASES}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def model_of(name, model_type, **changes):
    config = {"model_type": model_type, "vocab_size": 544} | BY_NAME[name].config | changes
    return model_of_folder(config, stored=())


def test_lfm3s_first_release_turns_half_of_its_pairs():
    model = model_of_folder({"model_type": "lfm3"} | FIRST_LFM3, stored=())
    expected = np.array([1] * 32 + [1e30] * 32, np.float32)
    np.testing.assert_array_equal(model.header().tables["rope_freqs.weight"], expected)
    assert [finding.severity for finding in model.findings] == ["note"]


@pytest.mark.parametrize(
    ("name", "model_type", "changes"),
    [
        ("nemotron-moe", "nemotron_h", {"expert_used_count": [0, 1, 2]}),
        ("lfm2", "lfm2", {"decision.block_count": 1}),
        (
            "granite4-hybrid",
            "granitemoehybrid",
            dict.fromkeys(("attention.scale", "embedding_scale", "logit_scale")),
        ),
    ],
)
def test_another_model_of_the_same_name_is_unknown_and_not_faulty(name, model_type, changes):
    header = model_of(name, model_type).header()
    header.keys["general.architecture"] = value_of(header.architecture)
    assert model_of_gguf(header.keys, {})
    for key, value in changes.items():
        if value is None:
            del header.keys[f"{header.architecture}.{key}"]
        else:
            header.put(key, value)
    assert model_of_gguf(header.keys, {}) is None


def add_draft(tensors):
    """Nemotron's draft is a layer of attention and one of experts, with a few more weights."""
    draft = {
        name.replace(f"backbone.layers.{number + 1}.", f"mtp.layers.{number}."): weight[::-1].copy()
        for number in (0, 1)
        for name, weight in tensors.items()
        if name.startswith(f"backbone.layers.{number + 1}.")
    }
    norm = tensors["backbone.norm_f.weight"]
    for shift, name in enumerate(("0.enorm", "0.hnorm", "1.final_layernorm")):
        draft[f"mtp.layers.{name}.weight"] = np.roll(norm, shift)
    draft["mtp.layers.0.eh_proj.weight"] = tensors["lm_head.weight"][:128].T.copy()
    return tensors | draft


@pytest.mark.peers
def test_nemotrons_draft_is_left_out_but_read_from_the_converters_file(tmp_path):
    case = BY_NAME["nemotron-moe"]
    config = changed(case.config, {"num_nextn_predict_layers": 1})
    case = replace(case, config=config, publish=lambda folder: edit_tensors(folder, add_draft))
    specimen = Specimen(case, tmp_path)
    for build in case.builds:
        specimen.assert_computes_alike(specimen.exact, build)
    assert files.inspect(specimen.theirs).metadata["nemotron_h_moe.nextn_predict_layers"] == 1
    specimen.assert_quiet(files.check(specimen.theirs))
    files.dequantize(specimen.theirs, f"{tmp_path}/back/")
    result = files.compare(specimen.folder, tmp_path / "back", include="mtp.*", min_sqnr=100)
    assert result.ok
    assert len(result.tensors) == 24


@pytest.mark.peers
@pytest.mark.parametrize("family", ["Lfm2", "Lfm3"])
def test_the_text_model_of_lfms_vision_models(family, tmp_path):
    case = BY_NAME[family.lower()]
    config = {"text_config": case.config, "vision_config": TOWER, "projector_hidden_size": 32}
    case = replace(case, model_class=f"{family}VlForConditionalGeneration", config=config)
    specimen = Specimen(case, tmp_path)
    specimen.assert_computes_alike(specimen.exact, case.builds[0])
