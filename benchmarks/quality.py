"""What each type and method costs a real model, beside llama.cpp's Q4_0 and Q8_0.

    python -m benchmarks.quality [--tokens N] [GLOB ...]

The linear layers of SmolLM2-135M-Instruct are quantized and decoded again, and the model runs in
float32 on passages of Python's language reference. KL is the mean divergence of its predictions
from the float model's. The exit status is 1 if a default method does worse there than `minmax`.
"""

import argparse
import math
import sys
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import gguf
import numpy as np

import qtool

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGE = 256
#: The types whose default method is `mse`.
SEARCHED = ("int6", "int5", "int4", "uint4", "int3", "uint3")


def through_gguf(type, weight):
    """The values that come back, and the bytes that held them."""
    blocks = gguf.quantize(weight, gguf.GGMLQuantizationType[type])
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[type]), blocks.nbytes


def through_qtool(type, weight, **options):
    q = qtool.quantize(weight, type, threads=1, **options)
    with TemporaryDirectory() as folder:
        qtool.save(path := Path(folder, "weight.safetensors"), {"weight": q})
        nbytes = qtool.files.inspect(path).tensors[0].bytes
    return qtool.dequantize(q, "float32", threads=1), nbytes


ROWS = {
    "Q8_0": partial(through_gguf, "Q8_0"),
    "int8": partial(through_qtool, "int8"),
    "int8 groups of 32": partial(through_qtool, "int8", group_size=32, scale_dtype="float16"),
    "fp8": partial(through_qtool, "fp8"),
    "Q4_0": partial(through_gguf, "Q4_0"),
    **{
        f"{type} {method}": partial(through_qtool, type, method=method)
        for type in SEARCHED
        for method in ("mse", "minmax")
    },
    **{type: partial(through_qtool, type) for type in ("nf4", "nvfp4", "mxfp4")},
}


def encoded(weights, codec):
    """The decoded weights, their SQNR in dB, and their bits per value."""
    decoded, signal, noise, nbytes = {}, 0.0, 0.0, 0
    for name, weight in weights.items():
        decoded[name], size = codec(weight)
        signal += np.square(weight).sum(dtype=np.float64)
        noise += np.square(decoded[name] - weight).sum(dtype=np.float64)
        nbytes += size
    values = sum(weight.size for weight in weights.values())
    return decoded, 10 * math.log10(signal / noise), 8 * nbytes / values


def passages(tokenizer, tokens):
    """The openings of topics from all over the reference, with its line breaks taken out."""
    texts = (" ".join(text.split()) for _, text in sorted(topics.items()))
    long = [text for text in dict.fromkeys(texts) if len(text) > 8 * PASSAGE]
    chosen = np.unique(np.linspace(0, len(long) - 1, max(1, tokens // PASSAGE), dtype=int))
    return [
        tokenizer(long[i], truncation=True, max_length=PASSAGE, return_tensors="pt").input_ids
        for i in chosen
    ]


def measure(rows, tokens):
    """For each row: its name, bits per value, SQNR, KL and how often the top token is the same."""
    import torch
    import transformers

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    inputs = passages(transformers.AutoTokenizer.from_pretrained(MODEL), tokens)
    layers = {n: p for n, p in model.named_parameters() if n.endswith("_proj.weight")}
    weights = {name: parameter.detach().numpy().copy() for name, parameter in layers.items()}

    def predictions():
        return (model(ids, use_cache=False).logits[0].log_softmax(-1) for ids in inputs)

    expected = list(predictions())
    for name, codec in rows.items():
        decoded, sqnr, bits = encoded(weights, codec)
        for layer, parameter in layers.items():
            parameter.copy_(torch.from_numpy(decoded[layer]))
        scores = [
            ((p.exp() * (p - q)).sum(-1).mean(), (p.argmax(-1) == q.argmax(-1)).double().mean())
            for p, q in zip(expected, predictions(), strict=True)
        ]
        yield name, bits, sqnr, *np.mean(scores, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=3072)
    parser.add_argument("globs", nargs="*", default=["*"], help="the rows to measure")
    arguments = parser.parse_args()
    rows = {n: f for n, f in ROWS.items() if any(fnmatchcase(n, g) for g in arguments.globs)}
    print("| Type | Bits | SQNR, dB | KL | Same top token |\n|---|--:|--:|--:|--:|")
    kl = {}
    for name, bits, sqnr, kl[name], same in measure(rows, arguments.tokens):
        print(f"| {name} | {bits:.2f} | {sqnr:.2f} | {kl[name]:.4f} | {same:.1%} |", flush=True)
    worse = [t for t in SEARCHED if kl.get(f"{t} mse", 0) > kl.get(f"{t} minmax", math.inf)]
    return f"mse has a higher KL than minmax for {', '.join(worse)}" if worse else 0


if __name__ == "__main__":
    sys.exit(main())
