"""Types, keys and split files, whatever the source."""

import os

import numpy as np
import pytest

import qtool
from qtool.checkpoints.writing.shard import Shard
from tests.support.container_files import ggml_blocks, normal, write_gguf
from tests.support.helpers import assert_same, refused, run
from tests.support.model_folders import File, config_of, tensors_of, write_model

gguf = pytest.importorskip("gguf")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = config_of("qwen3_moe", 256, 1, moe_intermediate_size=96)
    return write_model(tmp_path_factory.mktemp("model"), config)


@pytest.fixture(scope="module")
def floats(folder, tmp_path_factory):
    run("convert", folder, path := tmp_path_factory.mktemp("gguf") / "float.gguf")
    return path


def types(path):
    return {
        n.removeprefix("blk.0.").removesuffix(".weight"): t for n, t in File(path).types.items()
    }


@pytest.mark.parametrize(
    ("options", "expected", "number"),
    [
        ("", "Q8_0 Q8_0 Q8_0 Q8_0 Q8_0", 7),
        ("--type q4_k_m", "Q6_K Q4_K Q6_K Q4_K Q8_0", 15),
        ("--type Q4_K --pure", "Q4_K Q4_K Q4_K Q4_K Q5_0", 15),
        ("--type Q3_K_L", "Q6_K Q3_K Q5_K Q3_K Q5_1", 13),
        ("--type IQ4_XS", "Q6_K IQ4_XS IQ4_XS IQ4_XS IQ4_NL", 30),
        ("--type mxfp4_moe", "Q8_0 Q8_0 Q8_0 MXFP4 MXFP4", 38),
        ("--type f16", "F16 F16 F16 F16 F16", 1),
    ],
)
def test_a_type_is_a_mix(folder, floats, out, options, expected, number):
    run("quantize", folder, out, *options.split())
    found, file = types(out), File(out)
    names = ("output", "token_embd", "attn_v", "ffn_up_exps", "ffn_down_exps")
    assert [found[name] for name in names] == expected.split()
    assert found["ffn_gate_inp"] == found["attn_norm"] == "F32"
    assert file.keys["general.file_type"] == number
    for name in file.tensors:
        original = File(floats).values(name) if "exps" in name else None
        assert original is None or np.std(file.values(name) - original) < 0.2 * np.std(original)
    run("quantize", floats, second := out.with_name("second.gguf"), *options.split())
    assert second.read_bytes() == out.read_bytes()


def test_globs_match_either_name_and_a_rule_is_exact(folder, out):
    rules = {
        "lm_head.weight": {"type": "q4_k"},
        "blk.*.attn_q.weight": {"type": "f16"},
        "*.experts.*.up_proj.weight": {"type": "mxfp4"},
    }
    run("quantize", folder, out, "--type", "Q5_K_M", "--rules", rules, "--exclude", "*.k_proj.*")
    found = types(out)
    names = ("output", "attn_q", "ffn_up_exps", "attn_k", "attn_output")
    assert [found[name] for name in names] == ["Q4_K", "F16", "MXFP4", "BF16", "Q5_K"]


def test_a_rule_for_everything_spares_vectors_and_warns_of_routers(folder, out):
    done = run("quantize", folder, out, "--rules", {"*": {"type": "Q4_0"}}, "--min-rank", 1)
    assert "'blk.0.ffn_gate_inp.weight' is quantized" in done.err
    assert {name for name, type in types(out).items() if type != "Q4_0"} == {
        *("attn_norm", "attn_q_norm", "attn_k_norm", "ffn_norm", "output_norm")
    }


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--type", "tq2_0"], "llama-quantize"),
        (["--type", "int4"], "Q4_K_M"),
        (["--type", "Q4_K_N"], "did you mean"),
        (["--group-size", 64], "--group-size"),
        (["--rules", {"*down*": {"type": "Q4_K"}}], "96"),
        (["--rules", {"*down*": {"type": "int8"}}], "int8"),
        (["--layout", "compressed-tensors"], "layout"),
    ],
    ids=str,
)
def test_what_gguf_cannot_hold_is_refused(folder, out, options, words):
    assert words in refused("quantize", folder, out, *options)


@pytest.mark.parametrize("split", [[], ["--max-shard-size", "100kB"]])
def test_a_scale_beyond_float16_fails_and_keeps_the_old_files(tmp_path, out, split):
    tensors = tensors_of(config := config_of("llama"))
    run("quantize", write_model(tmp_path / "m", config, tensors), out, *split)
    before = {path: path.read_bytes() for path in tmp_path.glob("*.gguf")}
    tensors["model.embed_tokens.weight"][0, 0], tensors["lm_head.weight"][-1, 0] = 3, 1e9
    message = refused("quantize", write_model(tmp_path / "m", config, tensors), out, *split)
    assert "float16" in message and "output.weight" in message
    assert {p: p.read_bytes() for p in tmp_path.iterdir() if p.name != "m"} == before


def test_an_interrupted_split_leaves_nothing(floats, out, monkeypatch):
    real, written = Shard.write, []

    def write(shard, *arguments):
        if written:
            raise KeyboardInterrupt
        written.append(real(shard, *arguments))

    monkeypatch.setattr(Shard, "write", write)
    with pytest.raises(KeyboardInterrupt):
        qtool.files.convert(floats, out, max_shard_size="400kB")
    assert written and not list(out.parent.iterdir())


def unknown(path, prepare=None):
    tensors = {"a.weight": normal(3, 64).astype(np.float16), "b.weight": normal(2, 32)}
    tensors |= {"ids": np.arange(3, dtype=np.int32), "c.weight": normal(33).astype(np.float16)}

    def keys(writer):
        writer.add_custom_alignment(64)
        writer.add_file_type(1)
        writer.add_string("quantize.imatrix.file", "old.dat")
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_token_list([f"t{n}" for n in range(100)])
        writer.add_float64("odd", float("inf"))

    return write_gguf(path, tensors, prepare or keys, "novel")[0]


def test_convert_copies_any_gguf_file_byte_for_byte(tmp_path, out):
    run("convert", source := unknown(tmp_path / "in.gguf"), out)
    assert out.read_bytes() == source.read_bytes()


def test_an_unknown_architecture_keeps_its_keys_and_wide_matrices(tmp_path, out):
    source = unknown(tmp_path / "in.gguf")
    assert "'b.weight'" in run("quantize", source, out, "--type", "Q4_0").err
    assert types(out) == {"a": "Q4_0", "b": "F32", "ids": "I32", "c": "F16"}
    keys = File(source).keys | {"general.file_type": 2, "general.quantization_version": 2}
    del keys["quantize.imatrix.file"]
    assert File(out).keys == keys
    run("quantize", source, out, "--rules", {"b.weight": {"type": "Q5_0"}})
    assert types(out)["b"] == "Q5_0"


def test_inspect_lists_the_keys(tmp_path):
    found = run("inspect", unknown(tmp_path / "in.gguf"), "--json").json["metadata"]
    assert found["general.architecture"] == "novel"
    assert (found["nested"], found["odd"]) == ([[1, 2], [3]], None)
    assert found["tokenizer.ggml.tokens"] == {"length": 100}


@pytest.mark.parametrize(("options", "type"), [([], "F32"), (["--dtype", "float16"], "F16")])
def test_dequantize_keeps_vectors_wide(folder, out, options, type):
    run("quantize", folder, source := out.with_name("q.gguf"), "--type", "Q4_0")
    run("dequantize", source, out, *options, "--cast", "floats")
    file, found = File(out), types(out)
    assert (found["attn_q"], found["attn_norm"], found["ffn_gate_inp"]) == (type, "F32", "F32")
    assert file.keys["general.file_type"] == (type == "F16")
    expected = File(source).values("output.weight").astype(file.tensors["output.weight"].data.dtype)
    assert_same(file.tensors["output.weight"].data, expected)


def test_outer_scales_and_true_shapes_survive(tmp_path, out):
    blocks, values = ggml_blocks(normal(2, 256), "Q8_0")
    tensors = {"a.weight": blocks, "a.scale": np.float32([3]), "b.weight": blocks}
    true_shape = "comfy.gguf.orig_shape.b.weight", [2, 2, 2, 8, 8]
    (source,) = write_gguf(tmp_path / "in.gguf", tensors, lambda w: w.add_array(*true_shape))
    run("convert", source, out)
    assert out.read_bytes() == source.read_bytes()
    run("dequantize", source, out, "--dtype", "float32")
    assert_same(File(out).values("a.weight"), values * 3)
    assert list(File(out).tensors) == ["a.weight", "b.weight"]
    run("compare", source, out, "--exact")
    run("quantize", source, out, "--type", "Q6_K")
    run("compare", source, out, "--min-sqnr", 30)


def test_set_keeps_or_takes_a_type(floats, out):
    (template := out.with_suffix(".jinja")).write_bytes("\ufeff{{ é }}\r\n".encode())
    edits = {
        "general.name": ("a=b: c", "a=b: c", "STRING"),
        "general.url": ("https://example.com", "https://example.com", "STRING"),
        "general.sampling.top_k": ("7", 7, "INT32"),
        "general.sampling.temp": ("1", 1, "FLOAT32"),
        "general.tags": ("a, b", ["a", "b"], "ARRAY/STRING"),
        "qwen3moe.context_length": ("32", 32, "UINT32"),
        "qwen3moe.rope.scaling.type": ("linear", "linear", "STRING"),
        "qwen3moe.rope.scaling.factor": ("4", 4, "FLOAT32"),
        "tokenizer.ggml.add_bos_token": ("True", True, "BOOL"),
        "tokenizer.chat_template": (f"@{template}", "{{ é }}\n", "STRING"),
        "tokenizer.ggml.fim_pre_token_id": ("5", 5, "UINT32"),
        "my.number": ("i16:-3", -3, "INT16"),
        "my.list": ("float32[]:[0.5, 2]", [0.5, 2], "ARRAY/FLOAT32"),
    }
    run("convert", floats, out, *(f"--set={key}={text}" for key, (text, _, _) in edits.items()))
    before, after = File(floats), File(out)
    assert after.keys == before.keys | {key: value for key, (_, value, _) in edits.items()}
    assert after.kinds == before.kinds | {key: kind for key, (_, _, kind) in edits.items()}
    assert after.stored() == before.stored()
    values = {"general.tags": ["a, b"], "tokenizer.ggml.add_bos_token": False}
    qtool.files.convert(floats, out, set=values)
    assert File(out).keys == before.keys | values


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ("general.name", "KEY=VALUE"),
        ("my.key=1", "my.key=string:VALUE"),
        ("qwen3moe.context_length=-1", "cannot be stored as uint32"),
        ("qwen3moe.context_length=1.5", "cannot be stored as uint32"),
        ("qwen3moe.context_length=float32:1", "would reject float32"),
        ("tokenizer.ggml.add_bos_token=maybe", "cannot be stored as bool"),
        ("tokenizer.chat_template=@absent.jinja", "absent.jinja"),
        ("general.alignment=48", "power of two"),
        ("split.count=2", "--max-shard-size"),
    ],
)
def test_a_bad_edit_is_refused(floats, out, edit, words):
    assert words in refused("convert", floats, out, "--set", edit)


def test_split_files_are_llama_cpps_and_join_again(floats, out):
    run("convert", floats, out, "--max-shard-size", "400kB")
    parts = sorted(out.parent.iterdir())
    assert [p.name for p in parts] == [
        f"out-{n:05}-of-{len(parts):05}.gguf" for n in range(1, len(parts) + 1)
    ]
    assert len(parts) > 2 and max(map(os.path.getsize, parts)) <= 400_000
    for number, file in enumerate(map(File, parts)):
        split = {key: (file.keys[key], file.kinds[key]) for key in file.keys if "split" in key}
        assert split == {
            "split.no": (number, "UINT16"),
            "split.count": (len(parts), "UINT16"),
            "split.tensors.count": (len(File(floats).tensors), "INT32"),
        }
        assert (len(file.keys) > 3) == (number == 0)
    run("convert", parts[1], out)
    assert out.read_bytes() == floats.read_bytes()
