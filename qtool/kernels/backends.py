"""Which implementation runs the kernels."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import ModuleType

_MODULES = {"numpy": "qtool.kernels.reference", "native": "qtool.kernels.native"}
_chosen: str | None = None


@cache
def _load(name: str) -> ModuleType:
    return import_module(_MODULES[name])


@cache
def available() -> tuple[str, ...]:
    """The backends that this installation has, the fastest last."""
    try:
        _load("native")
    except ImportError:
        return ("numpy",)
    return ("numpy", "native")


def _checked(name: str) -> str:
    if name.lower() not in _MODULES:
        raise ValueError(f"unknown backend {name!r}: set QTOOL_BACKEND to numpy or native")
    if name.lower() not in available():
        raise ValueError(
            "the native backend was not built: reinstall qtool with GCC or Clang and the Python "
            "headers present, or set QTOOL_BACKEND to numpy"
        )
    return name.lower()


def backend() -> str:
    """The backend in use: the one `QTOOL_BACKEND` names, or else the fastest."""
    global _chosen
    if _chosen is None:
        _chosen = _checked(os.environ.get("QTOOL_BACKEND") or available()[-1])
    return _chosen


def active() -> ModuleType:
    """The module that implements the backend in use."""
    return _load(_chosen or backend())


@contextmanager
def using(name: str) -> Iterator[None]:
    """Switch backend for a while, in every thread."""
    global _chosen
    before, _chosen = _chosen, _checked(name)
    try:
        yield
    finally:
        _chosen = before


def describe() -> str:
    """The backend and its instruction set, such as `native (AVX2)`."""
    return f"native ({active().instruction_set()})" if backend() == "native" else "numpy"
