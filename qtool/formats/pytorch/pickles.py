"""A pickle as data. What it would import stays a name, and what it would call stays a record.

`pickletools` splits the bytes into instructions; no unpickler ever sees them.
"""

import io
import pickletools
from typing import Any

from qtool.errors import QtoolError

MAX_BYTES = 48 << 20
MAX_INSTRUCTIONS = 4_000_000
MAX_CONTAINERS = 1_000_000

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
#: Instructions whose argument is the value.
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE"),
    *("BINUNICODE8", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
#: How many values an instruction takes from the stack, where that is not "back to the mark".
_OPERANDS = {
    **dict.fromkeys(("EMPTY_LIST", "EMPTY_DICT", "EMPTY_SET", "GLOBAL", "PERSID"), 0),
    **dict.fromkeys(("EXT1", "EXT2", "EXT4"), 0),
    **dict.fromkeys(("TUPLE1", "APPEND", "BUILD", "BINPERSID"), 1),
    **dict.fromkeys(("TUPLE2", "SETITEM", "STACK_GLOBAL", "REDUCE", "NEWOBJ"), 2),
    **dict.fromkeys(("TUPLE3", "NEWOBJ_EX"), 3),
}
_UNSET = object()


class Global:
    """Something that the pickle would import, as `module.name`."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name


class Persistent:
    """A reference to something outside the pickle."""

    __slots__ = ("id",)

    def __init__(self, id: Any) -> None:
        self.id = id


class Object:
    """What `maker(*arguments)` would give, and what would then be put into it.

    A dict is one too. Its `items` are keys and values in turn, so that no key is ever hashed.
    """

    __slots__ = ("appended", "arguments", "is_call", "items", "maker", "state")

    def __init__(self, maker: str, arguments: tuple[Any, ...] = (), is_call: bool = False) -> None:
        self.maker = maker
        self.arguments = arguments
        self.is_call = is_call  # not the `__new__` of a class, which a named tuple has
        self.items: list[Any] | None = None
        self.appended: list[Any] | None = None
        self.state: Any = None


class Pickles:
    """The pickles that follow each other in `data`. Raises EOFError if that ends within one."""

    def __init__(self, data: bytes) -> None:
        self._stream = io.BytesIO(data)
        self._size = len(data)
        self._instructions = self._containers = 0
        self.persistent: list[Persistent] = []

    @property
    def position(self) -> int:
        return self._stream.tell()

    def next(self) -> Any:
        try:
            return self._run()
        except (ValueError, IndexError, OverflowError, DeprecationWarning) as error:
            if isinstance(error, ValueError) and self.position == self._size:
                raise EOFError from None
            reason = "it uses a value that it never made" if type(error) is IndexError else error
            message = f"its pickle is damaged near byte {self.position:,}: {reason!s:.100}"
            raise QtoolError("damaged", message) from None

    def _run(self) -> Any:
        stack: list[Any] = []
        below: list[list[Any]] = []  # the stack as it was at each mark
        memo: list[Any] = []
        for opcode, argument, _ in pickletools.genops(self._stream):
            self._instructions += 1
            if self._instructions > MAX_INSTRUCTIONS:
                raise over_limit(f"{MAX_INSTRUCTIONS:,} instructions")
            name = opcode.name
            if name in _LITERALS:
                stack.append(argument)
            elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE", "PUT"):
                _remember(memo, len(memo) if argument is None else argument, stack[-1])
            elif name in ("BINGET", "LONG_BINGET", "GET"):
                stack.append(_recalled(memo, argument))
            elif name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            elif name == "MARK":
                self._count_container()
                below.append(stack)
                stack = []
            elif name == "DUP":
                stack.append(stack[-1])
            elif name == "POP" and stack:
                stack.pop()
            elif name in ("NEXT_BUFFER", "READONLY_BUFFER"):
                raise ValueError("it needs buffers that were kept apart from it")
            elif name in _OPERANDS:
                operands = [stack.pop() for _ in range(_OPERANDS[name])][::-1]
                self._apply(name, argument, operands, stack)
            elif name not in ("PROTO", "FRAME", "STOP"):
                operands, stack = stack, below.pop()
                self._containers -= 1
                self._apply(name, argument, operands, stack)
        return stack.pop()

    def _apply(self, name: str, argument: Any, operands: list[Any], stack: list[Any]) -> None:
        if name in ("APPEND", "APPENDS", "ADDITEMS"):
            _append(stack[-1], operands)
        elif name in ("SETITEM", "SETITEMS"):
            _set_items(stack[-1], operands)
        elif name == "BUILD":
            _object(stack[-1]).state = operands[0]
        elif name not in ("POP", "POP_MARK"):
            self._count_container()
            stack.append(made := _made(name, argument, operands))
            if isinstance(made, Persistent):
                self.persistent.append(made)

    def _count_container(self) -> None:
        self._containers += 1
        if self._containers > MAX_CONTAINERS:
            raise over_limit(f"{MAX_CONTAINERS:,} tuples, lists and objects")


def over_limit(limit: str) -> QtoolError:
    return QtoolError("limit", f"its pickle is over the limit of {limit}")


def _remember(memo: list[Any], index: Any, value: Any) -> None:
    if not 0 <= index < MAX_INSTRUCTIONS:
        raise ValueError("it numbers a value far beyond those that it has")
    memo.extend([_UNSET] * (index + 1 - len(memo)))
    memo[index] = value


def _recalled(memo: list[Any], index: Any) -> Any:
    if index < 0 or memo[index] is _UNSET:
        raise IndexError
    return memo[index]


def _made(name: str, argument: Any, operands: list[Any]) -> Any:
    if name.startswith("TUPLE"):
        return tuple(operands)
    if name in ("EMPTY_LIST", "LIST", "EMPTY_SET", "FROZENSET"):
        return operands
    if name in ("EMPTY_DICT", "DICT"):
        _set_items(made := Object("dict"), operands)
        return made
    if name in ("PERSID", "BINPERSID"):
        return Persistent(operands[0] if operands else argument)
    if name == "INST":
        return Object(_global(argument.split(" ")).name, tuple(operands), is_call=True)
    if name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX", "OBJ"):
        arguments = tuple(operands[1:]) if name == "OBJ" else operands[1]
        if not isinstance(arguments, tuple):
            raise ValueError("a call's arguments are no tuple")
        maker = operands[0].name if isinstance(operands[0], Global) else ""
        return Object(maker, arguments, is_call=name in ("REDUCE", "OBJ"))
    return _global(operands or str(argument).split(" "))  # an extension has a number for a name


def _global(parts: list[Any]) -> Global:
    if not all(isinstance(part, str) for part in parts):
        raise ValueError("the name of a global is no text")
    return Global(".".join(part[:100] for part in parts))


def _object(value: Any) -> Object:
    if not isinstance(value, Object):
        raise ValueError("it fills a value that can hold nothing")
    return value


def _append(target: Any, values: list[Any]) -> None:
    if not isinstance(target, list):
        owner = _object(target)
        target = owner.appended = owner.appended or []
    target += values


def _set_items(target: Any, items: list[Any]) -> None:
    if len(items) % 2:
        raise ValueError("a key has no value")
    if items:
        owner = _object(target)
        owner.items = owner.items or []
        owner.items += items
