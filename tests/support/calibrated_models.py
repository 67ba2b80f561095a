"""Small models with statistics for them, written from the manual's description of the format."""

import json

import numpy as np

from tests.support.helpers import ROOT, write_safetensors

FIXTURE = ROOT / "tests" / "fixtures" / "statistics-1"
WIDTH, INNER = 64, 288
LAYER = {
    **{f"self_attn.{part}_proj": (WIDTH, WIDTH) for part in "qkvo"},
    "mlp.gate_proj": (INNER, WIDTH),
    "mlp.up_proj": (INNER, WIDTH),
    "mlp.down_proj": (WIDTH, INNER),
}
EMBEDDING = "model.embed_tokens.weight"


def weight(layer, module):
    return f"model.layers.{layer}.{module}.weight"


def llama(folder, seed=0, layers=2, modules=LAYER):
    """A folder of random weights, which are also returned."""
    rng = np.random.default_rng(seed)
    shapes = {EMBEDDING: (288, WIDTH), "model.norm.weight": (WIDTH,)}
    shapes |= {weight(n, module): own for n in range(layers) for module, own in modules.items()}
    weights = {name: rng.normal(0, 0.05, shape).astype("f2") for name, shape in shapes.items()}
    write_safetensors(folder / "model.safetensors", weights)
    config = {"model_type": "llama", "dtype": "float16", "num_attention_heads": 2}
    (folder / "config.json").write_text(json.dumps(config))
    return weights


def second_moments(inputs, seed=0):
    """Of inputs that differ in size, and that a few directions explain for the most part."""
    rng = np.random.default_rng(seed)
    basis = rng.normal(size=(inputs, 8))
    sizes = np.exp(rng.normal(0, 0.5, inputs))
    return (basis @ basis.T + np.eye(inputs)) * np.outer(sizes, sizes)


def write_statistics(path, weights, importance=None, arrays=None, **header):
    """`importance` scales some tensors' sensitivity; `arrays` and `header` replace entries."""
    stored, entries = {}, {}
    for name, matrix in weights.items():
        if matrix.ndim == 2:
            moments = second_moments(matrix.shape[1])
            roots = np.sqrt(moments.diagonal())
            ratios = moments / np.outer(roots, roots)
            spans = [ratios[at : at + 256, at : at + 256] for at in range(0, len(ratios), 256)]
            upper = [span[np.triu_indices(len(span), 1)] for span in spans]
            stored[f"{name}.moments"] = moments.diagonal().astype("f4")
            stored[f"{name}.sensitivity"] = np.full(
                len(matrix), (importance or {}).get(name, 1) * 1e-4, "f4"
            )
            stored[f"{name}.correlations"] = np.concatenate(upper).astype("f2")
            entries[name] = {"correlations": f"{name}.correlations"}
            entries[name]["sample"] = matrix[0, :64].tolist()
    document = {"version": 1, "tensors": entries} | header
    metadata = {"qtool.statistics": json.dumps(document)}
    return write_safetensors(path, stored | (arrays or {}), metadata)


def damped(moments):
    """As the manual says of statistics that have only spans."""
    squares = moments.diagonal()
    added = (squares + 2 * np.minimum(squares, 30 * np.median(squares)).mean()) / 9
    return (moments + np.diag(added)) * squares.sum() / (squares + added).sum()


def cost(original, decoded):
    """Half the sum of `e H e` over the rows, within spans, at a sensitivity of 1."""
    errors = np.asarray(decoded, float) - original
    span = np.arange(errors.shape[1]) // 256
    moments = damped(second_moments(errors.shape[1]) * (span == span[:, None]))
    return np.einsum("ri,ri->", errors @ moments, errors) / 2


def write_legacy_imatrix(path, means, calls=3):
    def word(number):
        return number.to_bytes(4, "little")

    entries = (
        word(len(name)) + name.encode() + word(calls) + word(own.size) + (own * calls).tobytes()
        for name, own in means.items()
    )
    path.write_bytes(word(len(means)) + b"".join(entries) + word(calls) + word(0))
    return path
