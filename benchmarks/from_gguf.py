"""The rows of the benchmark that decode each of GGML's block types to bfloat16."""

from functools import partial
from importlib.util import find_spec

import numpy as np

import qtool
from benchmarks.on_disk import cp, ours
from qtool.arrays import InMemory
from qtool.kernels.ggml import BLOCK_TYPES
from qtool.schemes.ggml import Blocks


def ordinary_blocks(block, count):
    """Random bytes, less the blocks whose values are not finite or are of an extreme size."""
    data = np.random.default_rng(0).integers(0, 256, (1 << 14, block.nbytes), np.uint8)
    peaks = np.abs(Blocks(InMemory(data, "uint8"), block).load()).max(1)
    return np.resize(data[(peaks > 1e-4) & (peaks < 1e4)], (count, block.nbytes))


def write_blocks(path, number, tensors, rows, columns):
    import gguf

    block, writer = BLOCK_TYPES[number], gguf.GGUFWriter(path, "none")
    data = ordinary_blocks(block, rows * columns // block.values).view(np.int8)
    for n in range(tensors):
        writer.add_tensor(f"t{n}", data, raw_shape=(rows, columns), raw_dtype=number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def after_start_up(number, data):
    """Start-up is the time of the same command on one row of the type."""
    if not find_spec("gguf"):
        return None
    width = data.width
    count = data.size // (2 * width * width)
    floats = data.made(
        "squares.safetensors",
        lambda path: qtool.save(
            path, dict.fromkeys(map(str, range(count)), data.weights(width, width))
        ),
    )
    options = data.out / "model.safetensors", "--dtype", "bfloat16"
    paths = (
        write_blocks(data.folder / "blocks.gguf", number, count, width, width),
        write_blocks(data.folder / "row.gguf", number, 1, 1, width),
    )
    whole, start_up = (ours(data, "dequantize", path, *options)["qtool"] for path in paths)

    def measure():
        seconds, peak = whole()
        return seconds - start_up()[0], peak

    return {"qtool": measure} | cp(data, floats)


ROWS = {
    f"{block.name} to bfloat16, after start-up": (1.2, partial(after_start_up, number))
    for number, block in BLOCK_TYPES.items()
}
