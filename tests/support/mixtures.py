"""Changes that make a saved mixture of experts like the published ones."""

import json

import ml_dtypes
import numpy as np

from tests.support.model_folders import edit_json, edit_tensors


def add_draft_layer(folder, like=1):
    """A layer for multi-token prediction after the others, as DeepSeek and GLM store it.

    It is a copy of the layer numbered `like`, but has no hyper-connections.
    """
    config = json.loads((folder / "config.json").read_text())
    layers = config.get("text_config", config)["num_hidden_layers"]
    random = np.random.default_rng(1)

    def extended(tensors):
        model, draft = (f"layers.{number}." for number in (like, layers))
        embedding = next(name for name in tensors if name.endswith("embed_tokens.weight"))
        (vocabulary, width), dtype = tensors[embedding].shape, tensors[embedding].dtype
        copied = [name for name in tensors if model in name and ".hc_" not in name]
        added = {name.replace(model, draft): tensors[name] for name in copied}
        shapes = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (width,))
        shapes |= dict.fromkeys(("embed_tokens", "shared_head.head"), (vocabulary, width))
        for module, shape in (shapes | {"eh_proj": (width, 2 * width)}).items():
            name = embedding.replace("embed_tokens", draft + module)
            added[name] = (random.standard_normal(shape) / 8).astype(dtype)
        return tensors | added

    edit_tensors(folder, extended)


def with_block_fp8(folder, block=16):
    """Store the projections as FP8, with a scale for each square block.

    Scales are powers of two, as transformers would round other products to bfloat16.
    """

    def quantized(tensors):
        matrices = [name for name, tensor in tensors.items() if tensor.ndim == 2]
        for name in [name for name in matrices if "_proj" in name and "visual" not in name]:
            values = tensors[name].astype(np.float32)
            rows, columns = (np.arange(0, length, block) for length in values.shape)
            largest = np.maximum.reduceat(np.abs(values), rows, axis=0)
            scales = 2 ** np.ceil(np.log2(np.maximum.reduceat(largest, columns, axis=1) / 448))
            spread = scales.repeat(block, 0).repeat(block, 1)[: len(values), : values.shape[1]]
            tensors[name] = (values / spread).astype(ml_dtypes.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales
        return tensors

    edit_tensors(folder, quantized)
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [block, block]}
    edit_json(folder / "config.json", quantization_config=quantization)
