"""Containers. They list stored arrays and move bytes; what the arrays mean is for `layouts`."""

import importlib
from collections.abc import Callable
from typing import NamedTuple

from qtool.errors import blame
from qtool.formats import accidents, dump, signatures
from qtool.formats.base import Contents
from qtool.storage.datafile import DataFile

_HEAD_BYTES = 512


class Format(NamedTuple):
    """A container: the module here that has its `read(file)`, and a test of its first bytes."""

    module: str
    recognise: Callable[[bytes], bool]
    #: Whether raw data could pass the test by chance.
    weak: bool = False


FORMATS = (
    Format("npy", signatures.npy),
    Format("npz", signatures.npz),
    Format("safetensors", signatures.safetensors),
    Format("gguf", signatures.gguf),
    Format("tflite", signatures.tflite),
    Format("onnx", signatures.onnx, weak=True),
)


def is_known(head: bytes) -> bool:
    return any(format.recognise(head[:_HEAD_BYTES]) for format in FORMATS)


def read_file(file: DataFile, described: bool = False) -> Contents:
    """Open a file as its content says. `described`: the user gave a type and a shape for it."""
    with blame(file.label):
        head = file.read(0, _HEAD_BYTES)
        for format in FORMATS:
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
