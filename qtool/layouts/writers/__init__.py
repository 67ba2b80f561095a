"""The layouts that qtool can write."""

import importlib

from qtool.layouts.writers.base import Model, Writer
from qtool.schemes.settings import choice

__all__ = ["WRITERS", "Model", "Writer", "writer_for"]

#: Each is a module here, spelled with underscores, whose `WRITER` is a subclass of `Writer`.
WRITERS = ("qtool", "compressed-tensors", "block-fp8", "comfyui")


def writer_for(layout: str, model: Model) -> Writer:
    module = choice("--layout", layout, WRITERS).replace("-", "_")
    writer: type[Writer] = importlib.import_module(f"{__name__}.{module}").WRITER
    return writer(model)
