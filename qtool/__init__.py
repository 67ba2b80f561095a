"""Quantized tensors, in files and in memory. See `qtool.files` for the commands."""

import importlib
from typing import TYPE_CHECKING, Any

from qtool.errors import QtoolError
from qtool.version import VERSION as __version__

if TYPE_CHECKING:
    from qtool import files
    from qtool.api import QTensor, compare, dequantize, elementwise, load, quantize, save

__all__ = [
    "QTensor",
    "QtoolError",
    "__version__",
    "compare",
    "dequantize",
    "elementwise",
    "files",
    "load",
    "quantize",
    "save",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line loads only what its command needs."""
    if name not in __all__:
        raise AttributeError(f"module 'qtool' has no attribute '{name}'")
    if name == "files":
        return importlib.import_module("qtool.files")
    return globals().setdefault(name, getattr(importlib.import_module("qtool.api"), name))


def __dir__() -> list[str]:
    return list(__all__)
