"""The header entry that makes a file a trace: which operator made each of its tensors."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from qtool.errors import QtoolError
from qtool.jsontext import parse_object

HEADER_KEY = "qtool.trace"
VERSION = 1


class TracedOperator(NamedTuple):
    """An operator, with the names that its inputs and outputs have in the trace."""

    number: int  # its position in the model's file
    op: str
    node: str
    inputs: Sequence[str]
    outputs: Sequence[str]


class Trace(NamedTuple):
    """The whole model's inputs, outputs and operators, whichever of their tensors were kept."""

    runtime: str  # with its version
    inputs: Sequence[str]
    outputs: Sequence[str]
    steps: Sequence[TracedOperator]  # in the order of execution
    #: For codes with a name of their own, the float value that they stand for.
    originals: Mapping[str, str]

    def makers(self) -> dict[str, TracedOperator]:
        """The first operator that has each tensor for an output, in the order of execution."""
        makers: dict[str, TracedOperator] = {}
        for step in self.steps:
            makers |= {name: step for name in step.outputs if name not in makers}
        return {name: step for name, step in makers.items() if name not in self.inputs}

    def metadata(self) -> dict[str, str]:
        steps = [step._asdict() for step in self.steps]
        entry = {"version": VERSION, **self._asdict(), "steps": steps}
        return {HEADER_KEY: json.dumps(entry, separators=(",", ":"))}


def trace_in(metadata: Mapping[str, str]) -> Trace | None:
    if HEADER_KEY not in metadata:
        return None
    entry = parse_object(metadata[HEADER_KEY], f"the header entry '{HEADER_KEY}'")
    if entry.get("version") != VERSION:
        message = f"it is a trace of version {entry.get('version')!r:.20}, not {VERSION}"
        raise QtoolError("newer_version", f"{message}; upgrade qtool")
    try:
        steps = [
            TracedOperator(int(s["number"]), str(s["op"]), str(s["node"]), *_ends(s))
            for s in entry["steps"]
        ]
        originals = {name: str(value) for name, value in dict(entry["originals"]).items()}
        return Trace(str(entry["runtime"]), *_ends(entry), steps, originals)
    except (KeyError, TypeError, ValueError):
        raise QtoolError("damaged", f"the header entry '{HEADER_KEY}' is damaged") from None


def _ends(entry: Any) -> tuple[list[str], list[str]]:
    return list(map(str, entry["inputs"])), list(map(str, entry["outputs"]))
