"""Write samples/device: a tiny int8 model, its float activations, and a faulty device's dumps.

Run as `python samples/make_device.py [FOLDER]`; it needs the `tflite` extra. The weights are random
and the device is simulated. Its fault: conv3 shifts its accumulators right by one bit too many.
"""

import json
import sys
from pathlib import Path

import numpy as np
from tflite_builder import Operator, Subgraph, Tensor, build

CHANNELS = (3, 8, 8, 6, 4)
SIZE = 12
FAULTY = "conv3"
VALID_PADDING, RELU = 1, 1


def convolve(x, weight, bias):
    """NHWC by OHWI, 3 by 3, with no padding."""
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(1, 2))
    return np.einsum("nhwcij,oijc->nhwo", windows, weight) + bias


def activation(name, values):
    """An int8 tensor whose range covers the values, with a little to spare."""
    low, high = min(values.min(), 0), max(values.max(), 0)
    scale = np.float32(f"{(high - low) / 250:.3g}")
    return Tensor(name, "INT8", values.shape, scale=scale, zero_point=round(-128 - low / scale))


def encode(quotients, zero_point):
    rounded = np.sign(quotients) * np.floor(np.abs(quotients) + 0.5)
    return np.clip(rounded + zero_point, -128, 127).astype(np.int8)


def main(folder):
    random = np.random.RandomState(7)
    for inner in ("reference", "dumps"):
        (folder / inner).mkdir(parents=True, exist_ok=True)
    real = random.uniform(-1, 1, (1, SIZE, SIZE, CHANNELS[0])).astype(np.float32)
    np.save(folder / "input.npy", real)
    tensors, operators, params = [activation("input", real)], [], {}
    codes = encode(real / tensors[0].scale, tensors[0].zero_point)

    for layer in range(1, len(CHANNELS)):
        name, source, is_last = f"conv{layer}", tensors[-1], layer == len(CHANNELS) - 1
        shape = (CHANNELS[layer], 3, 3, CHANNELS[layer - 1])
        weight = random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape)
        bias = random.normal(0, 0.1, shape[0])
        real = convolve(real, weight, bias)
        real = real if is_last else np.maximum(real, 0)
        result = activation(name, real)
        np.save(folder / "reference" / f"{name}.npy", real.transpose(0, 3, 1, 2).astype("f4", "C"))

        scale = (np.abs(weight).max((1, 2, 3)) / 127).astype(np.float32)
        weight = encode(weight / scale[:, None, None, None], 0)
        bias_scale, zeros = scale * source.scale, [0] * len(scale)
        bias = np.rint(bias / bias_scale).astype("<i4")
        sums = convolve(codes.astype(np.int64) - source.zero_point, weight, bias)
        sums = sums >> 1 if name == FAULTY else sums
        codes = encode(sums * (bias_scale / np.float64(result.scale)), result.zero_point)
        (folder / "dumps" / f"{name}.raw").write_bytes(codes.tobytes())

        at = len(tensors)
        options = {"Padding": VALID_PADDING, "StrideW": 1, "StrideH": 1}
        options["FusedActivationFunction"] = 0 if is_last else RELU
        operators += [
            Operator("CONV_2D", [at - 1, at, at + 1], [at + 2], ("Conv2DOptions", options))
        ]
        tensors += [
            Tensor(f"{name}/weight", "INT8", shape, weight.tobytes(), scale, zeros),
            Tensor(f"{name}/bias", "INT32", bias.shape, bias.tobytes(), bias_scale, zeros),
            result,
        ]
        params[name] = {
            "type": "int8",
            "shape": result.shape,
            "scale": float(str(result.scale)),
            "zero_point": result.zero_point,
            "permute": (0, 3, 1, 2),
        }

    model = build(Subgraph(tensors, operators, [0], [len(tensors) - 1]))
    (folder / "model.tflite").write_bytes(model)
    lines = [f'  "{name}": {json.dumps(facts)}' for name, facts in params.items()]
    (folder / "params.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent / "device")
