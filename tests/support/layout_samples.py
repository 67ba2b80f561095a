"""Tiny checkpoints in each layout, packed with plain NumPy, and the values they stand for."""

import json
from dataclasses import dataclass, field
from functools import partial

import ml_dtypes
import numpy as np

from tests.support import scalar_arithmetic
from tests.support.helpers import write_safetensors

E4M3, E8M0, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu, ml_dtypes.bfloat16
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
LAYER = "model.layers.0.mlp.up_proj"
WEIGHT = f"{LAYER}.weight"
#: Real parameters, named to look like parts of a layout.
PLAIN = {
    "model.norm.scale": np.float16([1, 2, 3]),
    "model.norm.input_scale": np.float16([4]),
    "model.layers.0.mlp.k_scale": np.float16([5, 6]),
}


@dataclass
class Model:
    """One quantized layer. Tests change it at will before they `write` it."""

    layout: str
    type: str
    values: np.ndarray
    parts: dict
    config: dict | None = None
    files: dict = field(default_factory=dict)
    metadata: dict = field(default_factory=dict)
    prefix: str = f"{LAYER}."
    name: str = WEIGHT
    architecture: dict = field(default_factory=dict)

    @property
    def weights(self):
        """The settings of a compressed-tensors config's only group."""
        return self.config["config_groups"]["g"]["weights"]

    def write(self, folder):
        arrays = {self.prefix + part: array for part, array in self.parts.items()}
        write_safetensors(folder / "model.safetensors", arrays | PLAIN, self.metadata)
        config = self.architecture | ({"quantization_config": self.config} if self.config else {})
        for name, document in (self.files | ({"config.json": config} if config else {})).items():
            (folder / name).write_text(json.dumps(document))
        return folder


def integers(low, high, *shape):
    return np.random.default_rng([high, *shape]).integers(low, high, shape)


def scales(dtype, *shape):
    return np.random.default_rng(shape).uniform(0.1, 2, shape).astype(dtype)


def fp8(*shape, dtype=E4M3):
    return np.random.default_rng(shape).normal(0, 30, shape).astype(dtype)


def text(document):
    return np.frombuffer(json.dumps(document).encode(), np.uint8)


def stream(codes, bits, word=np.int32):
    """Each row as a little-endian bit stream, padded to whole words."""
    single = (codes[..., None] >> np.arange(bits) & 1).reshape(*codes.shape[:-1], -1)
    padding = [(0, 0)] * (codes.ndim - 1) + [(0, -single.shape[-1] % (8 * word().itemsize))]
    packed = np.packbits(np.pad(single, padding).astype(np.uint8), axis=-1, bitorder="little")
    return np.ascontiguousarray(packed).view(word)


def padded_words(codes, bits):
    """As many codes to a word as fit whole."""
    codes = np.pad(codes, [(0, 0), (0, -codes.shape[1] % (32 // bits))])
    return stream(codes.reshape(len(codes), -1, 32 // bits), bits)[..., 0]


def spread(parameter, shape, blocks):
    """A parameter per block, as a float32 for each value."""
    return scalar_arithmetic.spread(parameter.astype(np.float32), shape, blocks)


def _compressed(format, **weights):
    group = {"targets": ["Linear"], "format": format, "weights": weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"g": group}}


def ct_packed(bits=4, symmetric=True, padded=False, act_order=False, shape=(21, 96), size=32):
    rows, columns = shape
    middle, groups = 1 << (bits - 1), -(-columns // size)
    pack = padded_words if padded else stream
    codes, scale = integers(0, 2 * middle, *shape), scales(BF16, rows, groups)
    zero = np.full(scale.shape, middle) if symmetric else integers(0, 2 * middle, rows, groups)
    index = np.arange(columns) // size
    parts = {
        "weight_packed": pack(codes, bits),
        "weight_scale": scale,
        "weight_shape": np.int64(shape),
        "input_scale": np.float32([1]),
    }
    if not symmetric:
        parts["weight_zero_point"] = pack(zero.T, bits).T
    if act_order:
        parts["weight_g_idx"] = index = np.random.default_rng(0).permutation(index).astype(np.int32)
    config = _compressed(
        "pack-quantized",
        num_bits=bits,
        type="int",
        symmetric=symmetric,
        strategy="group",
        group_size=size,
        actorder="group" if act_order else None,
    )
    values = np.float32(codes - zero[:, index]) * np.float32(scale)[:, index]
    return Model("compressed-tensors", f"int{bits}", values, parts, config)


def ct_int8():
    codes, zero, scale = integers(-128, 128, 9, 40), integers(-9, 9, 9, 1), scales(np.float16, 9, 1)
    parts = {"weight": np.int8(codes), "weight_scale": scale, "weight_zero_point": np.int8(zero)}
    config = _compressed("int-quantized", num_bits=8, symmetric=False, strategy="channel")
    return Model("compressed-tensors", "int8", np.float32(codes - zero) * scale, parts, config)


def ct_fp8_block():
    codes, scale = fp8(12, 24), scales(BF16, 2, 2)
    config = _compressed("float-quantized", type="float", strategy="block", block_structure=[8, 16])
    values = np.float32(codes) * spread(scale, codes.shape, (8, 16))
    parts = {"weight": codes, "weight_scale": scale}
    return Model("compressed-tensors", "float8_e4m3fn", values, parts, config)


def _microscaled(type, rows=6, columns=64):
    """The packed bytes, the bytes of the scales, and the value and the scale of each code."""
    size = 16 if type == "nvfp4" else 32
    raw = np.uint8(integers(40, 60, rows, columns // size) + (0 if type == "nvfp4" else 75))
    scale = spread(raw.view(E4M3 if type == "nvfp4" else E8M0), (rows, columns), (1, size))
    if type == "mxfp8":
        codes = fp8(rows, columns)
        return codes.view(np.uint8), raw, np.float32(codes), scale
    codes = integers(0, 16, rows, columns)
    return stream(codes, 4, np.uint8), raw, E2M1[codes], scale


def ct_microscaled(type):
    packed, raw, values, scale = _microscaled(type)
    parts = {"weight_packed": packed, "weight_scale": raw}
    format, bits, size = f"{type}-pack-quantized", 4, 32
    if type == "mxfp8":
        parts = {"weight": packed.view(E4M3), "weight_scale": raw}
        format, bits = "mxfp8-quantized", 8
    if type == "nvfp4":
        parts |= {"weight_scale": raw.view(E4M3), "weight_global_scale": np.float32([7])}
        scale, size = scale / np.float32(7), 16
    config = _compressed(format, num_bits=bits, type="float", strategy="group", group_size=size)
    return Model("compressed-tensors", type, values * scale, parts, config)


def block_fp8(part="weight_scale_inv", exponents=False, shape=(130, 192)):
    codes, scale = fp8(*shape), scales(np.float32, *shape[:-2], *(-(-n // 128) for n in shape[-2:]))
    scale = scale.astype(E8M0) if exponents else scale
    values = np.float32(codes) * spread(scale, shape, (1, 128, 128)[-len(shape) :])
    parts = {"weight": codes, part: scale.view(np.uint8) if exponents else scale}
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return Model("block-fp8", "float8_e4m3fn", values, parts, config)


def block_fp4():
    packed, raw, values, scale = _microscaled("mxfp4")
    parts = {"weight": packed.view(np.int8), "scale": raw.view(E8M0)}
    return Model("block-fp8", "mxfp4", values * scale, parts, block_fp8().config)


def _scaled_fp8(layout, part="weight_scale", dtype=E4M3, config=None, **parts):
    codes, scale = fp8(5, 30, dtype=dtype), np.float32(0.3)
    parts |= {"weight": codes, part: scale}
    return Model(layout, np.dtype(dtype).name, np.float32(codes) * scale, parts, config)


def tensor_fp8():
    one = np.float32(1)
    return _scaled_fp8("fp8", config={"quant_method": "fp8"}, input_scale=one, k_scale=one)


def comfy_older():
    extras = {"scale_input": np.float32(1), "scaled_fp8": np.zeros(0, E4M3)}
    return _scaled_fp8("comfyui", "scale_weight", ml_dtypes.float8_e5m2, **extras)


def comfy_bytes():
    model = _scaled_fp8("comfyui", comfy_quant=text({"format": "float8_e4m3fn"}))
    model.parts["weight"] = model.parts["weight"].view(np.uint8)
    return model


def tiled(raw):
    """Scales in ComfyUI's order."""
    across = -(-raw.shape[1] // 4)
    tiles = np.zeros((-(-len(raw) // 128) * 128, 4 * across), np.uint8)
    for (r, c), byte in np.ndenumerate(raw):
        tiles.flat[(r // 128 * across + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = (
            byte
        )
    return tiles


def comfy_nvfp4(rows=144, columns=80):
    packed, raw, values, scale = _microscaled("nvfp4", rows, columns)
    factor = np.float32(0.3)
    parts = {"weight": packed << 4 | packed >> 4, "weight_scale": tiled(raw).view(E4M3)}
    header = {"_quantization_metadata": json.dumps({"layers": {LAYER: {"format": "nvfp4"}}})}
    parts["weight_scale_2"] = factor
    return Model("comfyui", "nvfp4", values * (scale * factor), parts, metadata=header)


def modelopt_fp8():
    model = _scaled_fp8("modelopt")
    model.files["hf_quant_config.json"] = {"quantization": {"quant_algo": "FP8"}}
    return model


def modelopt_nvfp4(*shape):
    packed, raw, values, scale = _microscaled("nvfp4", *shape)
    factor = np.float32(0.3)
    parts = {"weight": packed, "weight_scale": raw.view(E4M3), "weight_scale_2": factor}
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
    return Model("modelopt", "nvfp4", values * (scale * factor), parts, config)


def gptq(bits=4, version="gptq", symmetric=False, act_order=False, columns=96, size=32):
    rows, groups = 32, -(-columns // size)
    codes, scale = integers(0, 1 << bits, columns, rows), scales(np.float16, groups, rows)
    zero = integers(0, 1 << bits, groups, rows)
    zero[0, 2] = 0  # which borrows from its neighbour in the first version
    if symmetric:
        zero[...] = 1 << (bits - 1)
    zeros = stream(zero, bits)
    if version == "gptq" and bits == 3:
        zeros = stream((zero - 1) & 7, 3)
    elif version == "gptq":
        zeros = zeros - stream(np.ones_like(zero), bits)
    index = np.int32(np.arange(columns) // size)
    index = np.random.default_rng(0).permutation(index) if act_order else index
    parts = {"qweight": stream(codes.T, bits).T, "qzeros": zeros, "scales": scale, "g_idx": index}
    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": symmetric}
    config |= {"desc_act": act_order, "checkpoint_format": version}
    values = (np.float32(codes - zero[index]) * scale[index]).T
    return Model("gptq", f"uint{bits}", values, parts, config)


def auto_round():
    model = gptq(8, symmetric=True, size=16)
    del model.parts["g_idx"]
    model.config = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
    model.config |= {"bits": 4, "group_size": 32}
    model.config["extra_config"] = {LAYER: {"bits": 8, "group_size": 16}}
    return model


def awq(columns=96, size=32):
    def pack(codes):
        return stream(codes.reshape(len(codes), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]], 4)[..., 0]

    groups, index = -(-columns // size), np.arange(columns) // size
    codes, zero = integers(0, 16, columns, 24), integers(0, 16, groups, 24)
    scale = scales(np.float16, groups, 24)
    parts = {"qweight": pack(codes), "qzeros": pack(zero), "scales": scale}
    config = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": size}
    return Model("awq", "uint4", (np.float32(codes - zero[index]) * scale[index]).T, parts, config)


def bnb_4bit(kind="nf4", nested=False, shape=(7, 45), storage=np.uint8):
    count, table = int(np.prod(shape)), np.sort(scales(np.float32, 16) - 1)
    codes, absmax = integers(0, 16, count + count % 2), scales(np.float32, -(-count // 64))
    state = {"quant_type": kind, "blocksize": 64, "dtype": "bfloat16", "shape": shape}
    packed = np.uint8(codes[::2] << 4 | codes[1::2]).view(storage)[:, None]
    parts = {"weight": packed, "weight.quant_map": table, "weight.absmax": absmax}
    if nested:
        inner, outer = np.uint8(integers(0, 256, absmax.size)), scales(np.float32, 3)
        parts["weight.nested_quant_map"] = nested_table = scales(np.float32, 256)
        parts |= {"weight.absmax": inner, "weight.nested_absmax": outer}
        state |= {"nested_blocksize": 2, "nested_offset": 0.1}
        absmax = nested_table[inner] * spread(outer, inner.shape, [2]) + np.float32(0.1)
    parts[f"weight.quant_state.bitsandbytes__{kind}"] = text(state)
    values = (table[codes[:count]] * spread(absmax, [count], [64])).reshape(shape)
    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": kind}
    config["bnb_4bit_quant_storage"] = np.dtype(storage).name
    return Model("bitsandbytes", kind, values, parts, config)


def bnb_int8():
    codes, peaks = np.int8(integers(-127, 128, 9, 40)), scales(np.float32, 9)
    parts = {"weight": codes, "SCB": peaks, "weight_format": np.uint8(0)}
    values = codes * peaks[:, None] * np.float32(1 / 127)
    return Model("bitsandbytes", "int8", values, parts, {"quant_method": "bitsandbytes"})


def gpt_oss():
    packed, raw, values, scale = _microscaled("mxfp4", 2 * 64, 64)
    parts = {"_blocks": packed.reshape(2, 64, 2, 16), "_scales": raw.reshape(2, 64, 2)}
    values = (values * scale).reshape(2, 64, 64).transpose(0, 2, 1)
    name = "model.layers.0.mlp.experts.down_proj"
    config = {"quant_method": "mxfp4"}
    return Model("gpt-oss", "mxfp4", values, parts, config, prefix=name, name=name)


def mlx_affine(bits=4, size=64, shape=(2, 5, 128)):
    grid, blocks = (*shape[:-1], shape[-1] // size), (1, 1, size)
    codes, scale, bias = integers(0, 1 << bits, *shape), -scales(BF16, *grid), scales(BF16, *grid)
    values = np.float32(codes) * spread(scale, shape, blocks) + spread(bias, shape, blocks)
    parts = {"weight": stream(codes, bits, np.uint32), "scales": scale, "biases": bias}
    config = {"bits": 8, "group_size": 32, LAYER: {"bits": bits, "group_size": size}}
    return Model("mlx", f"uint{bits}", values, parts, config, metadata={"format": "mlx"})


def mlx_microscaled(mode):
    packed, raw, values, scale = _microscaled(mode)
    config = {"mode": mode, "bits": int(mode[-1]), "group_size": 16 if mode == "nvfp4" else 32}
    parts = {"weight": packed.view(np.uint32), "scales": raw}
    return Model("mlx", mode, values * scale, parts, config)


def quanto_narrow(bits=4):
    shape, size, groups = (7, 96), 32, 21
    height = -(-groups * bits // 8)
    codes = integers(0, 1 << bits, groups, size)
    scale, shift = scales(np.float16, groups, 1), 3 * scales(np.float16, groups, 1)
    packed = np.zeros((height, size), np.uint8)
    for row in range(groups):
        packed[row % height] |= np.uint8(codes[row] << row // height * bits)
    parts = {"weight._data._data": packed, "weight._scale": scale, "weight._shift": shift}
    values = (np.float32(codes) * scale - shift).reshape(shape)
    files = {"quanto_qmap.json": {LAYER: {"weights": f"qint{bits}"}}}
    sizes = {"hidden_size": 96, "intermediate_size": 7, "num_attention_heads": 2}
    return Model("quanto", f"uint{bits}", values, parts, files=files, architecture=sizes)


def quanto_fp8():
    codes, scale = fp8(9, 40), scales(np.float16, 9, 1)
    parts = {"weight._data": codes, "weight._scale": scale, "output_scale": np.float16(1)}
    files = {"quanto_qmap.json": {LAYER: {"weights": "qfloat8"}}}
    return Model("quanto", "float8_e4m3fn", np.float32(codes) * scale, parts, files=files)


def torchao():
    codes, zero, scale = integers(-8, 8, 9, 40), integers(-8, 8, 9, 2), scales(BF16, 9, 2)
    parts = {"_weight_qdata": np.int8(codes), "_weight_scale": scale}
    parts["_weight_zero_point"] = np.int8(zero)
    data = {
        "block_size": [1, 20],
        "dtype": {"_data": "bfloat16"},
        "target_dtype": {"_data": "int4"},
    }
    entry = {"_type": "IntxUnpackedToInt8Tensor", "_data": data}
    entry["_tensor_data_names"] = ["qdata", "scale", "zero_point"]
    header = {WEIGHT: json.dumps(entry), "tensor_names": json.dumps([WEIGHT])}
    values = np.float32(codes - zero.repeat(20, 1)) * np.float32(scale).repeat(20, 1)
    return Model("torchao", "int4", values, parts, {"quant_method": "torchao"}, metadata=header)


MODELS = {
    **{
        f"ct-{bits}-bits": partial(ct_packed, bits, symmetric=bits % 2 == 0) for bits in range(2, 9)
    },
    **{f"ct-{bits}-padded": partial(ct_packed, bits, False, padded=True) for bits in (3, 6)},
    "ct-asymmetric": partial(ct_packed, symmetric=False),
    "ct-act-order": partial(ct_packed, act_order=True),
    "ct-int8": ct_int8,
    "ct-fp8-block": ct_fp8_block,
    **{f"ct-{type}": partial(ct_microscaled, type) for type in ("nvfp4", "mxfp4", "mxfp8")},
    "block-fp8": block_fp8,
    "block-fp8-exponents": partial(block_fp8, "scale", exponents=True),
    "block-fp8-experts": partial(block_fp8, shape=(2, 3, 192)),
    "block-fp4": block_fp4,
    "fp8": tensor_fp8,
    "comfy-older": comfy_older,
    "comfy-bytes": comfy_bytes,
    "comfy-nvfp4": comfy_nvfp4,
    "modelopt-fp8": modelopt_fp8,
    "modelopt-nvfp4": modelopt_nvfp4,
    **{f"gptq-{bits}-bits": partial(gptq, bits) for bits in (2, 3, 4, 8)},
    "gptq-v2": partial(gptq, version="gptq_v2"),
    "gptq-symmetric": partial(gptq, symmetric=True),
    "gptq-act-order": partial(gptq, act_order=True),
    "gptq-act-order-short-group": partial(gptq, act_order=True, size=64),
    "auto-round": auto_round,
    "awq": awq,
    "bnb-nf4": bnb_4bit,
    "bnb-nested": partial(bnb_4bit, "fp4", nested=True, shape=(4, 96), storage=BF16),
    "bnb-int8": bnb_int8,
    "gpt-oss": gpt_oss,
    **{f"mlx-{bits}-bits": partial(mlx_affine, bits) for bits in (3, 4, 6)},
    **{f"mlx-{mode}": partial(mlx_microscaled, mode) for mode in ("nvfp4", "mxfp4", "mxfp8")},
    **{f"quanto-{bits}-bits": partial(quanto_narrow, bits) for bits in (2, 4)},
    "quanto-fp8": quanto_fp8,
    "torchao": torchao,
}
