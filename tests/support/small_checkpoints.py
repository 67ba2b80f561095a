"""Small checkpoints made without qtool, and ways to see what a command left on the disk."""

import io
import json
import math
import zipfile

import ml_dtypes
import numpy as np

from tests.support.helpers import needs_posix, write_safetensors

INDEX = "model.safetensors.index.json"
FP8_CONFIG = {"quant_method": "fp8", "weight_block_size": [4, 4]}


def shard_name(number, count):
    return f"model-{number:05}-of-{count:05}.safetensors"


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def write_folder(folder, shards, config=None, index=True):
    """A model folder with one shard for each mapping of arrays."""
    weight_map = {}
    for number, arrays in enumerate(shards, 1):
        write_safetensors(folder / shard_name(number, len(shards)), arrays)
        weight_map |= dict.fromkeys(arrays, shard_name(number, len(shards)))
    if index:
        total = sum(array.nbytes for arrays in shards for array in arrays.values())
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
    if config:
        write_json(folder / "config.json", config)
    return folder


def fp8_model(folder, index=True):
    """Three shards in which each weight's scale lies in the next. Returns the real values."""
    rng = np.random.default_rng(0)
    shards, real = [{}, {}, {}], {}
    for layer in range(3):
        name = f"layers.{layer}.mlp.weight"
        codes = rng.normal(size=(8, 8)).astype(ml_dtypes.float8_e4m3fn)
        scale = rng.uniform(0.5, 2, (2, 2)).astype(np.float32)
        shards[layer][name] = codes
        shards[(layer + 1) % 3][f"{name}_scale_inv"] = scale
        real[name] = codes.astype(np.float32) * scale.repeat(4, 0).repeat(4, 1)
    shards[0]["norm.weight"] = real["norm.weight"] = np.ones(8, np.float32)
    config = {"model_type": "toy", "torch_dtype": "float32", "quantization_config": FP8_CONFIG}
    write_folder(folder, shards, config, index)
    (folder / "tokenizer.json").write_text("{}")
    return real


def float_model(folder, count=3, shape=(8, 32)):
    rng = np.random.default_rng(1)
    shards = [{f"w{n}": rng.normal(size=shape).astype(np.float32)} for n in range(count)]
    return write_folder(folder, shards)


def write_sparse(path, entries, patches=()):
    """A safetensors file of zeros that takes no disk. `entries` maps names to (dtype, shape).

    `patches` are (offset in the data, bytes). Returns the path.
    """
    header, end = {}, 0
    for name, (dtype, shape) in entries.items():
        width = {"F32": 4, "I32": 4, "F16": 2, "BF16": 2}.get(dtype, 1)
        span = [end, end := end + width * math.prod(shape)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": span}
    needs_posix("sparse files")  # Windows would write every zero
    head = safetensors_bytes(header)
    with open(path, "wb") as file:
        file.write(head)
        file.truncate(len(head) + end)
        for offset, data in patches:
            file.seek(len(head) + offset)
            file.write(data)
    return path


def safetensors_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def npy_bytes(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def zip_bytes(members, compression=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, compression)
    return stream.getvalue()


def snapshot(folder):
    """Everything under a folder, hidden or not: the bytes of files, and None for folders."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
        for path in sorted(folder.rglob("*"))
    }
