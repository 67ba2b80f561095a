"""Small float models, written without qtool."""

import json

import ml_dtypes
import numpy as np

from tests.support.helpers import write_safetensors

LINEAR = {"self_attn.o_proj": (128, 128), "mlp.up_proj": (256, 128), "mlp.down_proj": (128, 256)}
LLAMA = {
    "model.embed_tokens.weight": (40, 128),
    **{f"model.layers.{n}.{name}.weight": shape for n in (0, 1) for name, shape in LINEAR.items()},
    "model.layers.0.mlp.up_proj.bias": (256,),
    "model.norm.weight": (128,),
}
UP = "model.layers.0.mlp.up_proj"


def decoder(hidden=128, experts=0, **attention):
    """Two layers with all the projections that vLLM fuses. `attention` has the rows of its own."""
    attention = attention or dict.fromkeys(("q_proj", "k_proj", "v_proj"), hidden)
    linear = {f"self_attn.{name}": rows for name, rows in (attention | {"o_proj": hidden}).items()}
    for mlp in [f"mlp.experts.{n}" for n in range(experts)] or ["mlp"]:
        linear |= {f"{mlp}.{name}_proj": hidden for name in ("gate", "up", "down")}
    linear |= {"mlp.gate": experts} if experts else {}
    return {"model.embed_tokens.weight": (40, hidden)} | {
        f"model.layers.{n}.{name}.weight": (rows, hidden)
        for n in (0, 1)
        for name, rows in linear.items()
    }


def random_tensors(shapes, dtype="bfloat16"):
    rng, dtype = np.random.default_rng(0), getattr(ml_dtypes, dtype, dtype)
    return {name: rng.normal(0.01, 0.05, shape).astype(dtype) for name, shape in shapes.items()}


def model_folder(folder, shapes=LLAMA, dtype="bfloat16", **config):
    write_safetensors(folder / "model.safetensors", random_tensors(shapes, dtype))
    config = {"model_type": "llama", "dtype": dtype} | config
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())
