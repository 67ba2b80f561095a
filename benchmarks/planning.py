"""The rows of the benchmark that plan a budget for a large mixture of experts.

The model has the shapes of Qwen3-30B-A3B. Its weights are zeros that take no disk, which the
searches take as long over as any other values. Its statistics are random.
"""

import json
from functools import partial
from importlib.util import find_spec

import numpy as np

from benchmarks.on_disk import process
from qtool.arrays import InMemory
from qtool.calibration import statistics
from qtool.models.roles import is_expert, without_expert
from tests.support.helpers import QTOOL
from tests.support.model_folders import config_of, shapes_of
from tests.support.small_checkpoints import shard_name, write_json, write_sparse
from tests.support.tokenizers import save_tokenizer

SHARDS, EMBEDDING = 16, "model.embed_tokens.weight"
SIZES = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
SIZES |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


def config_for(data):
    """Below 1 GiB, `--size` gives a model of two layers."""
    layers = 48 if data.width == 4096 else 2
    return config_of("qwen3_moe", 2048, layers, vocabulary=151_936, dtype="bfloat16", **SIZES)


def write_model(config, folder):
    folder.mkdir()
    save_tokenizer(folder, "qwen2")
    write_json(folder / "config.json", config)
    shapes = shapes_of(config)
    homes = {
        name: shard_name(number * SHARDS // len(shapes) + 1, SHARDS)
        for number, name in enumerate(shapes)
    }
    for shard in set(homes.values()):
        own = {name: ("BF16", shapes[name]) for name, home in homes.items() if home == shard}
        # An embedding that equals the head would be read to its end, and then tied.
        write_sparse(folder / shard, own, patches=[(0, b"\x80\x3c")] if EMBEDDING in own else [])
    write_json(folder / "model.safetensors.index.json", {"weight_map": homes})


def write_statistics(config, path):
    """The arrays that `qtool calibrate` would write for this model."""
    random, arrays, entries = np.random.default_rng(0), {}, {}

    def squares(length):
        return random.lognormal(size=length).astype(np.float32)

    def correlations(length):
        return np.full(statistics.packed_length(length), 0.05, np.float16)

    for name, shape in shapes_of(config).items():
        if len(shape) < 2:
            continue
        (outputs, inputs), entries[name] = shape, {}
        own = {"moments": squares(inputs), "sensitivity": squares(outputs)}
        own["column_squares"] = squares(inputs)
        if "self_attn" in name:
            own["heavy"] = random.standard_normal((16, inputs)).astype(np.float16)
            own["light_moments"] = own["moments"]
        if "q_proj" in name or "k_proj" in name:
            own |= {"row_correlations": correlations(outputs), "row_squares": squares(outputs)}
        arrays |= {f"{name}.{key}": array for key, array in own.items()}
        if is_expert(name) and "down_proj" in name:
            continue
        # Matrices that read the same input share their correlations.
        first = without_expert(name, "0.").replace("up_proj", "gate_proj")
        first = first.replace("k_proj", "q_proj").replace("v_proj", "q_proj")
        keys = "correlations", "directions", "direction_scales"
        entries[name] = {key: f"{first}.{key}" for key in keys}
        if entries[name]["correlations"] not in arrays:
            count = statistics.direction_count(inputs)
            directions = random.integers(-127, 128, (inputs, count), np.int8)
            shared = correlations(inputs), directions, np.full(count, 2e-4, np.float32)
            arrays |= dict(zip(entries[name].values(), shared, strict=True))
    header = json.dumps({"version": statistics.VERSION, "tokens": 16384, "tensors": entries})
    stored = {name: InMemory(array) for name, array in arrays.items()}
    with path.open("wb") as stream:
        statistics.write(statistics.StatisticsFile("", header, stored).laid_out(), stream)


def budget(data, *, gguf, calibrated):
    """CPU time of `--dry-run`, beside the same for one given type."""
    if gguf and not find_spec("gguf"):
        return None
    config = config_for(data)
    model = data.made("30b", partial(write_model, config))
    # The path is given as text, or its 61 GB of zeros would be read into the page cache first.
    job = [*QTOOL, "quantize", str(model), data.out / ("q.gguf" if gguf else "q"), "--dry-run"]
    job += ["--threads", data.threads, "--quiet"]
    job += [] if gguf else ["--layout", "compressed-tensors"]
    if calibrated:
        job += ["--calibration", data.made("30b.statistics", partial(write_statistics, config))]
    return {
        "qtool": process(data, *job, "--max-bits", 8 if data.width < 4096 else 5, cpu_time=True),
        "a given type": process(data, *job, "--type", "Q4_K_M" if gguf else "int4", cpu_time=True),
    }


ROWS = {
    f"a 30B mixture's budget, {layout}{', with statistics' * calibrated}": (
        "30 s",
        partial(budget, gguf=layout == "GGUF", calibrated=calibrated),
    )
    for layout in ("compressed-tensors", "GGUF")
    for calibrated in (False, True)
}
