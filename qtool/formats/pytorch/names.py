"""Finding the tensors in a pickled object, and naming each by the way to it."""

from collections.abc import Iterable
from typing import Any

from qtool.errors import QtoolError
from qtool.formats.pytorch.pickles import MAX_INSTRUCTIONS, Object, over_limit

MAX_DEPTH = 200
MAX_REVISITS = 250_000
MAX_CHARACTERS = 32_000_000

#: A step into a container, and what it leads to. A step of None adds nothing to the name.
Child = tuple[str | int | None, Any]

_REBUILDS = "torch._utils._rebuild_"
#: These stand for their first argument.
_WRAPPERS = (
    *(f"{_REBUILDS}{kind}" for kind in ("parameter", "parameter_with_state")),
    f"{_REBUILDS}device_tensor_from_cpu_tensor",
    *("torch.nn.parameter.Parameter", "torch.nn.parameter.Buffer"),
    *("torch.jit._pickle.build_tensorlist", "torch.jit._pickle.restore_type_tag"),
    *("collections.deque", "builtins.set", "__builtin__.set"),
)
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


class Search:
    """The tensors in `root`, each as the call that would rebuild it."""

    def __init__(self, root: Any, stem: str) -> None:
        self.found: dict[str, Object] = {}
        #: Buffers that a module does not save: they are neither listed nor missed.
        self.unsaved: list[Any] = []
        self._stem = stem
        self._path: list[str | int] = []
        #: For each container met, whether it led to a tensor. One still being searched has not
        #: yet, so a cycle ends there. The container is kept, so that its id stays its own.
        self._met: dict[int, tuple[Any, bool]] = {}
        self._revisits = self._entries_read = self._characters = 0
        self._visit(root, 0)

    def _visit(self, value: Any, depth: int) -> bool:
        if not isinstance(value, Object | list | tuple):
            return False
        met = self._met.get(id(value))
        if met and not met[1]:
            return False
        if depth > MAX_DEPTH:
            raise over_limit(f"{MAX_DEPTH} levels of nesting")
        self._met[id(value)] = (value, False)
        if met:
            self._count_revisits(1)
        fruitful = False
        if isinstance(value, Object) and (call := rebuilding(value)):
            self._add(call)
            fruitful = True
        else:
            for step, child in self._children(value):
                self._count_revisits(bool(met))
                self._path += [] if step is None else [step]
                fruitful |= self._visit(child, depth + 1)
                del self._path[len(self._path) - (step is not None) :]
        self._met[id(value)] = (value, fruitful)
        return fruitful

    def _count_revisits(self, count: int) -> None:
        self._revisits += count
        if self._revisits > MAX_REVISITS:
            raise over_limit(f"{MAX_REVISITS:,} values reached again through shared references")

    def _count_entries(self, count: int) -> None:
        """Each takes an instruction to make, so only sharing can make them more than those."""
        self._entries_read += count
        if self._entries_read > MAX_INSTRUCTIONS:
            self._count_revisits(count)

    def _add(self, call: Object) -> None:
        steps = [str(step) for step in self._path]
        self._characters += sum(map(len, steps)) + len(steps)
        if self._characters > MAX_CHARACTERS:
            raise over_limit(f"{MAX_CHARACTERS:,} characters in the names of its tensors")
        name = ".".join(steps).encode(errors="backslashreplace").decode() if steps else self._stem
        if self.found.setdefault(name, call) is not call:
            raise QtoolError("ambiguous", f"two of its tensors would be named {name!r:.200}")

    def _children(self, value: Object | list[Any] | tuple[Any, ...]) -> Iterable[Child]:
        if not isinstance(value, Object):
            return enumerate(value)
        if value.maker in _WRAPPERS and value.arguments and not value.appended:
            return [(None, value.arguments[0])]
        if value.items or value.maker == "collections.OrderedDict":
            return self._entries(value)
        if value.maker == "copy_reg._reconstructor" and value.state is None:  # before protocol 2
            return [(None, argument) for argument in value.arguments]
        if value.appended or value.state is None:
            return [(None, value.appended or (None if value.is_call else value.arguments))]
        state = dict(self._entries(value.state))
        if not all(part in state for part in _MODULE_PARTS):
            return [(None, value.state)]
        return self._module_children(state)

    def _module_children(self, state: dict[Any, Any]) -> Iterable[Child]:
        """As `state_dict()` has them. A quantized layer keeps its weight in none of the three."""
        unsaved = state.get("_non_persistent_buffers_set")
        if isinstance(unsaved, Object) and unsaved.arguments:
            unsaved = unsaved.arguments[0]
        unsaved = unsaved if isinstance(unsaved, list) else []
        self._count_entries(len(unsaved))
        names = {name for name in unsaved if isinstance(name, str)}
        for part in _MODULE_PARTS:
            for step, child in self._entries(state[part]):
                if part == "_buffers" and step in names:
                    self.unsaved.append(child)
                else:
                    yield step, child
        yield "_packed_params", state.get("_packed_params")

    def _entries(self, mapping: Any) -> list[Child]:
        """Keys that make no name, such as tensors, give way to their positions."""
        if not isinstance(mapping, Object):
            return []
        items = mapping.items or []
        pairs: list[Any] = list(zip(items[::2], items[1::2], strict=True))
        if mapping.maker == "collections.OrderedDict" and mapping.arguments:
            listed = mapping.arguments[0]  # as Python 2 saves it
            pairs[:0] = listed if isinstance(listed, list) else []
        self._count_entries(len(pairs))
        return [
            (_step(pair[0], position), pair[1])
            for position, pair in enumerate(pairs)
            if isinstance(pair, list | tuple) and len(pair) == 2
        ]


def _step(key: Any, position: int) -> str | int:
    if isinstance(key, bytes):
        return key[:1000].decode(errors="backslashreplace")
    if isinstance(key, str) or (isinstance(key, int) and key.bit_length() <= 64):
        return key
    return str(key) if isinstance(key, float | None) else position


def rebuilding(value: Object) -> Object | None:
    """The call that makes the tensor, if `value` is one."""
    if value.maker.startswith("torch._tensor._rebuild_from_type"):
        match value.arguments:
            case (function, _, tuple(arguments), *_):
                return Object(getattr(function, "name", ""), arguments)
    is_rebuilt = value.maker.startswith(_REBUILDS) and value.maker not in _WRAPPERS
    return value if is_rebuilt else None
