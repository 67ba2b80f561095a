"""Make the sample files. Run from the repository's root: python samples/make.py"""

from pathlib import Path

import ml_dtypes
import numpy as np

import qtool

HERE = Path(__file__).parent
WIDTH, INNER, VOCABULARY = 64, 128, 96


def float_model():
    """Random bfloat16 weights under the names of a two-layer transformer."""
    rng = np.random.default_rng(0)

    def matrix(rows, columns):
        return rng.normal(0, 0.05, (rows, columns)) * rng.lognormal(0, 0.3, (rows, 1))

    tensors = {"embed.weight": matrix(VOCABULARY, WIDTH)}
    for layer in range(2):
        tensors |= {
            f"layers.{layer}.norm.weight": rng.normal(1, 0.1, WIDTH),
            f"layers.{layer}.attn.q_proj.weight": matrix(WIDTH, WIDTH),
            f"layers.{layer}.mlp.up_proj.weight": matrix(INNER, WIDTH),
            f"layers.{layer}.mlp.down_proj.weight": matrix(WIDTH, INNER),
        }
    return {name: array.astype(ml_dtypes.bfloat16) for name, array in tensors.items()}


def with_faults(tensors):
    """Three mistakes that converters make."""
    faults = {
        "layers.0.attn.q_proj.weight": lambda q: (q.codes.T, q.scale.T, 0),
        "layers.1.mlp.up_proj.weight": lambda q: (q.codes, q.scale * 127, 0),
        "layers.1.mlp.down_proj.weight": lambda q: (q.codes, q.scale, 1),
    }
    for name, fault in faults.items():
        codes, scale, zero_point = fault(tensors[name])
        tensors[name] = qtool.QTensor(codes, "int8", scale, zero_point)
    return tensors


def main():
    qtool.save(HERE / "float.safetensors", float_model())
    qtool.files.quantize(HERE / "float.safetensors", HERE / "int8.safetensors")
    with qtool.load(HERE / "int8.safetensors") as tensors:
        qtool.save(HERE / "broken.safetensors", with_faults(dict(tensors)))
    np.save(HERE / "codes.npy", np.array([[0, 64, 127, 128], [129, 160, 192, 255]], np.uint8))


if __name__ == "__main__":
    main()
