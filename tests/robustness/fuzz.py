"""Mutated inputs for the parsers. For a long run: python -m tests.robustness.fuzz SECONDS [SEED]"""

import itertools
import json
import os
import random
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import numpy as np

from tests.support import pytorch_files
from tests.support.helpers import run, write_safetensors
from tests.support.small_checkpoints import (
    INDEX,
    fp8_model,
    npy_bytes,
    safetensors_bytes,
    zip_bytes,
)

ODD_VALUES = [
    *(None, True, False, 0, -1, 1, 2, 3, 7, 32, 1 << 31, 1 << 47, 1 << 64, 10**400, 0.5, 1e-50),
    *(
        float("nan"),
        float("inf"),
        "",
        "w",
        "w_scale",
        "x" * 300,
        "\ud800",
        "a\0b",
        "..",
        "*",
        "1,2",
    ),
    *("int4", "uint8", "bool", "nvfp4", "mxfp4", "float32", "bfloat16", "F4", "U8", "BF16", "C64"),
    *([], [0], [1], [-1], [1, 0], [4, 8], [1, 1, 1], [[1], [2, 3]], [None], ["a"], [1 << 47, 1]),
    *({}, {"": {}}, {"quant_method": []}),
]
EXTRA_KEYS = [
    *(
        "type",
        "shape",
        "axis",
        "group_size",
        "block_shape",
        "scale",
        "zero_point",
        "permute",
        "like",
    ),
    *("per_tensor", "dtype", "method", "text_config", "quantization_config", "total_parameters"),
]


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, kind = rng.randrange(len(data)), rng.random()
        if kind < 0.5:
            data[at] = rng.choice([rng.randrange(256), *b"\0\xff019-,('"])
        elif kind < 0.9:
            data[at : at + 4] = rng.choice([bytes(4), b"\xff" * 4, b"\xff\xff\xff\x7f"])
        else:
            data[at + 1 : at + 1 + rng.choice([1, 9, 9999])] = rng.randbytes(rng.randrange(3))
    return bytes(data)


def mutate_json(rng, value, depth=0):
    """One value replaced, removed or added, at any depth."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1 * depth:
        return rng.choice(ODD_VALUES)
    value, kind = value.copy(), rng.random()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if kind < 0.1:
        del value[key]
    elif kind < 0.25 and isinstance(value, dict):
        value[rng.choice(EXTRA_KEYS)] = rng.choice(ODD_VALUES)
    else:
        value[key] = mutate_json(rng, value[key], depth + 1)
    return value


class Fuzzer:
    """Each target damages one input and returns the source with its options."""

    TARGETS = (
        "safetensors",
        "header",
        "entry",
        "npy",
        "npz",
        "member",
        "pytorch",
        "pickle",
        "folder_json",
        "params",
        "rules",
    )

    def __init__(self, folder):
        self.folder, self.path, self.out = folder, folder / "w", folder / "out"
        self.out.mkdir()
        values = np.linspace(-1, 1, 32, dtype=np.float32).reshape(4, 8)
        self.floats = write_safetensors(folder / "float.safetensors", {"w": values, "v": values})
        rules = {"w": {"type": "uint4", "group_size": 4}, "v": {"type": "fp8"}}
        self.seeds = {"npy": npy_bytes(values)}
        for suffix in ("safetensors", "npz"):
            run("quantize", self.floats, folder / f"q.{suffix}", "--rules", rules)
            self.seeds[suffix] = (folder / f"q.{suffix}").read_bytes()
        scheme = pytorch_files.named("torch.per_channel_affine")
        scales, zeros = (pytorch_files.tensor(np.ones(4, dtype)) for dtype in ("float64", "int64"))
        view = (0, (4, 2), (8, 3), (scheme, scales, zeros, 0))
        self.pickled = {
            "w": pytorch_files.tensor(values, 1, (3, 4), (1, 8), False, {}, {"neg": True}),
            "q": pytorch_files.tensor(
                values.astype("int8"), *view, kind="QInt8", rebuild="qtensor"
            ),
            "net": [pytorch_files.module({"weight": pytorch_files.tensor(values)})],
        }
        fp8_model(folder / "model")
        self.documents = {n: (folder / "model" / n).read_text() for n in ("config.json", INDEX)}
        (folder / "w.raw").write_bytes(bytes(range(32)))

    def _file(self, data):
        self.path.write_bytes(data)
        return [self.path]

    def _edit_header(self, edit):
        data = self.seeds["safetensors"]
        end = 8 + int.from_bytes(data[:8], "little")
        return self._file(safetensors_bytes(edit(json.loads(data[8:end])), data[end:]))

    def safetensors(self, rng):
        return self._file(mutate_bytes(rng, self.seeds["safetensors"]))

    def header(self, rng):
        return self._edit_header(lambda header: mutate_json(rng, header))

    def entry(self, rng):
        def edit(header):
            entry = mutate_json(rng, json.loads(header["__metadata__"]["qtool"]), -2)
            return header | {"__metadata__": {"qtool": json.dumps(entry)}}

        return self._edit_header(edit)

    def npy(self, rng):
        return self._file(mutate_bytes(rng, self.seeds["npy"][:70]) + self.seeds["npy"][70:])

    def npz(self, rng):
        deflated = zip_bytes({"w.npy": self.seeds["npy"]}, 8)
        return self._file(mutate_bytes(rng, rng.choice([self.seeds["npz"], deflated])))

    def member(self, rng):
        """Damage under a true checksum."""
        entries = {"format": "pt", "qtool.dtypes": json.dumps({"w": rng.choice(ODD_VALUES)})}
        text = npy_bytes(np.array(json.dumps(mutate_json(rng, entries))))
        members = {"w.npy": self.seeds["npy"], "__metadata__.npy": text}
        if name := rng.choice([*members, None]):
            members[name] = mutate_bytes(rng, members[name])
        return self._file(zip_bytes(members, rng.choice([0, 8])))

    def pytorch(self, rng):
        zipped = zip_bytes(pytorch_files.members_of(self.pickled))
        return self._file(
            mutate_bytes(rng, rng.choice([zipped, pytorch_files.old_bytes(self.pickled)]))
        )

    def pickle(self, rng):
        """Damage to the bytes of the pickle under a true checksum, or to one of its values."""
        if rng.random() < 0.5:
            return self._file(
                zip_bytes(pytorch_files.members_of(pytorch_files.mutated(rng, self.pickled)))
            )
        members = pytorch_files.members_of(self.pickled)
        members["archive/data.pkl"] = mutate_bytes(rng, members["archive/data.pkl"])
        return self._file(zip_bytes(members))

    def folder_json(self, rng):
        chosen = rng.choice(list(self.documents))
        for name, text in self.documents.items():
            document = mutate_json(rng, json.loads(text)) if name == chosen else json.loads(text)
            (self.folder / "model" / name).write_text(json.dumps(document))
        return [self.folder / "model"]

    def params(self, rng):
        facts = {"type": "uint8", "shape": [4, 8], "scale": [1, 2, 3, 4], "zero_point": 3}
        return [self.folder / "w.raw", "--params", json.dumps({"w": mutate_json(rng, facts)})]

    def rules(self, rng):
        blocks = rng.choice([{"axis": 1, "group_size": 4}, {"block_shape": [2, 2]}, {"scale": 2}])
        settings = mutate_json(rng, {"type": "uint4"} | blocks)
        return [self.floats, "--rules", json.dumps({"w": settings})]

    def attempt(self, target, seed):
        """Any status but a crash will do, provided that a refusal leaves nothing behind."""
        rng = random.Random(f"{target} {seed}")
        source, *options = getattr(self, target)(rng)
        dst = f"{self.out}/{rng.choice(['x.safetensors', 'x.npz', 'x/'])}"
        commands = [
            ["quantize", source, dst, "--layout", "qtool"],
            ["dequantize", source, dst],
            ["convert", source, dst],
            ["inspect", source, "--stats"],
            ["check", source],
            ["show", f"{source}::w"],
        ]
        command = commands[0] if target == "rules" else rng.choice(commands)
        try:
            status = run(*command, *options, *rng.choice([[], ["--json"]]), status=None).status
            written = list(self.out.iterdir())
            assert len(written) == (status == 0 and dst in command)
            for path in written:
                run("inspect", path)
        finally:
            shutil.rmtree(self.out)
            self.out.mkdir()
        return status


def main(seconds, first_seed=0):
    os.environ["QTOOL_TRACEBACK"] = "1"
    warnings.simplefilter("error")
    deadline, places = time.monotonic() + seconds, set()
    with tempfile.TemporaryDirectory() as folder:
        fuzzer = Fuzzer(Path(folder))
        for seed in itertools.count(first_seed):
            if time.monotonic() > deadline:
                break
            for target in Fuzzer.TARGETS:
                try:
                    fuzzer.attempt(target, seed)
                except Exception as error:
                    place = traceback.extract_tb(error.__traceback__)[-1]
                    if (place.filename, place.lineno) not in places:
                        places.add((place.filename, place.lineno))
                        print(target, seed, "".join(traceback.format_exception(error, limit=-4)))
    print(f"{(seed - first_seed) * len(Fuzzer.TARGETS)} inputs, {len(places)} kinds of failure")
    return bool(places)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
