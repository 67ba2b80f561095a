"""The scripts that people write for want of a tool: load a shard, decode it, save it.

Usage: python -m benchmarks.scripts LAYOUT SOURCE OUT_FOLDER THREADS
"""

import sys
from pathlib import Path


def nibbles(packed, shifts):
    """A new last axis, of the 4-bit fields at these shifts."""
    return (packed.unsqueeze(-1) >> packed.new_tensor(shifts)) & 15


def int8(t, name):
    return (t[name] * t[name + "_scale"]).bfloat16()


def block_fp8(t, name):
    scale = t[name + "_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
    return (t[name].float() * scale).bfloat16()


def packed_int4(t, name):
    codes = nibbles(t[name + "_packed"], range(0, 32, 4)).flatten(1) - 8
    return codes.bfloat16() * t[name + "_scale"].repeat_interleave(128, 1)


def nf4(t, name):
    values = t[name + ".quant_map"][nibbles(t[name], (4, 0)).long()].reshape(-1, 64)
    return (values * t[name + ".absmax"][:, None]).bfloat16()


def mxfp4(t, name):
    scale = (t[name + "_scales"].float() - 127).exp2()
    table = scale.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    values = table[nibbles(t[name + "_blocks"], (0, 4)).flatten(-2).long()] * scale[..., None]
    return values.flatten(-2).bfloat16().transpose(1, 2)


def gptq(t, module):
    codes = nibbles(t[module + "qweight"], range(0, 32, 4)).transpose(1, 2).flatten(0, 1)
    zeros, groups = (
        nibbles(t[module + "qzeros"], range(0, 32, 4)).flatten(1) + 1,
        t[module + "g_idx"],
    )
    return ((codes - zeros[groups]) * t[module + "scales"][groups]).T


def awq(t, module):
    order = (0, 16, 4, 20, 8, 24, 12, 28)
    codes, zeros = (nibbles(t[module + part], order).flatten(1) for part in ("qweight", "qzeros"))
    scales = t[module + "scales"].repeat_interleave(128, 0)
    return ((codes - zeros.repeat_interleave(128, 0)) * scales).T


#: The ending of a name that marks a quantized weight, and its decoder.
DECODERS = {
    "int8": ("_scale", int8),
    "block-fp8": ("_scale_inv", block_fp8),
    "compressed-tensors": ("_packed", packed_int4),
    "bitsandbytes": (".absmax", nf4),
    "gpt-oss": ("_blocks", mxfp4),
    "gptq": ("qweight", gptq),
    "gptq-act-order": ("qweight", gptq),
    "awq": ("qweight", awq),
}


def with_torch(layout, source, out, threads):
    import torch
    from safetensors.torch import load_file, save_file

    torch.set_num_threads(threads)
    ending, decode = DECODERS[layout]
    for shard in sorted(source.glob("*.safetensors")) if source.is_dir() else [source]:
        tensors = load_file(shard)
        names = [name.removesuffix(ending) for name in tensors if name.endswith(ending)]
        save_file({name: decode(tensors, name).contiguous() for name in names}, out / shard.name)


def with_gguf(source, out):
    import gguf
    from safetensors.numpy import save_file

    tensors = gguf.GGUFReader(source).tensors
    decoded = {t.name: gguf.dequantize(t.data, t.tensor_type).astype("float16") for t in tensors}
    save_file(decoded, out / "model.safetensors")


if __name__ == "__main__":
    layout, source, out, threads = sys.argv[1:]
    if layout == "gguf":
        with_gguf(source, Path(out))
    else:
        with_torch(layout, Path(source), Path(out), int(threads))
