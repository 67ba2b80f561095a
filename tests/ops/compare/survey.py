"""False alarms and missed faults on trained weights: `python -m tests.ops.compare.survey`."""

from itertools import product

import numpy as np

import qtool
from tests.helpers import read_safetensors
from tests.ops.compare.models import causes, compared, quantized
from tests.ops.compare.test_causes import FAULTS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FINE_TUNED = (
    ("HuggingFaceTB/SmolLM2-135M", MODEL),
    (
        "distilbert/distilbert-base-uncased",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ),
)

_BLOCKS = ({"per_tensor": True}, {"axis": 0}, {"group_size": 32})
_INTEGERS = ("int2", "uint2", "int3", "int4", "uint4", "int6", "int8", "uint8", "int16")
_FLOATS = ("fp8", "float8_e5m2", "float4_e2m1fn", "nf4", "mxfp4", "mxfp8", "nvfp4")
HONEST = [
    *(
        {"type": name, "method": method, **blocks}
        for name, method, blocks in product(_INTEGERS, ("minmax", "mse"), _BLOCKS)
    ),
    *(
        {"type": name, "method": "minmax", "rounding": "to_zero", **blocks}
        for name, blocks in product(("int2", "int4", "int8"), _BLOCKS)
    ),
    *({"type": name} for name in _FLOATS),
]


def download(model):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(model, "model.safetensors")


def layers(*numbers):
    """Those layers of the model, its last norm, and the start of its embedding."""
    wanted = ("model.norm", "model.embed", *(f"model.layers.{n}." for n in numbers))
    tensors = read_safetensors(download(MODEL))
    return {n: w[:2048].astype(np.float32) for n, w in tensors.items() if n.startswith(wanted)}


def honest_entries(tensors, settings):
    """Each tensor under each setting, as codes and decoded to bfloat16."""
    for options in settings:
        coded = {name: qtool.quantize(w, **options) for name, w in tensors.items()}
        decoded = {name: qtool.dequantize(q, dtype="bfloat16") for name, q in coded.items()}
        for b in (coded, decoded):
            yield from ((options, entry) for entry in qtool.compare(tensors, b).tensors)


def fine_tuned_entries():
    for pair in FINE_TUNED:
        for a, b in (pair, pair[::-1]):
            entries = qtool.compare(download(a), download(b)).tensors
            yield from ((a, entry) for entry in entries if entry.sqnr_db is not None)


def faulty_entries(tensors):
    """Each fault in each attention matrix, with the cause that it should get."""
    matrices = [w for name, w in tensors.items() if "self_attn" in name]
    for w, how in product(matrices, [(8, (1, 0), True), (4, (1, 64), False)]):
        q = quantized(w, *how)
        for (fault, (cause, inject)), form in product(FAULTS.items(), ("codes", "bfloat16")):
            if faulty := inject(q):
                yield (fault, how, form), compared(w, faulty.stored_as(form)), [cause]


def report(title, cases):
    wrong = [(label, entry) for label, entry, wanted in cases if causes(entry) != wanted]
    for label, entry in wrong:
        print(" ", label, entry.name, [finding.message for finding in entry.findings])
    print(f"{title}: {len(wrong)} wrong of {len(cases):,}", flush=True)


if __name__ == "__main__":
    report("fine-tuned", [(*case, []) for case in fine_tuned_entries()])
    report("faults", list(faulty_entries(layers(0, 29))))
    report("honest", [(*case, []) for case in honest_entries(layers(0, 11, 29), HONEST)])
