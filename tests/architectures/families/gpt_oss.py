"""gpt-oss, with its experts in MXFP4 as published."""

import numpy as np

from tests.architectures.case import ABSENT, TINY, Case, Release
from tests.architectures.settings import ROPES, USUAL, layer_types, old_rope
from tests.support.model_folders import edit_json, edit_tensors

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
CONFIG = TINY | old_rope(YARN | {"beta_fast": 32.0, "beta_slow": 1.0})
CONFIG |= {"head_dim": 32, "sliding_window": 24, "num_local_experts": 4, "num_experts_per_tok": 2}


def with_mxfp4_experts(folder):
    """Random codes, with scales that make some activations reach the clamp."""
    random = np.random.default_rng(0)

    def packed(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            grid = (experts, outputs, inputs // 32)
            lowest = 123 if "gate_up" in name else 120
            tensors[f"{name}_blocks"] = random.integers(0, 256, (*grid, 16), np.uint8)
            tensors[f"{name}_scales"] = random.integers(lowest, lowest + 2, grid, np.uint8)
        return tensors

    edit_tensors(folder, packed)
    floats = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": floats}
    edit_json(folder / "config.json", quantization_config=quantization)


CASES = [
    Case(
        name="gpt-oss",
        architecture="gpt-oss",
        model_class="GptOssForCausalLM",
        config=CONFIG,
        tokenizer="gpt-oss",
        publish=with_mxfp4_experts,
        warnings={"already quantized": "a budget may give the experts another type"},
        draws={
            "rope": ROPES[1::2],
            "window": layer_types(2),
            "heads": USUAL["heads"],
            "biases": USUAL["biases"],
            "tying": USUAL["tying"],
            "activation": [{"swiglu_limit": 2.0}, {"hidden_act": "relu"}],
            "experts": [{"num_local_experts": ABSENT, "num_experts": 3}],
        },
    ),
]

PUBLISHED = {
    "rope_theta": 150000,
    "rope_scaling": YARN | {"factor": 32.0, "original_max_position_embeddings": 4096},
}
PUBLISHED["rope_scaling"] |= {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
SMALLER = {"num_hidden_layers": 24, "num_local_experts": 32}
RELEASES = [
    Release("gpt-oss-20b", "gpt-oss", "gpt_oss", 20_914_757_184, PUBLISHED | SMALLER),
    Release("gpt-oss-120b", "gpt-oss", "gpt_oss", 116_829_156_672, PUBLISHED),
]
