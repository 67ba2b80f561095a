"""False alarms and missed faults on trained weights.

python -m tests.comparison.survey --help
"""

import argparse
from collections import Counter
from functools import cache
from itertools import product

import numpy as np

import qtool
from qtool.commands.compare import compare
from qtool.models.kinds import kind_of, layer_of
from tests.support.gptq import compensated, layer_inputs
from tests.support.helpers import read_safetensors
from tests.support.hub import download
from tests.support.partial_faults import PARTS
from tests.support.plain_quantization import causes, checkpoint, compared, messages, quantized
from tests.support.whole_faults import FAULTS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FINE_TUNED = (
    ("HuggingFaceTB/SmolLM2-135M", MODEL),
    (
        "distilbert/distilbert-base-uncased",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ),
)

_BLOCKS = ({"per_tensor": True}, {"axis": 0}, {"axis": -1}, {"group_size": 32})
_INTEGERS = ("int2", "uint2", "int3", "int4", "uint4", "int6", "int8", "uint8", "int16")
_FLOATS = ("fp8", "float8_e5m2", "float4_e2m1fn", "nf4", "mxfp4", "mxfp8", "nvfp4")
_METHODS = ("minmax", "mse")
HONEST = [
    *(
        {"type": name, "method": method, **blocks}
        for name, method, blocks in product(_INTEGERS, _METHODS, _BLOCKS)
    ),
    *(
        {"type": name, "method": method, "rounding": "to_zero", **blocks}
        for name, method, blocks in product(("int2", "int4", "uint4", "int8"), _METHODS, _BLOCKS)
    ),
    *({"type": name} for name in _FLOATS),
]
SCHEMES = [(8, (1, 0), True), (4, (1, 64), False)]
FORMS = ("codes", "bfloat16")


def weights_of(model, rows=None):
    """The model's floats, less its masks and tables, with embeddings cut to their first rows."""
    return {
        name: (w if layer_of(name) is not None else w[:2048])[:rows].astype(np.float32)
        for name, w in read_safetensors(download(model) / "model.safetensors").items()
        if 1 <= w.ndim <= 2 and "inv_freq" not in name
    }


def layers(tensors, *numbers):
    """Those layers, and what lies outside any."""
    return {name: w for name, w in tensors.items() if layer_of(name) in (None, *numbers)}


def depths(tensors):
    """The first layer, one in the middle and the last."""
    last = max(layer_of(name) or 0 for name in tensors)
    return 0, last * 2 // 5, last


def quiet(label, a, b):
    return ((label, entry, [], "") for entry in qtool.compare(a, b).tensors)


def honest(tensors, settings):
    """Each tensor under each setting, as codes and decoded to bfloat16."""
    for options in settings:
        coded = {name: qtool.quantize(w, **options) for name, w in tensors.items()}
        decoded = {name: qtool.dequantize(q, dtype="bfloat16") for name, q in coded.items()}
        yield from quiet((options, "codes"), tensors, coded)
        yield from quiet((options, "decoded"), tensors, decoded)


def feedback(inputs):
    """GPTQ, with the moments of the model's own inputs."""
    for name, (w, x) in inputs.items():
        moments = x.T.astype(np.float64) @ x
        for bits, by_size in product((2, 3, 4, 8), (False, True)):
            q = compensated(w, moments, bits, by_size=by_size)
            for form in FORMS:
                yield (name, bits, by_size, form), compared(w, q.stored_as(form)), [], ""


def activations(inputs):
    """A layer's outputs, against those that its rounded weight or its rounded inputs give."""
    for (name, (w, x)), how in product(inputs.items(), SCHEMES):
        y = x[:256] @ w.T
        yield (name, how, "weight"), compared(y, x[:256] @ quantized(w, *how).values.T), [], ""
        yield (name, how, "inputs"), compared(y, quantized(x[:256], *how).values @ w.T), [], ""


def dumps(inputs):
    """A layer's outputs in 8 bits, a step off here and there; then a few columns 100 steps off."""
    random = np.random.default_rng(0)
    for (name, (w, x)), form in product(inputs.items(), FORMS):
        y = x[64:128] @ w.T
        q = quantized(y, 8, (0, 0), signed=False)
        near = (q.codes + random.choice([-1, 0, 0, 0, 1], y.shape)).clip(0, 255)
        start, far = int(random.integers(y.shape[1] - 3)), near.copy()
        far[:, start : start + 3] += np.where(far[:, start : start + 3] < 156, 100, -100)
        for a in (y, q.stored_as(form)):
            yield (name, form), compared(a, q.but(codes=near).stored_as(form)), [], ""
            entry = compared(a, q.but(codes=far).stored_as(form))
            yield (name, form), entry, causes(entry) or ["any"], f"columns {start}:{start + 3}"


def fine_tuned():
    for pair in FINE_TUNED:
        for a, b in (pair, pair[::-1]):
            yield from (c for c in quiet(a, download(a), download(b)) if c[1].sqnr_db is not None)


def files(model, paths):
    """Files that were quantized from the model by other means, such as with an imatrix."""
    for path in paths:
        yield from quiet(path, download(model), path)


def matrices(tensors, *numbers):
    return {n: w for n, w in tensors.items() if w.ndim == 2 and layer_of(n) in numbers}


def whole_faults(tensors):
    """Each fault of scale, offset or order, in each attention matrix."""
    for (name, w), how in product(tensors.items(), SCHEMES):
        q = quantized(w, *how)
        for (fault, (cause, inject)), form in product(FAULTS.items(), FORMS):
            if ("attn" in name or "attention" in name) and (faulty := inject(q)):
                yield (name, fault, how, form), compared(w, faulty.stored_as(form)), [cause], ""


def part_faults(tensors, numbers):
    """Each fault in a part, in each matrix. Foreign values are those of the third layer."""
    random = np.random.default_rng(0)
    others = {kind_of(name): w for name, w in matrices(tensors, 2).items()}
    for (name, w), (fault, inject) in product(matrices(tensors, *numbers).items(), PARTS.items()):
        faulty, cause, place = inject(w, others[kind_of(name)], random)
        for how in SCHEMES:
            q = quantized(faulty, *how)
            for form in FORMS:
                yield (name, fault, how, form), compared(w, q.stored_as(form)), [cause], place


def exchanges(tensors):
    """Each tensor of some layers changes places with the next one of its shape."""
    names = [name for name in tensors if layer_of(name) in (0, 1, 2)]
    for at, name in enumerate(names):
        other = next((n for n in names[at + 1 :] if tensors[n].shape == tensors[name].shape), None)
        for how, form in product(SCHEMES, FORMS) if other else ():
            b = {
                here: quantized(w, *how).stored_as(form) if (w := tensors[there]).ndim > 1 else w
                for here, there in ((name, other), (other, name))
            }
            result = compare(checkpoint(tensors), checkpoint(b), include=[*b])
            for entry in result.tensors:
                match = f"'{other if entry.name == name else name}'"
                yield (how, form), entry, ["wrong_tensor"], match


def mistakes(cases):
    """The number of cases, and a line for each that was answered wrongly, by kind of mistake."""
    count, found = 0, []
    for label, entry, wanted, place in cases:
        count += 1
        if causes(entry) != wanted:
            kind = "false alarm" if not wanted else "missed" if entry.ok else "misnamed"
        elif place not in messages(entry):
            kind = "misplaced"
        else:
            continue
        found.append((kind, f"{label} {entry.name}, {wanted} {place}: {messages(entry)}"))
    return count, found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a causal language model on the Hub")
    parser.add_argument("--only", type=lambda text: text.split(","), help="sections to run")
    parser.add_argument("--every", type=int, default=1, help="of the honest settings, each Nth")
    parser.add_argument("--rows", type=int, help="cut each matrix to its first rows, for speed")
    parser.add_argument("paths", nargs="*", help="healthy files quantized from the model")
    options = parser.parse_args()
    tensors = weights_of(options.model, options.rows)
    numbers = depths(tensors)

    @cache
    def inputs():
        found = layer_inputs(download(options.model), lambda name: layer_of(name) in numbers)
        return {name: (w[: options.rows], x) for name, (w, x) in found.items()}

    sections = {
        "parts": lambda: part_faults(tensors, numbers),
        "exchanges": lambda: exchanges(tensors),
        "dumps": lambda: dumps(inputs()),
        "faults": lambda: whole_faults(matrices(tensors, numbers[0], numbers[-1])),
        "activations": lambda: activations(inputs()),
        "feedback": lambda: feedback(inputs()),
        "honest": lambda: honest(layers(tensors, *numbers), HONEST[:: options.every]),
        "fine-tuned": fine_tuned,
        "files": lambda: files(options.model, options.paths),
    }
    for title in options.only or sections:
        count, found = mistakes(sections[title]())
        for kind, line in found:
            print(f"  {kind}: {line}")
        tally = ", ".join(f"{n} {kind}" for kind, n in Counter(k for k, _ in found).items())
        print(f"{title}: {count:,} cases, {tally or 'none wrong'}", flush=True)


if __name__ == "__main__":
    main()
