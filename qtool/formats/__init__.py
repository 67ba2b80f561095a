"""Containers. They list stored arrays and move bytes; what the arrays mean is for `layouts`."""

import importlib
import re
from typing import Any, Literal, NamedTuple

from qtool.errors import blame
from qtool.formats import accidents, dump
from qtool.formats.base import Contents, Sink
from qtool.schemes.tensor import Tensor
from qtool.storage.datafile import DataFile

_HEAD_BYTES = 512
#: A length from 2 to 2^32, then JSON. A wild length passes too if the text is unmistakable.
_LENGTH_AND_OBJECT = rb'((?![\0\1]\0{7}).{4}\0{4}|(?=.*"data_offsets").{8})\s*\{\s*(["}]|$)'
#: A zip that begins with one of torch's members, or the number that begins the old format.
_PYTORCH = (
    rb"PK\x03\x04.{26}[^/\0]+/(data\.pkl|data/\d+)(?!\d*\.npy)|L119547037146038801333356L"
    rb"|\x80[\x02-\x05](\x95.{8})?\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
)


class Format(NamedTuple):
    """A container: the module here that has its `read(file)`, and how its files begin."""

    module: str
    magic: bytes = b""  # a regular expression
    weak: bool = False  # whether raw data could begin so by chance
    #: The layout that it is written in by default, if its module has a `sink(tensors, metadata)`.
    layout: str = ""
    #: Arrays under any "names"; or "one" array of codes or values, perhaps "packed" below a byte.
    holds: Literal["names", "one", "packed", "model"] = "model"

    def recognise(self, head: bytes) -> bool:
        return bool(self.magic and re.match(self.magic, head, re.DOTALL))

    def sink(self, tensors: list[Tensor], metadata: Any) -> Sink:
        sink: Sink = importlib.import_module(f"{__name__}.{self.module}").sink(tensors, metadata)
        return sink

    @property
    def holds_one_array(self) -> bool:
        return self.holds in ("one", "packed")


#: By name, which is also the suffix of their files.
FORMATS = {
    "npy": Format("npy", rb"\x93NUMPY", layout="qtool", holds="one"),
    "pytorch": Format("pytorch", _PYTORCH, holds="names"),
    "npz": Format("npz", rb"PK(\x03\x04|\x05\x06)", layout="qtool", holds="names"),
    "safetensors": Format("safetensors", _LENGTH_AND_OBJECT, layout="qtool", holds="names"),
    "gguf": Format("gguf", rb"GGUF", layout="gguf"),
    "tflite": Format("tflite", rb".{4}TFL3"),
    # ONNX has no magic: only field 1, a small version number, then another of a model's fields.
    "onnx": Format("onnx", rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42\x72]", weak=True),
    "raw": Format("dump", layout="qtool", holds="packed"),
    "h": Format("c_header", layout="qtool", holds="names"),
}


def is_known(head: bytes) -> bool:
    return any(format.recognise(head[:_HEAD_BYTES]) for format in FORMATS.values())


def container_of(head: bytes) -> str | None:
    """The container that a file with these first bytes is sure to be, if any."""
    certain = (name for name, format in FORMATS.items() if not format.weak)
    return next((name for name in certain if FORMATS[name].recognise(head[:_HEAD_BYTES])), None)


def read_file(file: DataFile, described: bool = False) -> Contents:
    """Open a file as its content says. `described`: the user gave a type and a shape for it."""
    with blame(file.label):
        head = file.read(0, _HEAD_BYTES)
        if described and dump.is_dump(file.label) and FORMATS["pytorch"].recognise(head):
            return dump.read(file)  # `.bin` is the suffix of both
        for format in FORMATS.values():
            if format.recognise(head) and not (
                format.weak and (described or dump.is_dump(file.label))
            ):
                module = importlib.import_module(f"{__name__}.{format.module}")
                contents: Contents = module.read(file)
                return contents
        if not described:
            accident = accidents.recognise(file, head)
            if accident or not dump.is_dump(file.label):
                raise accident or accidents.unknown(head)
        return dump.read(file)
