"""PyTorch files made without torch, and without a pickler: their globals need not exist."""

import pickle
import struct
from typing import Any, NamedTuple

import numpy as np

from tests.support.small_checkpoints import zip_bytes

STORAGES = {"float32": "Float", "float16": "Half", "bfloat16": "BFloat16", "int64": "Long"}
STORAGES |= {"float64": "Double", "int32": "Int", "int8": "Char", "uint8": "Byte", "bool": "Bool"}


class Raw(bytes):
    """Instructions that go into the pickle as they are."""


def named(name):
    return Raw(b"c%s\n%s\n" % tuple(part.encode() for part in name.rsplit(".", 1)))


class Call(NamedTuple):
    function: str
    arguments: tuple = ()
    state: Any = None


class Storage(NamedTuple):
    data: np.ndarray
    kind: str = ""


def tensor(data, offset=0, shape=None, strides=None, *more, kind="", rebuild="tensor_v2"):
    """A whole array, or with a shape and strides, a view of it."""
    if shape is None:
        shape, strides = data.shape, tuple(n // data.itemsize for n in data.strides)
    more = more or (False, Call("collections.OrderedDict"))
    arguments = (Storage(data, kind), offset, shape, strides, *more)
    return Call(f"torch._utils._rebuild_{rebuild}", arguments)


def module(parameters=None, buffers=None, modules=None, **attributes):
    parts = {"_parameters": parameters, "_buffers": buffers, "_modules": modules}
    return Call("nowhere.Net", (), {key: part or {} for key, part in parts.items()} | attributes)


def _instructions(value, storages, old):
    def each(values):
        return b"".join(_instructions(item, storages, old) for item in values)

    if isinstance(value, Raw):
        return value
    if isinstance(value, Storage):
        key, _ = storages.setdefault(id(value.data), (str(len(storages)), value.data))
        kind = value.kind or STORAGES[value.data.dtype.name]
        count = value.data.nbytes if kind == "Untyped" else value.data.size
        return each([("storage", named(f"torch.{kind}Storage"), key, "cpu", count, *old)]) + b"Q"
    if isinstance(value, Call):
        made = named(value.function) + each([value.arguments]) + b"R"
        return made if value.state is None else made + each([value.state]) + b"b"
    if isinstance(value, dict):
        return b"}(" + each(part for pair in value.items() for part in pair) + b"u"
    if isinstance(value, list | tuple):
        return b"(" + each(value) + (b"l" if isinstance(value, list) else b"t")
    if isinstance(value, str):
        return b"X" + struct.pack("<I", len(value.encode())) + value.encode()
    return pickle.dumps(value, 2)[2:-1]


def members_of(value, top="archive"):
    storages = {}
    members = {f"{top}/data.pkl": b"\x80\x02" + _instructions(value, storages, ()) + b"."}
    return members | {f"{top}/data/{key}": data.tobytes() for key, data in storages.values()}


def old_bytes(value):
    storages = {}
    head = b"".join(pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {}))
    body = b"\x80\x02" + _instructions(value, storages, (None,)) + b"."
    stored = list(storages.values())[::-1]
    data = b"".join(struct.pack("<q", data.size) + data.tobytes() for _, data in stored)
    return head + body + pickle.dumps([key for key, _ in stored], 2) + data


def save(path, value, old=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(old_bytes(value) if old else zip_bytes(members_of(value)))
    return path


def state_dict(arrays):
    return {name: tensor(array) for name, array in arrays.items()}


def mutated(rng, value):
    """One value, at any depth, replaced by another of any kind."""
    if isinstance(value, Call) and value.state and rng.random() < 0.9:
        return value._replace(state=mutated(rng, value.state))
    if isinstance(value, Call) and value.arguments and rng.random() < 0.9:
        return value._replace(arguments=mutated(rng, value.arguments))
    if isinstance(value, dict) and value and rng.random() < 0.9:
        key = rng.choice(list(value))
        return value | {key: mutated(rng, value[key])}
    if type(value) in (list, tuple) and value and rng.random() < 0.9:
        at = rng.randrange(len(value))
        return type(value)([*value[:at], mutated(rng, value[at]), *value[at + 1 :]])
    small = np.zeros(4, np.float32)
    numbers = [None, True, 0, -1, 1, 3, 1 << 62, 10**5000, 0.5, float("nan")]
    others = ["", (), (1, 2), [0.5] * 4, {(): 1}, named("a.b"), Storage(small), tensor(small)]
    return rng.choice(numbers + others)
