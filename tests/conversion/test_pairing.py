"""Comparing a converted model with its original, with no flags."""

import numpy as np
import pytest

from tests.support.container_files import ggml_blocks, node, normal, write_gguf, write_onnx
from tests.support.helpers import refused, run, write_safetensors

pytest.importorskip("gguf")

from tests.support.llama_gguf import write_llama_gguf

CONFIG = {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "vocab_size": 20,
}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def original(biases=False, norms=False):
    shapes = {EMBEDDING: (20, 32), "model.norm.weight": (32,), HEAD: (20, 32)}
    layer = {
        f"self_attn.{p}_proj.weight": (n, 32) for p, n in zip("qkvo", (32, 16, 16, 32), strict=True)
    }
    layer |= {f"{p}_layernorm.weight": (32,) for p in ("input", "post_attention")}
    layer |= {"mlp.gate_proj.weight": (48, 32), "mlp.up_proj.weight": (48, 32)}
    layer |= {"mlp.down_proj.weight": (32, 48)}
    if biases:
        layer |= {"self_attn.q_proj.bias": (32,), "self_attn.k_proj.bias": (16,)}
    if norms:
        layer |= {f"self_attn.{p}_norm.weight": (8,) for p in "qk"}
    shapes |= {f"model.layers.{n}.{name}": shape for n in range(2) for name, shape in layer.items()}
    return {
        name: normal(*shape, seed=seed).astype(np.float16)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def both(tmp_path, kept, converted, architecture="llama"):
    gguf = write_llama_gguf(tmp_path / "model.gguf", converted.items(), CONFIG, architecture)
    return write_safetensors(tmp_path / "model.safetensors", kept), gguf


def compared(*arguments, status=0):
    result = run("compare", *arguments, "--json", status=status).json
    notes = " ".join(note["message"] for note in result["notes"])
    return [tensor["name"] for tensor in result["tensors"]], notes


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_names_and_rows_are_undone_from_either_side(tmp_path, small_pieces, architecture):
    tensors = original(biases=architecture != "qwen3", norms=architecture == "qwen3")
    a, b = both(tmp_path, tensors, tensors, architecture)
    for sides in ((a, b), (b, a)):
        names, notes = compared(*sides, "--exact")
        assert names == list(tensors)
        assert ("query and key rows" in notes) == (architecture == "llama")


@pytest.mark.parametrize("has_head", [(True, False), (False, True), (False, False)])
def test_a_tied_head_may_be_stored_by_either_side(tmp_path, has_head):
    tensors = original()
    del tensors[HEAD]
    sides = [tensors | ({HEAD: tensors[EMBEDDING]} if has else {}) for has in has_head]
    assert (HEAD in compared(*both(tmp_path, *sides), "--exact")[0]) == any(has_head)


def test_a_head_that_was_lost_fails(tmp_path):
    headless = {name: array for name, array in original().items() if name != HEAD}
    result = run("compare", *both(tmp_path, original(), headless), "--json", status=1).json
    assert [tensor["name"] for tensor in result["tensors"] if not tensor["ok"]] == [HEAD]


def test_rotary_tables_are_left_out(tmp_path):
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": normal(4)}
    sides = original() | buffer, original() | {"rope_freqs.weight": normal(4)}
    names, notes = compared(*both(tmp_path, *sides), "--exact")
    assert names == list(original())
    assert "rope_freqs" in notes


def heads(count):
    return lambda writer: writer.add_head_count(count)


def test_quantized_rows_move_whole(tmp_path, backend):
    blocks, values = ggml_blocks(normal(12, 64), "Q4_0")
    (gguf,) = write_gguf(tmp_path / "model.gguf", {"blk.0.attn_q.weight": blocks}, heads(2))
    expected = {
        "model.layers.0.self_attn.q_proj.weight": values[[0, 2, 4, 1, 3, 5, 6, 8, 10, 7, 9, 11]]
    }
    source = write_safetensors(tmp_path / "model.safetensors", expected)
    assert compared(source, gguf, "--exact")[0] == list(expected)
    write_gguf(gguf, {"blk.0.attn_q.weight": blocks}, heads(5))
    assert "5 heads for the 12 rows" in refused("compare", source, gguf)


@pytest.mark.parametrize(
    ("architecture", "pattern"),
    [("llama", "block_sparse_moe.experts.{}.w3"), ("qwen3moe", "mlp.experts.{}.up_proj")],
)
def test_stacked_experts_pair_one_by_one(tmp_path, architecture, pattern):
    blocks, values = ggml_blocks(normal(3, 4, 32), "Q8_0")
    tensors = {"blk.0.ffn_up_exps.weight": blocks}
    (gguf,) = write_gguf(tmp_path / "model.gguf", tensors, architecture=architecture)
    experts = {f"model.layers.0.{pattern.format(n)}.weight": values[n] for n in range(3)}
    source = write_safetensors(tmp_path / "model.safetensors", experts)
    assert compared(source, gguf, "--exact")[0] == list(experts)


def test_sides_that_pair_by_name_are_left_alone(tmp_path):
    _, gguf = both(tmp_path, original(), original())
    run("dequantize", gguf, copy := tmp_path / "copy.safetensors")
    for other in (gguf, copy):
        names, notes = compared(gguf, other, "--exact")
        assert ("blk.0.attn_q.weight" in names, notes) == (True, "")


def test_an_unknown_architecture_is_named(tmp_path):
    tensors = {name: array for name, array in original().items() if name != HEAD}
    _, notes = compared(*both(tmp_path, tensors, tensors, "gemma"), status=1)
    assert "architecture 'gemma' is not known" in notes


CODES = np.arange(9, dtype=np.int8).reshape(3, 3)


def quantized(path, codes, reader="MatMul", **floats):
    nodes = [node("DequantizeLinear", f"{name},s", f"{name}_real") for name in codes]
    nodes += [node(reader, f"x,{name}_real", f"{name}_result") for name in codes]
    return write_onnx(path, nodes, {**codes, **floats, "s": np.float32(1)})


def test_onnx_suffixes_are_undone(tmp_path):
    floats = write_onnx(tmp_path / "float.onnx", [], dict.fromkeys("abc", np.float32(CODES)))
    one = {"a_quantized": CODES, "b_DQ_Q4": CODES, "c_Transposed_quantized": CODES.T}
    two = {"a_Q8": CODES, "b_DQ_Q4": CODES, "c_quantized": CODES}
    one, two = quantized(tmp_path / "one.onnx", one), quantized(tmp_path / "two.onnx", two)
    assert compared(floats, one, "--exact")[0] == ["a", "b", "c"]
    assert compared(one, two, "--exact")[0] == ["a", "b_DQ_Q4", "c"]


@pytest.mark.parametrize(("reader", "codes"), [("MatMul", CODES.T), ("Gemm", CODES)])
def test_a_gemm_that_became_a_matmul_was_transposed(tmp_path, reader, codes):
    gemm = node("Gemm", "x,w", "y", transB=1)
    floats = write_onnx(tmp_path / "float.onnx", [gemm], {"w": np.float32(CODES)})
    other = quantized(tmp_path / "int8.onnx", {"w_quantized": codes}, reader)
    assert compared(floats, other, "--exact")[0] == ["w"]


def test_a_suffix_stays_where_it_makes_no_pair_or_a_collision(tmp_path):
    floats = write_onnx(tmp_path / "float.onnx", [], {"a": np.float32(CODES)})
    codes = {"a_quantized": CODES, "b_quantized": CODES}
    other = quantized(tmp_path / "int8.onnx", codes, a=np.float32(CODES))
    assert compared(floats, other, status=1)[0] == ["a", "a_quantized", "b_quantized"]
