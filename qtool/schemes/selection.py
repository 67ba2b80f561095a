"""Choosing tensors by `--include` and `--exclude`."""

from collections.abc import Callable, Iterable

from qtool.schemes.settings import matching
from qtool.schemes.tensor import Tensor

Globs = str | Iterable[str]


def selector(names: Iterable[str], include: Globs, exclude: Globs) -> Callable[..., bool]:
    """A test of whether `--include` and `--exclude` leave a tensor, given any of its `names`."""
    known = dict.fromkeys(names) if include or exclude else {}

    def matched(globs: Globs, option: str) -> set[str]:
        globs = [globs] if isinstance(globs, str) else globs or ()
        return {name for glob in globs for name in matching(glob, known, option)}

    included, excluded = matched(include, "--include"), matched(exclude, "--exclude")
    return lambda *own: not (included and included.isdisjoint(own)) and excluded.isdisjoint(own)


def select(names: Iterable[str], include: Globs = (), exclude: Globs = ()) -> list[str]:
    """The names, in order, that `--include` and `--exclude` leave."""
    names = list(names)
    return list(filter(selector(names, include, exclude), names))


def require_readable(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if tensor.problem:
            raise tensor.problem
