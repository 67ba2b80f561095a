"""The rows of the benchmark for very many tensors, and for a cluster."""

import atexit
import sys
from functools import cache, partial
from importlib.util import find_spec

import numpy as np

from benchmarks.on_disk import ours, process
from tests.support.dask_cluster import Cluster
from tests.support.helpers import QTOOL
from tests.support.small_checkpoints import shard_name, write_json, write_sparse


def many_tensors(data):
    from safetensors.numpy import save_file

    values = np.random.default_rng(0).standard_normal((100_000, 8, 32), np.float32)
    values = values if data.width == 4096 else values[:500]
    tensors = {f"layers.{n // 500}.experts.{n % 500}.weight": x for n, x in enumerate(values)}
    source = data.made("many.safetensors", lambda path: save_file(tensors, path))
    script = (
        "import sys, safetensors.numpy as s; s.save_file(s.load_file(sys.argv[1]), sys.argv[2])"
    )
    peer = process(data, sys.executable, "-c", script, source, data.out / "copy")
    job = ours(data, "quantize", source, data.out / "q.safetensors")
    return job | {"`safetensors.numpy` loading and saving": peer}


@cache
def started(data, name, workers):
    cluster = Cluster(data.folder / name)
    atexit.register(cluster.__exit__)
    as_a_nanny_would = "env", "MALLOC_TRIM_THRESHOLD_=65536"
    return "--cluster", cluster.add_workers(workers, wrapper=as_a_nanny_would).address


def two_workers(name, data):
    """Both searches for scales are bound by the CPU. Each worker has one thread."""
    if not (find_spec("distributed") and find_spec("gguf")):
        return None
    if name == "fp8":
        job = [data.floats(), f"{data.out}/q/", "--method", "mse"]
        shard_bytes = data.float_bytes() // 40
    else:
        job = [data.gguf(), data.out / "q.gguf"]
        shard_bytes = data.size // 100
    job = [*QTOOL, "quantize", *job, "-q", "--type", name, "--max-shard-size", shard_bytes]
    return {
        "qtool": process(data, *job, *started(data, "two", 2)),
        "one worker": process(data, *job, *started(data, "one", 1)),
    }


def write_mixture(folder, shards=160, tensors=90_000):
    """Zeros that take no disk, in tensors too large to be encoded in stacks."""
    folder.mkdir()
    homes = {
        f"model.layers.{n // 1500}.mlp.experts.{n % 1500}.weight": shard_name(
            n * shards // tensors + 1, shards
        )
        for n in range(tensors)
    }
    entries = {shard: {} for shard in homes.values()}
    for name, shard in homes.items():
        entries[shard][name] = ("BF16", [72, 256])
    for shard, own in entries.items():
        write_sparse(folder / shard, own)
    write_json(folder / "model.safetensors.index.json", {"weight_map": homes})


def planning(data):
    """The client's whole cost, and how much of that is the plan."""
    if not find_spec("distributed"):
        return None
    job = [*QTOOL, "quantize", data.made("mixture", write_mixture), f"{data.out}/q/", "-q"]
    return {
        "qtool": process(data, *job, "--dry-run"),
        "the client of two workers": process(data, *job, *started(data, "two", 2)),
    }


ROWS = {
    "quantize 100,000 small tensors": (3, many_tensors),
    "cluster, two workers, IQ4_XS": (0.59, partial(two_workers, "IQ4_XS")),
    "cluster, two workers, FP8 by mse": (0.59, partial(two_workers, "fp8")),
    "cluster, planning 160 shards of 90,000 tensors": (None, planning),
}
