"""LoRA adapters as peft saves them, made without it, and their merge in float64."""

import numpy as np

from tests.support.helpers import write_safetensors
from tests.support.small_checkpoints import write_json

PREFIX = "base_model.model."


def lora_factors(shapes, rank=4, endings=("q_proj.weight", "down_proj.weight"), size=0.1):
    """An adapter's tensors, by their names less `PREFIX`, for those weights with the `endings`."""
    random, tensors = np.random.default_rng(1), {}
    for name, shape in shapes.items():
        if name.endswith(endings):
            module = name.removesuffix(".weight")
            for part, own in (("A", (rank, shape[1])), ("B", (shape[0], rank))):
                values = random.standard_normal(own, np.float32) * size
                tensors[f"{module}.lora_{part}.weight"] = values
    return tensors


def write_adapter(folder, tensors, **config):
    named = {PREFIX + name: array for name, array in tensors.items()}
    write_safetensors(folder / "adapter_model.safetensors", named)
    usual = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "base_model_name_or_path": "org/base"}
    write_json(folder / "adapter_config.json", usual | config)
    return folder


def merged_exactly(weights, factors, scale=2.0):
    merged = {name: array.astype(np.float64) for name, array in weights.items()}
    for name, a in factors.items():
        if name.endswith(".lora_A.weight"):
            b = factors[name.replace("lora_A", "lora_B")]
            merged[name.replace(".lora_A", "")] += scale * b.astype(np.float64) @ a
    return merged


def assert_within_one_rounding(actual, expected):
    """`expected` is exact. Float32's own rounding of the terms of a sum is allowed for too."""
    assert actual.keys() == expected.keys()
    for name, array in actual.items():
        exact = np.asarray(expected[name], np.float64)
        half_step = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-24}[
            array.dtype.name
        ]
        allowed = half_step * np.abs(exact) + 2.0**-21 * np.abs(exact).max()
        assert array.shape == exact.shape, name
        assert (np.abs(array.astype(np.float64) - exact) <= allowed).all(), name
