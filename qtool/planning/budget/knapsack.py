"""One option from each of many lists, for the least cost within a total size."""

from itertools import pairwise
from typing import NamedTuple


class Option(NamedTuple):
    size: int
    cost: float


def smallest(options: list[Option]) -> int:
    return min(range(len(options)), key=options.__getitem__)


def solve(lists: list[list[Option]], room: int) -> list[int]:
    """The position of each list's choice; the smallest ones if nothing fits.

    Buying savings in order of their price is optimal but for the room left over. That
    matters where one list dwarfs the others, as an embedding does, so each of its options is tried.
    """
    if not lists:
        return []
    largest = max(range(len(lists)), key=lambda at: max(lists[at]).size)
    others = lists[:largest] + lists[largest + 1 :]
    steps = sorted(step for at, options in enumerate(others) for step in _steps(at, options))
    plans = []
    for position, option in enumerate(lists[largest]):
        chosen = _greedy(others, steps, room - option.size)
        plans.append([*chosen[:largest], position, *chosen[largest:]])

    def merit(plan: list[int]) -> tuple[int, float, int]:
        taken = [options[at] for options, at in zip(lists, plan, strict=True)]
        size = sum(option.size for option in taken)
        return max(size, room), sum(option.cost for option in taken), size

    return min(plans, key=merit)


class _Step(NamedTuple):
    price: float  # the change in cost for each unit of size, so negative
    list: int
    size: int
    start: int
    stop: int


def _price(start: Option, stop: Option) -> float:
    return (stop.cost - start.cost) / (stop.size - start.size)


def _steps(at: int, options: list[Option]) -> list[_Step]:
    """Along the lower convex hull, on which each step is a worse buy than the one before."""
    hull: list[int] = []
    for position in sorted(range(len(options)), key=options.__getitem__):
        option = options[position]
        if hull and option.cost >= options[hull[-1]].cost:
            continue
        while len(hull) > 1:
            before, last = options[hull[-2]], options[hull[-1]]
            if _price(before, last) <= _price(last, option):
                break
            hull.pop()
        hull.append(position)
    return [
        _Step(_price(options[start], options[stop]), at, options[stop].size, start, stop)
        for start, stop in pairwise(hull)
    ]


def _greedy(lists: list[list[Option]], steps: list[_Step], room: int) -> list[int]:
    chosen = [smallest(options) for options in lists]
    room -= sum(options[at].size for options, at in zip(lists, chosen, strict=True))

    def move(at: int, stop: int) -> None:
        nonlocal room
        if (extra := lists[at][stop].size - lists[at][chosen[at]].size) <= room:
            chosen[at], room = stop, room - extra

    for step in steps:
        if chosen[step.list] == step.start:
            move(step.list, step.stop)
    for at, options in enumerate(lists):  # what is left may buy options that are off the hull
        for position, option in enumerate(options):
            if option.cost < options[chosen[at]].cost:
                move(at, position)
    return chosen
