"""`inspect`: what is in a checkpoint, from its headers."""

from collections import Counter
from typing import Any

from qtool.checkpoints.source import PathName
from qtool.errors import Finding, reason_of
from qtool.ops.result import Record, Result, bits_per_value, records
from qtool.ops.run import Globs, Run, select
from qtool.schemes.settings import JsonSource
from qtool.schemes.tensor import Activation, Tensor


def inspect(
    src: PathName,
    *,
    params: JsonSource | None = None,
    include: Globs = (),
    exclude: Globs = (),
    threads: int | None = None,
) -> Result:
    """List the logical tensors of `src`, including those that cannot be decoded."""
    with Run(threads) as run:
        checkpoint = run.survey(src, params)
        run.relay(Finding(p.code, "warning", p.message) for p in checkpoint.problems)
        run.relay(checkpoint.findings)
        tensors = [checkpoint.tensors[n] for n in select(checkpoint.tensors, include, exclude)]
        entries = [describe(tensor) for tensor in tensors]
        for tensor, entry in zip(tensors, entries, strict=True):
            problems = filter(None, [tensor.problem])
            entry["findings"] = records(Finding(p.code, "warning", reason_of(p)) for p in problems)
        return run.result(
            _summary(tensors) | {"files": len(checkpoint.files)},
            entries,
            container=checkpoint.container,
            activations=[_activation(activation) for activation in checkpoint.activations],
        )


def describe(tensor: Tensor) -> Record:
    """The facts that every command gives about a tensor."""
    nbytes, blocks = tensor.nbytes, None if tensor.problem else tensor.block_shape
    return Record(
        name=tensor.name,
        type=tensor.type,
        shape=list(tensor.shape),
        block_shape=None if blocks is None else list(blocks),
        layout=tensor.layout,
        bytes=nbytes,
        bits_per_value=bits_per_value(nbytes, tensor.size),
    )


def _summary(tensors: list[Tensor]) -> dict[str, Any]:
    values, nbytes = sum(t.size for t in tensors), sum(t.nbytes for t in tensors)
    return {
        "tensors": len(tensors),
        "quantized": sum(tensor.quantized for tensor in tensors),
        "values": values,
        "bytes": nbytes,
        "bits_per_value": bits_per_value(nbytes, values),
        "types": dict(Counter(tensor.type for tensor in tensors).most_common()),
    }


def _activation(activation: Activation) -> Record:
    def plain(values: tuple[float, ...]) -> Any:
        return values[0] if len(values) == 1 else list(values)

    return Record(
        name=activation.name,
        type=activation.type,
        shape=None if activation.shape is None else list(activation.shape),
        scale=plain(activation.scale),
        zero_point=plain(activation.zero_point or (0,)),
    )
