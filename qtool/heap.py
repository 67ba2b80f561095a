"""Tuning glibc's allocator. Its settings are overridden only in the program and on Dask workers."""

import sys
from functools import cache

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from malloc.h
_KEPT_BYTES = 30 << 20


def share_one_heap() -> None:
    """glibc gives each thread a heap, and what one has freed no other can use."""
    _set(_ARENA_MAX, 1)


@cache
def keep_buffers_mapped() -> None:
    """Have glibc reuse piece-sized buffers, which it would otherwise map and fault in anew.

    It raises its thresholds for mapping and trimming to match the largest block freed so far.
    """
    import numpy as np  # not before the program has set its environment

    np.empty(_KEPT_BYTES, np.uint8)


def undo_eager_trimming() -> None:
    """Dask's nanny fixes those thresholds low, so that `keep_buffers_mapped` does nothing."""
    _set(_MMAP_THRESHOLD, _KEPT_BYTES)
    _set(_TRIM_THRESHOLD, 2 * _KEPT_BYTES)


def release_free_pages() -> None:
    """Small objects that live long pin the free space around them, which glibc would keep."""
    _call("malloc_trim", 0)


def _set(parameter: int, value: int) -> None:
    _call("mallopt", parameter, value)


def _call(name: str, *arguments: int) -> None:
    if sys.platform == "linux":
        import ctypes

        if function := getattr(ctypes.CDLL(None), name, None):
            function(*arguments)
