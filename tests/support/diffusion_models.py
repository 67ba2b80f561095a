"""Tiny diffusion models under the names of their single-file releases, made without torch."""

import ml_dtypes
import numpy as np

WIDTH = 256
PREFIX = "model.diffusion_model."


def linear(name, rows, columns=WIDTH):
    return {f"{name}.weight": (rows, columns), f"{name}.bias": (rows,)}


FLUX = {
    **linear("img_in", WIDTH, 64),
    **linear("time_in.in_layer", WIDTH),
    **linear("double_blocks.0.img_attn.qkv", 48),
    **linear("double_blocks.0.img_attn.proj", 16),
    "double_blocks.0.img_attn.norm.key_norm.scale": (128,),
    **linear("single_blocks.0.linear2", 16, 320),
    **linear("final_layer.linear", 64),
}
WAN = {
    "patch_embedding.weight": (WIDTH, 4, 1, 2, 2),
    **linear("text_embedding.2", WIDTH),
    **{f"blocks.{n}.self_attn.v.weight": (8, WIDTH) for n in (0, 1, 10, 2, 3)},
    "blocks.0.self_attn.norm_q.weight": (WIDTH,),
    "blocks.0.modulation": (1, 6, WIDTH),
    **linear("blocks.0.ffn.0", 16),
    **linear("blocks.0.ffn.2", 16),
    "head.modulation": (1, 2, WIDTH),
}
SDXL = {
    **linear("label_emb.0.0", 16),
    "input_blocks.0.0.weight": (32, 4, 3, 3),
    "input_blocks.1.0.in_layers.2.weight": (32, 32, 3, 3),
    "middle_block.1.transformer_blocks.0.attn2.to_k.weight": (16, WIDTH),
    "out.2.weight": (4, 32, 3, 3),
}
#: What a full checkpoint has beside the diffusion model.
OTHER_MODELS = {
    "vae.decoder.conv_in.weight": (8, 4, 3, 3),
    "text_encoders.t5xxl.transformer.shared.weight": (16, WIDTH),
}


def random_weights(shapes, dtype=ml_dtypes.bfloat16, prefix=""):
    """Values of the size that keeps a layer's output as large as its input."""
    generator, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        values = generator.standard_normal(shape, np.float32)
        if len(shape) > 1 and name.endswith(".weight"):
            values /= np.sqrt(np.prod(shape[1:]))
        else:
            is_norm = len(shape) == 1 and not name.endswith(".bias")
            values = values * 0.1 + is_norm
        weights[prefix + name] = values.astype(dtype)
    return weights


def as_comfyui_loads(path):
    """The architecture, and each tensor's type and shape, by the rules of ComfyUI-GGUF's loader."""
    import gguf

    reader = gguf.GGUFReader(path)
    has_prefix = any(tensor.name.startswith(PREFIX) for tensor in reader.tensors)
    tensors = {}
    for tensor in reader.tensors:
        if tensor.name.startswith(PREFIX) or not has_prefix:
            true_shape = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
            shape = true_shape.contents() if true_shape else tensor.shape.tolist()[::-1]
            tensors[tensor.name.removeprefix(PREFIX)] = tensor.tensor_type.name, tuple(shape)
    return reader.get_field("general.architecture").contents(), tensors
