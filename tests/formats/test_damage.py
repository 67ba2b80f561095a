"""Truncated and corrupted files of each container: a QtoolError or values, and nothing else."""

import os
import random
import re

import ml_dtypes
import numpy as np
import pytest

from qtool.arrays import Cast
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.comparison.renaming import undo_renaming
from qtool.errors import QtoolError
from tests.support.container_files import (
    ggml_blocks,
    integers,
    node,
    normal,
    write_gguf,
    write_onnx,
)
from tests.support.helpers import SAMPLES, refused
from tests.support.sources import open_source

ROUNDS = int(os.environ.get("QTOOL_FUZZ_ROUNDS", "200"))
EXTREMES = (b"\0" * 4, b"\xff" * 4, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\x01", b"\x02", b"\x80")


def gguf_model(path):
    def values(writer):
        writer.add_head_count(1)
        writer.add_token_list(["a", "bc", ""])
        writer.add_array("nested", [[1, 2], [3]])

    tensors = {"blk.0.attn_q.weight": ggml_blocks(normal(2, 32), "Q4_1")[0], "b": normal(8)}
    write_gguf(path, tensors, values)


def onnx_model(path):
    nodes = [
        node("QuantizeLinear", "x,one,zero", "q"),
        node("QLinearConv", "q,one,zero,w_quantized,s,z,one,zero,bias", "c"),
        node("Transpose", "nibbles", "t", perm=[1, 0]),
        node("DequantizeLinear", "t,s", "d", axis=1),
        node("ms:MatMulNBits", "d,packed,s", "y", K=16, N=2, bits=4, block_size=16),
        node("Constant", "", "gain", value_floats=[1.0]),
    ]
    constants = {"one": np.float32(1), "zero": np.int8(1), "s": normal(2), "z": np.int8([0, 1])}
    constants |= {"w_quantized": integers(0, 9, (2, 3), np.int8), "bias": np.int32([1, 2])}
    constants |= {"nibbles": np.ones((2, 3), ml_dtypes.int4), "packed": np.ones((2, 8), np.uint8)}
    constants["large"] = normal(520)
    write_onnx(path, nodes, constants, {"x": normal(1, 3)}, ["y"])


def tflite_model(path):
    pytest.importorskip("tflite")
    path.write_bytes((SAMPLES / "device" / "model.tflite").read_bytes())


@pytest.fixture(params=[gguf_model, onnx_model, tflite_model])
def path(request, tmp_path):
    request.param(tmp_path / "model")
    return tmp_path / "model"


def read_everything(path):
    checkpoint = open_source(path)
    try:
        others = dict.fromkeys(["w", "model.layers.0.self_attn.q_proj.weight"])
        others = dict.fromkeys(others, next(iter(checkpoint.tensors.values()), None))
        for tensor in undo_renaming(checkpoint, Checkpoint("", others)).a.values():
            assert tensor.problem or tensor.size < 1e6
            if tensor.problem is None:
                (Cast(tensor.data, overflow="inf") if tensor.real else tensor.data).load()
    finally:
        checkpoint.close()


def test_a_truncated_file_gives_both_sizes(path):
    data = path.read_bytes()
    for size in (*range(9, len(data), 37), len(data) - 1):
        path.write_bytes(data[:size])
        with pytest.raises(QtoolError) as caught:
            read_everything(path)
        assert caught.value.code == "truncated", (size, caught.value)
        assert re.search(rf"\d+ bytes, but it has {size};|after {size} bytes", caught.value.message)
    assert "truncated" in refused("dequantize", path, path.with_suffix(".npz"))


def test_corrupted_files(path):
    data, dice = path.read_bytes(), random.Random(1)
    read_everything(path)
    refusals = 0
    for _ in range(ROUNDS):
        changed = bytearray(data)
        for _ in range(dice.choice((1, 1, 2, 6))):
            at = dice.randrange(min(len(data), dice.choice((700, len(data)))))
            new = dice.choice((dice.choice(EXTREMES), bytes([data[at] ^ 1 << dice.randrange(8)])))
            changed[at : at + len(new)] = new
        path.write_bytes(changed)
        try:
            read_everything(path)
        except QtoolError:
            refusals += 1
    assert 0 < refusals < ROUNDS
