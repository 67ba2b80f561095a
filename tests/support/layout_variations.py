"""More tiny checkpoints: the conventions that are variations on those of `layout_samples`."""

import json
from functools import partial

import numpy as np

from tests.support import layout_samples
from tests.support.layout_samples import (
    BF16,
    E4M3,
    E8M0,
    LAYER,
    Model,
    _microscaled,
    fp8,
    integers,
    scales,
    spread,
    stream,
    text,
)

ONE = np.float32(1)


def configured(model, **changes):
    model.config |= changes
    return model


def awq_scaled(act="act", follower="fc_out", converted=True):
    model, divisor = layout_samples.awq(), scales(np.float16, 96)
    if not converted:
        model.parts, model.type = {"weight": np.float16(model.values)}, "float16"
        model.values = np.float32(model.parts["weight"])
    model.parts = {f"{follower}.{part}": array for part, array in model.parts.items()}
    model.parts[f"{act}.scales"] = divisor
    model.prefix, model.name = "h.0.mlp.", f"h.0.mlp.{follower}.weight"
    model.values = model.values / np.float32(divisor)
    return model


def auto_round(packing, family):
    model = layout_samples.awq() if family == "awq" else layout_samples.gptq(version=family)
    model.config = {"quant_method": "auto-round", "packing_format": packing, "sym": False}
    return configured(model, bits=4, group_size=32)


def mistral(tile=None):
    codes, scale = fp8(20, 48), scales(BF16, 3, 2) if tile else np.asarray(0.3, BF16)
    settings = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
    if tile:
        settings |= {"qscheme_weight": "BLOCK", "block_size_out": 8, "block_size_in": 32}
    values = np.float32(codes) * (spread(scale, codes.shape, tile) if tile else np.float32(scale))
    parts = {"weight": codes, "qscale_weight": scale, "qscale_act": ONE}
    parts["kv_fake_quantizer.qscale_act"] = ONE
    files = {"params.json": {"dim": 48, "quantization": settings}}
    return Model("mistral", "float8_e4m3fn", values, parts, files=files)


def ollama(type):
    affine = type.startswith("int")
    model = (
        layout_samples.mlx_affine(int(type[3]), 32)
        if affine
        else layout_samples.mlx_microscaled(type)
    )
    names = {"weight": "weight", "scales": "weight.scale", "biases": "weight.bias"}
    parts = {names[part]: array for part, array in model.parts.items()}
    header = {"quant_type": type, "group_size": "16" if type == "nvfp4" else "32"}
    return Model("ollama", model.type, model.values, parts, metadata=header)


def mlx_renamed(key, layer):
    model = layout_samples.mlx_affine(8, 32)
    model.config = {"bits": 4, "group_size": 64, key: {"bits": 8, "group_size": 32}}
    model.prefix, model.name = f"{layer}.", f"{layer}.weight"
    return model


def modelopt_stack():
    flat, name = layout_samples.modelopt_nvfp4(2 * 32, 32), "model.layers.0.mlp.experts.down_proj"

    def stacked(array):
        return array.reshape(2, 32, -1).transpose(0, 2, 1)

    parts = {
        "": stacked(flat.parts["weight"]),
        "_weight_scale": stacked(flat.parts["weight_scale"]),
    }
    parts |= {"_weight_scale_2": flat.parts["weight_scale_2"], "_input_scale": ONE}
    values = stacked(flat.values)
    return Model("modelopt", "nvfp4", values, parts, flat.config, prefix=name, name=name)


def modelopt(model, algorithm, mixed=False):
    settings = {"quant_algo": algorithm}
    if mixed:
        settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {LAYER: settings}}
    model.layout, model.config = "modelopt", None
    model.files = {"hf_quant_config.json": {"quantization": settings}}
    return model


def modelopt_tiles(mixed=False):
    model = layout_samples.block_fp8("weight_scale")
    model.parts["weight_scale"] = model.parts["weight_scale"].reshape(2, 1, 2, 1)
    return modelopt(model, "FP8_PB_WO", mixed)


def per_row_fp8(layout, config, shape):
    codes, scale = fp8(12, 12), scales(np.float32, 12, 1)
    parts = {"weight": codes, "weight_scale": scale.reshape(shape)}
    return Model(layout, "float8_e4m3fn", np.float32(codes) * scale, parts, config)


def mxfp8():
    packed, raw, values, scale = _microscaled("mxfp8")
    parts = {"weight": packed.view(E4M3), "weight_scale_inv": raw}
    config = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
    return Model("block-fp8", "mxfp8", values * scale, parts, config)


def gpt_oss_original():
    model, name = layout_samples.gpt_oss(), "block.0.mlp.mlp1_weight"
    parts = {part.replace("_", "."): array for part, array in model.parts.items()}
    return Model("gpt-oss", "mxfp4", model.values.transpose(0, 2, 1), parts, prefix=name, name=name)


def comfy_int8(*shape):
    codes, scale = np.int8(integers(-127, 128, 12, 12)), scales(np.float32, *shape, 1)
    marker = text({"format": "int8_tensorwise", "convrot": False})
    parts = {"weight": codes, "weight_scale": scale, "comfy_quant": marker}
    return Model("comfyui", "int8", codes * scale, parts)


def comfy_mxfp8(dtype, rows=128, columns=256):
    packed, raw, values, scale = _microscaled("mxfp8", rows, columns)
    parts = {"weight": packed.view(E4M3), "weight_scale": layout_samples.tiled(raw).view(dtype)}
    return Model("comfyui", "mxfp8", values * scale, parts, metadata=comfy_header(format="mxfp8"))


def comfy_header(key=LAYER, **marker):
    return {"_quantization_metadata": json.dumps({"layers": {key: marker}})}


def comfy_described():
    model = layout_samples.comfy_nvfp4()
    marker = {"format": "nvfp4", "group_size": 16, "orig_dtype": "torch.bfloat16"}
    model.parts["comfy_quant"] = text(marker)
    model.metadata = comfy_header(LAYER.removeprefix("model."), **marker, orig_shape=[130, 70])
    model.values = model.values[:130, :70]
    return model


def quark_config(order="reorder", **weight):
    export = {"pack_method": order}
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}, "export": export}


def quark_integers(type, order):
    def pack(codes):
        nibbles = [0, 2, 4, 6, 1, 3, 5, 7] if order == "reorder" else slice(8)
        return stream(codes.reshape(len(codes), -1, 8)[..., nibbles] & 15, 4)[..., 0]

    low, scale = -8 * (type == "int4"), scales(BF16, 3, 24)
    codes, zero = low + integers(0, 16, 96, 24), low + integers(0, 16, 3, 24)
    values = np.float32(codes - zero.repeat(32, 0)) * np.float32(scale).repeat(32, 0)
    parts = {"weight": pack(codes), "weight_zero_point": pack(zero), "weight_scale": scale}
    config = quark_config(order, dtype=type, qscheme="per_group", group_size=32)
    return Model("quark", type, values.T, parts, config)


def quark_overridden():
    model = quark_integers("int4", "reorder")
    own = model.config["global_quant_config"]
    general = {"weight": own["weight"] | {"dtype": "uint4"}}
    return configured(model, global_quant_config=general, layer_quant_config={"*.up_proj": own})


def quark_mxfp4():
    packed, raw, values, scale = _microscaled("mxfp4")
    config = quark_config(dtype="fp4", qscheme="per_group", group_size=32, scale_format="e8m0")
    return Model("quark", "mxfp4", values * scale, {"weight": packed, "weight_scale": raw}, config)


def hqq(bits, axis, shape=(12, 24), size=16):
    groups, fields = shape[0] * shape[1] // size, 10 if bits == 3 else 8 // bits
    view, grid = ((groups, size), (groups, 1)) if axis else ((size, groups), (1, groups))
    codes, height = integers(0, 1 << bits, *view), -(-view[0] // fields)
    scale, zero = scales(np.float16, *grid), 3 * scales(np.float16, *grid)
    words = np.zeros((height, view[1]), np.int32 if bits == 3 else np.uint8)
    for row, line in enumerate(codes):
        words[row % height] |= (line << bits * (fields - 1 - row // height)).astype(words.dtype)
    packing = f"{bits}bit_{'32' if bits == 3 else 'u8'}"
    parts = {"W_q": words, "scale": scale, "zero": zero, "shape": np.int64(shape)}
    parts |= {"nbits": np.int32(bits), "group_size": np.int32(size), "axis": np.int32(axis)}
    parts |= {"packing": np.frombuffer(packing.encode(), np.uint8), "quant_zero": np.uint8(0)}
    values = ((np.float32(codes) - zero) * scale).reshape(shape)
    return Model("hqq", f"uint{bits}", values, parts, {"quant_method": "hqq"})


_VISION = "language_model.model.layers.0.mlp.up_proj"

MODELS = layout_samples.MODELS | {
    "awq-scaled": awq_scaled,
    "awq-scaled-bloom": partial(awq_scaled, "gelu_impl", "dense_4h_to_h"),
    "awq-marlin": lambda: configured(
        layout_samples.awq(), quant_method="awq_marlin", version="GEMM"
    ),
    "auto-round-plain": partial(auto_round, "auto_round", "gptq_v2"),
    "auto-round-gptqmodel": partial(auto_round, "auto_round:gptqmodel", "gptq_v2"),
    "auto-round-awq": partial(auto_round, "auto_round:auto_awq", "awq"),
    "mistral": mistral,
    "mistral-block": partial(mistral, (8, 32)),
    **{f"ollama-{type}": partial(ollama, type) for type in ("int4", "int8", "nvfp4", "mxfp8")},
    "mlx-renamed": partial(mlx_renamed, "model.language_model.layers.0.mlp.up_proj", _VISION),
    "mlx-renamed-short": partial(mlx_renamed, LAYER, _VISION),
    "mlx-renamed-head": partial(mlx_renamed, "lm_head", "language_model.lm_head"),
    "modelopt-stack": modelopt_stack,
    "modelopt-w4a16": lambda: modelopt(layout_samples.modelopt_nvfp4(), "W4A16_NVFP4"),
    "modelopt-mxfp8": lambda: modelopt(layout_samples.ct_microscaled("mxfp8"), "MXFP8"),
    "modelopt-tiles": modelopt_tiles,
    "modelopt-mixed": partial(modelopt_tiles, mixed=True),
    "fbgemm": lambda: per_row_fp8("fbgemm", {"quant_method": "fbgemm_fp8"}, (12, 1)),
    "mxfp8": mxfp8,
    "gpt-oss-original": gpt_oss_original,
    "comfy-int8": comfy_int8,
    "comfy-int8-rows": partial(comfy_int8, 12),
    "comfy-mxfp8": partial(comfy_mxfp8, np.uint8),
    "comfy-mxfp8-padded": partial(comfy_mxfp8, E8M0, 32, 64),
    "comfy-described": comfy_described,
    "quark-fp8": lambda: per_row_fp8(
        "quark", quark_config(dtype="fp8_e4m3", qscheme="per_channel"), (12,)
    ),
    "quark-mxfp4": quark_mxfp4,
    "quark-int4": partial(quark_integers, "int4", "order"),
    "quark-uint4": partial(quark_integers, "uint4", "reorder"),
    "quark-overridden": quark_overridden,
    **{
        f"hqq-{b}-axis-{a}": partial(hqq, b, a) for b, a in ((2, 1), (3, 0), (3, 1), (4, 0), (8, 1))
    },
}
