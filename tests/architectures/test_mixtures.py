"""What is particular to gpt-oss, and to the mixtures that are built like DeepSeek's."""

import base64
import json
from dataclasses import replace

import numpy as np
import pytest

from qtool import QtoolError, files
from tests.architectures.case import changed
from tests.architectures.families import CASES
from tests.architectures.families.deepseek import ATTENTION, V3, YARN
from tests.architectures.families.glm import GLM4
from tests.architectures.settings import old_rope
from tests.architectures.specimen import Specimen, findings_in
from tests.support import judging, llama_cpp
from tests.support.mixtures import with_block_fp8
from tests.support.model_folders import BYTES, File, edit_json, edit_tensors
from tests.support.tokenizers import AWKWARD

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

BY_NAME = {case.name: case for case in CASES}
WHOLE_ROPE = GLM4 | {"partial_rotary_factor": 1.0}
FUSED = {"saving": {"save_original_format": False}, "publish": None}
TOWER = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}
TOWER |= {"intermediate_size": 16, "patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2}


def relative(name, root, settings=None, **fields):
    """A case's model with other settings or fields."""
    pytest.importorskip("transformers")
    case = replace(BY_NAME[name], **fields)
    return Specimen(replace(case, config=changed(case.config, settings or {})), root)


def notes(result):
    return " ".join(finding["message"] for finding in findings_in(result))


RELATIVES = {
    "gpt-oss-float": ("gpt-oss", {"publish": None}),
    "deepseek-v3-resaved": ("deepseek-v3", FUSED | {"verbatim": False}),
    "deepseek-v4-float": ("deepseek-v4", {"publish": None, "verbatim": False}),
    "deepseek-v4-fused": ("deepseek-v4", FUSED),
    "glm5-next-resaved": ("glm5-next", FUSED | {"verbatim": False}),
    "minimax-m2-resaved": ("minimax-m2", FUSED | {"verbatim": False}),
    "youtu": (
        "deepseek-v3",
        # transformers would set the padding token's row of the tied head to zero.
        {"model_class": "YoutuForCausalLM", "config": ATTENTION | {"pad_token_id": None}} | FUSED,
    ),
    "kimi-k2.5": (
        "deepseek-v3",
        {
            "model_class": "Kimi_K25ForConditionalGeneration",
            "config": {"text_config": V3, "vision_config": TOWER, "projection_hidden_size": 16},
            "publish": None,
        },
    ),
    "solar-open": (
        "glm4moe",
        {"model_class": "SolarOpenForCausalLM", "config": WHOLE_ROPE, "publish": None},
    ),
}


@pytest.mark.parametrize("name", RELATIVES)
def test_predictions_of_other_classes_and_forms(name, tmp_path):
    case, fields = RELATIVES[name]
    specimen = relative(case, tmp_path, **fields)
    specimen.assert_computes_alike(specimen.exact, specimen.case.builds[0])


def test_predictions_of_deepseek_in_block_fp8(tmp_path):
    specimen = relative("deepseek-v3", tmp_path, publish=with_block_fp8)
    specimen.assert_computes_alike(specimen.exact, llama_cpp.B9222)


def test_glm5_in_block_fp8_gets_floats_where_no_mix_quantizes(tmp_path):
    folder = relative("glm5-next", tmp_path, publish=with_block_fp8).folder
    files.quantize(folder, path := tmp_path / "model.gguf", type="Q4_K_M")
    names = ("attn_kv_a_mqa", "attn_k_b", "indexer.proj", "attn_q_b")
    types = [File(path).types[f"blk.1.{name}.weight"] for name in names]
    assert types == ["F32", "F32", "F32", "Q8_0"]
    llama_cpp.complete(path, "the", 1, llama_cpp.NEWER)
    files.quantize(folder, path, max_size=path.stat().st_size)
    assert File(path).types["blk.1.attn_kv_a_mqa.weight"] == "F32"


def test_predictions_of_deepseek_v4_beyond_its_heavy_compression(specimens):
    specimen = specimens("deepseek-v4")
    judging.assert_predicts_alike(specimen.reference, specimen.exact, llama_cpp.NEWER, tokens=280)


@pytest.mark.parametrize("mix", [None, "MXFP4_MOE", "Q4_K_M"])
@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v4"])
def test_mixes_keep_the_codes_of_mxfp4_experts(specimens, name, mix, tmp_path):
    specimen = specimens(name)
    result = files.quantize(specimen.folder, path := tmp_path / "model.gguf", type=mix)
    assert "already quantized" not in notes(result)
    ours, theirs = File(path).stored(), File(specimen.theirs).stored()
    experts = [name for name in theirs if name.endswith("_exps.weight")]
    assert {theirs[name][0] for name in experts} == {"MXFP4"}
    assert [ours[name] for name in experts] == [theirs[name] for name in experts]


@pytest.mark.parametrize(
    ("name", "setting", "ignored", "note"),
    [
        ("gpt-oss", {"truncate": False}, {"truncate": True}, "rounds the ends"),
        ("deepseek-v3", {"beta_fast": 1.0}, {"beta_fast": 32.0}, "--yarn-beta-fast 1"),
    ],
)
def test_predictions_under_a_yarn_setting_that_is_ignored(name, setting, ignored, note, tmp_path):
    """The file has a note, runs as without the setting, and comes back with it."""
    scaling = BY_NAME[name].config["rope_scaling"] | {"original_max_position_embeddings": 400}
    specimen = relative(
        name, tmp_path / "a", old_rope(scaling | setting), publish=None, verbatim=True
    )
    result = files.quantize(specimen.folder, path := tmp_path / "model.gguf", type="F32")
    assert note in notes(result)
    files.dequantize(path, f"{tmp_path}/back/")
    back = json.loads((tmp_path / "back" / "config.json").read_text())
    assert setting.items() <= back["rope_parameters"].items()
    assert files.compare(specimen.folder, path).ok
    edit_json(specimen.folder / "config.json", rope_scaling=scaling | ignored)
    specimen.assert_computes_alike(path, llama_cpp.B9222)


def test_predictions_of_a_deepseek_file_from_before_the_latent_cache(specimens, tmp_path):
    """Such files have `attn_kv_b` whole, and the sizes of ordinary heads."""
    gguf, specimen = pytest.importorskip("gguf"), specimens("deepseek-v3")
    new = gguf.GGUFReader(specimen.exact)
    writer = gguf.GGUFWriter(old := tmp_path / "old.gguf", "deepseek2")
    sizes = {"head_count_kv": 4, "key_length": 48, "value_length": 24}
    for key, field in new.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")) and not key.endswith("_mla"):
            value = sizes.get(key.removeprefix("deepseek2.attention."), field.contents())
            writer.add_key_value(key, value, *field.types)
    tensors = {tensor.name: np.array(tensor.data) for tensor in new.tensors}
    for layer in ("blk.0", "blk.1"):
        keys, values = (tensors.pop(f"{layer}.attn_{part}_b.weight") for part in "kv")
        joined = np.concatenate([keys.swapaxes(1, 2), values], axis=1)
        tensors[f"{layer}.attn_kv_b.weight"] = joined.reshape(-1, joined.shape[-1])
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    specimen.assert_computes_alike(old, llama_cpp.B9222)
    specimen.assert_quiet(files.check(old))
    specimen.assert_quiet(files.compare(specimen.folder, old, min_sqnr=100))


def test_predictions_of_deepseek_come_back_under_any_scale_of_attention(tmp_path):
    settings = old_rope(YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}) | {"rms_norm_eps": 0.02}
    specimen = relative("deepseek-v3", tmp_path, settings | {"rope_interleave": False})
    files.dequantize(specimen.exact, f"{tmp_path}/back/")
    back, ids = judging.Reference(tmp_path / "back"), list(range(64))
    judging.assert_same_predictions(specimen.reference.logits(ids), back.logits(ids))
    specimen.assert_quiet(files.compare(specimen.folder, specimen.exact, min_sqnr=100))


def test_deepseek_v4_with_a_table_that_names_no_expert_is_refused(tmp_path):
    folder = relative("deepseek-v4", tmp_path).folder
    name = "layers.0.ffn.gate.tid2eid"
    edit_tensors(folder, lambda tensors: tensors | {name: tensors[name] + 1})
    with pytest.raises(QtoolError, match="holds the index 4, but each must be from 0 to 3"):
        files.convert(folder, tmp_path / "model.gguf")


#: As Moonshot's `tokenization_kimi.py` has it.
KIMI_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI_PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?" + f"{KIMI_UPPER}*{KIMI_LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?" + f"{KIMI_UPPER}+{KIMI_LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def test_kimi_k2_with_its_tiktoken_file(tmp_path):
    tiktoken = pytest.importorskip("tiktoken")
    folder = relative("deepseek-v3", tmp_path, tokenizer="gpt-oss", publish=None).folder
    saved = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    (folder / "tokenizer.json").unlink()
    added = {str(token["id"]): token for token in saved["added_tokens"]}
    ranks = {
        bytes(map(BYTES.index, token)): rank
        for token, rank in saved["model"]["vocab"].items()
        if str(rank) not in added
    }
    lines = (f"{base64.b64encode(token).decode()} {rank}\r\n" for token, rank in ranks.items())
    (folder / "tiktoken.model").write_text("".join(lines), newline="")
    edit_json(folder / "config.json", model_type="kimi_k2")
    own_class = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    edit_json(folder / "tokenizer_config.json", **own_class)
    with pytest.raises(QtoolError, match="does not say how text is split"):
        files.convert(folder, tmp_path / "model.gguf")

    (folder / "tokenization_kimi.py").write_text(f'pat_str = r"""{KIMI_PATTERN}"""')
    files.convert(folder, path := tmp_path / "model.gguf")
    assert File(path).keys["tokenizer.ggml.pre"] == "kimi-k2"
    files.dequantize(path, f"{tmp_path}/back/")
    encoding = tiktoken.Encoding(
        "kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens={}
    )
    text = AWKWARD + judging.PROSE[:2000]
    assert judging.Reference(tmp_path / "back").tokenizer.encode(text) == encoding.encode(text)
    for build in llama_cpp.BUILDS:  # which do not end a word at a capital
        assert llama_cpp.tokenize(path, text.lower(), build) == encoding.encode(text.lower())
