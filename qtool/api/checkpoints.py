"""Loading, saving and comparing whole sets of tensors."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

from qtool.api.interop import as_numpy
from qtool.api.qtensor import QTensor, as_tensor
from qtool.arrays import Cast
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.source import PathName
from qtool.checkpoints.sources import Source
from qtool.checkpoints.writing.destination import parse_destination
from qtool.commands.run import Run
from qtool.errors import NoSuchTensor, QtoolError, blame, counted, suggest
from qtool.kernels.operands import Data
from qtool.planning.output import prepare_output, write
from qtool.results.records import Result
from qtool.schemes.selection import require_readable
from qtool.schemes.settings import JsonSource


class Tensors(Mapping[str, QTensor | Data]):
    """A checkpoint's tensors by name. Each is read when it is looked up, and not kept."""

    def __init__(self, checkpoint: Checkpoint, files: Iterable[Checkpoint]) -> None:
        self._checkpoint = checkpoint
        self._files = list(files)
        self._dtype = checkpoint.float_dtype()

    def __getitem__(self, name: str) -> QTensor | Data:
        tensors = self._checkpoint.tensors
        if name not in tensors:
            message = f"there is no tensor '{name}'{suggest(str(name), tensors)}"
            raise NoSuchTensor("no_match", message, self._checkpoint.label)
        tensor = tensors[name]
        require_readable([tensor])
        with blame(tensor.place):
            if tensor.scaled and not tensor.scaled.bias:
                return QTensor._of(replace(tensor, dtype=tensor.dtype or self._dtype))
            return as_numpy(Cast(tensor.data) if tensor.quantized else tensor.data)

    def __iter__(self) -> Iterator[str]:
        return iter(self._checkpoint.tensors)

    def __len__(self) -> int:
        return len(self._checkpoint.tensors)

    def __contains__(self, name: object) -> bool:
        return name in self._checkpoint.tensors

    def __repr__(self) -> str:
        return f"<{counted(len(self), 'tensor')} of {self._checkpoint.label!r}>"

    def close(self) -> None:
        for checkpoint in self._files:
            checkpoint.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load(
    src: PathName, *, base: PathName | None = None, params: JsonSource | None = None
) -> Tensors:
    """Open any source as a lazy mapping from name to QTensor or array. Use it in a `with`.

    A quantized tensor that is more than codes, scales and zero points, such as a GGUF block type,
    comes as its real values in float32. `base` is the model to merge an adapter into.
    """
    with Run() as run:
        run.sources.use_base(base, src)
        checkpoint = run.open(src, params)
        for note in run.notes.findings:
            if note.severity == "warning":
                warnings.warn(note.message, RuntimeWarning, stacklevel=2)
        tensors = Tensors(checkpoint, run.sources.checkpoints)
        run.sources.checkpoints.clear()  # the mapping closes them
        return tensors


def save(
    dst: PathName,
    tensors: Mapping[str, Any],
    *,
    max_shard_size: int | str | None = None,
    threads: int | None = None,
) -> None:
    """Write arrays and QTensors to a file or folder, the latter in qtool's own layout."""
    if not isinstance(tensors, Mapping):
        raise QtoolError("usage", 'tensors must be a mapping, as in {"weight": tensor}')
    with Run(threads) as run:
        source = run.open(_as_source(tensors))
        require_readable(source.tensors.values())
        output = prepare_output(run, source, parse_destination(dst, max_shard_size=max_shard_size))
        builders = output.builders()
        for builder in builders:
            for tensor in builder.model.tensors.values():
                with blame(tensor.place):
                    (builder.add_stored if tensor.quantized else builder.add_verbatim)(tensor)
        write(run, output, builders, dry_run=False)


def compare(reference: Any, actual: Any, **options: Any) -> Result:
    """Measure `actual` against `reference`: paths, mappings of tensors, or single tensors.

    The result is true if the comparison passes. The keywords are those of `qtool.files.compare`.
    """
    from qtool.commands.compare import compare

    return compare(_as_source(reference), _as_source(actual), **options)


def _as_source(value: Any) -> Source:
    if isinstance(value, str | os.PathLike):
        return value
    if isinstance(value, Tensors):
        return value._checkpoint
    if not isinstance(value, Mapping):
        return Checkpoint("", {"tensor": as_tensor(value, "tensor")}, single=True)
    tensors = {}
    for name, tensor in value.items():
        if not isinstance(name, str):
            raise QtoolError("usage", f"tensor names must be text, not {name!r:.60}")
        with blame(f"tensor '{name}'"):
            tensors[name] = as_tensor(tensor, name)
    return Checkpoint("", tensors)
