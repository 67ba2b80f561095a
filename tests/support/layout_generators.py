"""Large synthetic checkpoints in published layouts, written about as fast as the disk takes them.

Each function in `GENERATORS` takes a folder and a size, and returns the folder. The size is in
bytes of the model as 16-bit floats, so equal sizes are equal work, and is rounded up to whole
weights of `shape`. The codes are random, and the parameters are ordinary finite numbers.
"""

import json
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

from tests.support.helpers import SPELLINGS

SHAPE = (4096, 4096)
SHARD_BYTES = 1 << 30


def _bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def _words(rows, columns):
    return _bytes(rows, 4 * columns).view(np.int32)


def _scales(dtype, *shape):
    return np.random.default_rng(shape).uniform(0.001, 0.01, shape).astype(dtype)


def _write(folder, size, shape, parts, dtype, quantization, shard_bytes=SHARD_BYTES):
    """As many layers, all of the same `parts`, as make up `size`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    layers = max(1, -(-size // (2 * int(np.prod(shape)))))
    per_shard = max(1, shard_bytes // sum(array.nbytes for array in parts.values()))
    starts, weight_map, total = range(0, layers, per_shard), {}, 0
    for number, start in enumerate(starts, 1):
        shard = f"model-{number:05}-of-{len(starts):05}.safetensors"
        arrays = {
            f"model.layers.{layer}.mlp.{part}": array
            for layer in range(start, min(start + per_shard, layers))
            for part, array in parts.items()
        }
        total += _write_shard(folder / shard, arrays)
        weight_map |= dict.fromkeys(arrays, shard)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = {"dtype": dtype, "quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _write_shard(path, arrays):
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, array in arrays.items():
        span = [offset, offset := offset + array.nbytes]
        header[name] = {"dtype": SPELLINGS[array.dtype], "shape": array.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for array in arrays.values():
            file.write(array.view(np.uint8).data)
    return offset


def block_fp8(folder, size, shape=SHAPE, **options):
    codes = _bytes(*shape)
    codes[(codes & 0x7F) == 0x7F] = 0  # NaN
    parts = {
        "up_proj.weight": codes.view(ml_dtypes.float8_e4m3fn),
        "up_proj.weight_scale_inv": _scales(np.float32, *(-(-n // 128) for n in shape)),
    }
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return _write(folder, size, shape, parts, "bfloat16", config, **options)


def gptq(folder, size, shape=SHAPE, act_order=False, **options):
    rows, columns = shape
    order = np.random.default_rng(0).permutation(columns) if act_order else np.arange(columns)
    parts = {
        "up_proj.qweight": _words(columns // 8, rows),
        "up_proj.qzeros": np.full((columns // 128, rows // 8), 0x77777777, np.int32),
        "up_proj.scales": _scales(np.float16, columns // 128, rows),
        "up_proj.g_idx": (order // 128).astype(np.int32),
    }
    config = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
    return _write(
        folder, size, shape, parts, "float16", config | {"desc_act": act_order}, **options
    )


def awq(folder, size, shape=SHAPE, **options):
    rows, columns = shape
    parts = {
        "up_proj.qweight": _words(columns, rows // 8),
        "up_proj.qzeros": _words(columns // 128, rows // 8),
        "up_proj.scales": _scales(np.float16, columns // 128, rows),
    }
    config = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
    return _write(folder, size, shape, parts, "float16", config, **options)


def compressed_int4(folder, size, shape=SHAPE, **options):
    rows, columns = shape
    parts = {
        "up_proj.weight_packed": _words(rows, columns // 8),
        "up_proj.weight_scale": _scales(ml_dtypes.bfloat16, rows, columns // 128),
        "up_proj.weight_shape": np.array(shape, np.int64),
    }
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
    group = {"targets": ["Linear"], "weights": weights | {"group_size": 128}}
    config = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
    }
    return _write(folder, size, shape, parts, "bfloat16", config, **options)


def bitsandbytes_nf4(folder, size, shape=SHAPE, **options):
    from qtool import kernels

    count = int(np.prod(shape))
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": list(shape)}
    parts = {
        "up_proj.weight": _bytes(count // 2, 1),
        "up_proj.weight.absmax": _scales(np.float32, count // 64),
        "up_proj.weight.quant_map": kernels.code_values("nf4"),
        "up_proj.weight.quant_state.bitsandbytes__nf4": np.frombuffer(
            json.dumps(state).encode(), np.uint8
        ),
    }
    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    return _write(folder, size, shape, parts, "bfloat16", config, **options)


def gpt_oss(folder, size, shape=(4, 2880, 2880), **options):
    experts, rows, columns = shape
    parts = {
        "experts.down_proj_blocks": _bytes(experts, rows, columns // 32, 16),
        "experts.down_proj_scales": _bytes(experts, rows, columns // 32) % 8 + 116,
    }
    return _write(folder, size, shape, parts, "bfloat16", {"quant_method": "mxfp4"}, **options)


GENERATORS = {
    "block-fp8": block_fp8,
    "gptq": gptq,
    "gptq-act-order": partial(gptq, act_order=True),
    "awq": awq,
    "compressed-tensors": compressed_int4,
    "bitsandbytes": bitsandbytes_nf4,
    "gpt-oss": gpt_oss,
}
