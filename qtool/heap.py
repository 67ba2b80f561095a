"""Settings of glibc's allocator, for the processes that are there to run qtool."""

import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from malloc.h


def share_one_heap() -> None:
    """glibc gives each thread a heap, and what one has freed no other can use."""
    _set(_ARENA_MAX, 1)


def keep_freed_buffers() -> None:
    """Dask's nanny has memory returned as soon as it is freed, so each piece would fault anew."""
    _set(_MMAP_THRESHOLD, 30 << 20)
    _set(_TRIM_THRESHOLD, 60 << 20)


def _set(parameter: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(parameter, value)
