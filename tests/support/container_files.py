"""Small files of each container, written with its makers' package, and qtool's reading of them."""

import numpy as np
import pytest

from tests.support.helpers import read_safetensors, run


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def integers(low, high, shape, dtype):
    return np.random.default_rng(shape).integers(low, high, shape, endpoint=True).astype(dtype)


def decoded(path, *options):
    """What `dequantize` makes of a source, in float32."""
    out = path.parent / "decoded.safetensors"
    run("dequantize", path, out, "--dtype", "float32", "--cast", "floats", *options)
    return read_safetensors(out)


def listed(path, key="tensors"):
    return {entry["name"]: entry for entry in run("inspect", path, "--json").json[key]}


def write_gguf(path, tensors, prepare=None, architecture="llama", **options):
    """`tensors` maps names to arrays, or to (rows of blocks, type). Returns the files written."""
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(path, architecture, **options)
    if prepare:
        prepare(writer)
    for name, value in tensors.items():
        data, type = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, data, raw_dtype=type and gguf.GGMLQuantizationType[type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)


def ggml_blocks(values, type):
    """Values quantized by the gguf package, as `write_gguf` takes them; and as it decodes them."""
    gguf = pytest.importorskip("gguf")
    blocks = gguf.quantize(values, gguf.GGMLQuantizationType[type])
    return (blocks, type), gguf.dequantize(blocks, gguf.GGMLQuantizationType[type])


def node(op, inputs, outputs, **attributes):
    """An ONNX node. Names are separated by commas; an operator may start with `domain:`."""
    domain, _, op = op.rpartition(":")
    domain = "com.microsoft" if domain == "ms" else domain
    inputs = inputs.split(",") if inputs else []
    helper = pytest.importorskip("onnx").helper
    return helper.make_node(op, inputs, outputs.split(","), domain=domain, **attributes)


def onnx_graph(nodes, constants, inputs=None, outputs=()):
    """`constants` are arrays or TensorProtos; `inputs` maps names to example arrays."""
    onnx = pytest.importorskip("onnx")
    helper = onnx.helper
    tensors = [
        value
        if isinstance(value, onnx.TensorProto)
        else onnx.numpy_helper.from_array(np.asarray(value), name)
        for name, value in constants.items()
    ]
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in (inputs or {}).items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    return helper.make_graph(nodes, "test", declared, results, tensors)


def write_onnx(path, nodes, constants, inputs=None, outputs=(), **saving):
    onnx = pytest.importorskip("onnx")
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    graph = onnx_graph(nodes, constants, inputs, outputs)
    path.parent.mkdir(exist_ok=True)
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), path, **saving)
    return path


def packed(codes, bits):
    """Each row of narrow codes as a stream of bits, lowest first, as ONNX packs them."""
    planes = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(planes.reshape(len(codes), -1), axis=-1, bitorder="little")
