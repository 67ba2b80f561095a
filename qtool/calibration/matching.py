"""Which statistics are a tensor's, under either side's names, and whether they are this model's."""

import re
from collections.abc import Mapping
from dataclasses import replace
from math import prod

import numpy as np

from qtool.arrays import Array, Cast, Gathered, Stacked, broadcast, crop, reshape, transpose, whole
from qtool.calibration.reading import Entries
from qtool.calibration.statistics import first_values
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.errors import QtoolError, listing
from qtool.models.architectures import architecture_of
from qtool.models.gguf_names import EMBEDDING, HEAD, Naming, Origin, without_expert
from qtool.schemes.fitting.moments import Moments
from qtool.schemes.scaled import constant
from qtool.schemes.tensor import Tensor

#: The cosine between sampled weights. Fine-tuning and quantizing stay far above it.
_LEAST_LIKENESS = 0.5
_EXPERT = re.compile(r"\.experts\.(\d+)\.")
_FUSED = re.compile(r".*\.(\d+)\.\w+\.experts\.(gate_up|down)_proj(\.weight)?")


def match(
    entries: Entries, source: Checkpoint, tensors: Mapping[str, Tensor]
) -> dict[str, Moments]:
    """Statistics in the shape and row order of each of `tensors` that has any.

    Those are the source's own tensors, or the same model's as a GGUF file has them.
    """
    matcher = _Matcher(entries, _naming(source))
    matrices = [t for t in tensors.values() if len(t.shape) > 1 and t.size and not t.problem]
    found = {t.name: moments for t in matrices if (moments := matcher.find(t))}
    # An output head may be stored by one side and tied by the other.
    strays = [name for name in entries.moments if name not in matcher.used]
    strays = [name for name in strays if name != HEAD and not name.startswith("lm_head.")]
    is_part = source.single or (not source.is_folder and source.config)
    if not found or (strays and not is_part):
        why = f"{source.label} has nothing like {listing(strays or entries.moments)}"
        if matcher.naming is None and entries.is_imatrix != (source.container == "gguf"):
            why += ", and qtool does not know llama.cpp's names for its architecture"
        raise _misfit(entries, why)
    if matcher.likeness and np.mean(matcher.likeness) < _LEAST_LIKENESS:
        raise _misfit(entries, f"the shapes are those of {source.label}, but the weights are not")
    return found


def _misfit(entries: Entries, why: str) -> QtoolError:
    message = f"these statistics do not fit the model: {why}; calibrate this model"
    return QtoolError("other_model", message, entries.label)


def _naming(source: Checkpoint) -> Naming | None:
    if source.container == "gguf":
        return Naming.of(source.files[0].facts.values)
    if not (known := architecture_of(source.config)):
        return None
    architecture, config = known
    heads = {"head_count": "num_attention_heads", "head_count_kv": "num_key_value_heads"}
    values = {
        f"{architecture.name}.attention.{key}": config.count(name)
        for key, name in heads.items()
        if name in config
    }
    return Naming(architecture, values)


class _Matcher:
    def __init__(self, entries: Entries, naming: Naming | None) -> None:
        self.entries = entries
        self.naming = naming
        self.used: set[str] = set()
        self.likeness: list[float] = []
        #: The name of each entry, by the standard name of the original tensor.
        self._keys: dict[str | None, str] = {}
        if naming:
            standard = naming.original if entries.is_imatrix else naming.architecture.standard_name
            self._keys = {standard(key): key for key in entries.moments}

    def find(self, tensor: Tensor) -> Moments | None:
        moments = self._from_imatrix(tensor) if self.entries.is_imatrix else self._own(tensor)
        try:
            if moments:
                moments.check(tensor.shape)
        except QtoolError as error:
            raise _misfit(self.entries, f"for '{tensor.name}', {error}") from None
        return moments

    def _take(self, key: str | None) -> Moments | None:
        if key is None or key not in self.entries.moments:
            return None
        self.used.add(key)
        return self.entries.moments[key]

    def _from_imatrix(self, tensor: Tensor) -> Moments | None:
        name, shape, naming = tensor.name, tensor.shape, self.naming
        key, transposed = name, False
        if naming and name not in self.entries.moments:
            if fused := _FUSED.fullmatch(name):
                keys = [f"blk.{fused[1]}.ffn_{part}_exps.weight" for part in fused[2].split("_")]
                self.used.update(keys)
                key = keys[0]
            else:
                standard = without_expert(naming.architecture.standard_name(name))
                key = self._keys.get(standard, "")
                transposed = naming.architecture.transposes and key.startswith("blk.")
        if not (moments := self._take(key)):
            return None
        means, wanted = moments.diagonal, (*shape[:-2], shape[-2 if transposed else -1])
        if (expert := _EXPERT.search(name)) and not means.size % wanted[-1]:
            start = min(int(expert[1]) * wanted[-1], means.size)
            means = crop(means, (slice(start, min(start + wanted[-1], means.size)),))
        return Moments(
            reshape(means, wanted) if means.size == prod(wanted) else means, transposed=transposed
        )

    def _own(self, tensor: Tensor) -> Moments | None:
        naming, key = self.naming, tensor.name
        if naming and key not in self.entries.moments:
            if origin := naming.origin(tensor.name, tensor.shape):
                return self._converted(naming, tensor, origin)
            key = self._keys.get(naming.architecture.standard_name(key), "")
        self._compare(key, tensor.data)
        return self._take(key)

    def _converted(self, naming: Naming, tensor: Tensor, origin: Origin) -> Moments | None:
        if origin.stacked:
            return self._experts(tensor, origin)
        key = self._keys.get(origin.names[0])
        if key is None and tensor.name == HEAD:
            key = self._keys.get(naming.original(EMBEDDING))
        self._compare(key, transpose(tensor.data) if origin.transposed else tensor.data)
        if not (moments := self._take(key)):
            return None
        sensitivity = moments.sensitivity
        if origin.rows and sensitivity and sensitivity.shape == origin.rows.shape:
            sensitivity = Gathered(sensitivity, 0, origin.rows)
        return replace(moments, sensitivity=sensitivity, transposed=False)

    def _experts(self, tensor: Tensor, origin: Origin) -> Moments | None:
        experts = [self._take(self._keys.get(name)) for name in origin.names]
        if not any(experts):
            return self._fused_experts(tensor)
        stacks: list[Array | None] = []
        for field in ("diagonal", "correlation", "sensitivity"):
            arrays: list[Array | None] = [getattr(own, field, None) for own in experts]
            shapes = {array.shape for array in arrays if array}
            if len(shapes) > 1:
                raise _misfit(self.entries, f"the experts of '{tensor.name}' differ in shape")
            stacks.append(_stack(arrays, shapes.pop()) if shapes else None)
        assert stacks[0]
        return Moments(stacks[0], stacks[1], stacks[2])

    def _fused_experts(self, tensor: Tensor) -> Moments | None:
        """Where the original has its experts stacked, with each one's gate above its up rows."""
        layer, part = re.findall(r"blk\.(\d+)\.ffn_(\w+)_exps", tensor.name)[0]
        for key in self.entries.moments:
            fused = _FUSED.fullmatch(key)
            if fused and fused[1] == layer and part in (parts := fused[2].split("_")):
                moments = self._take(key)
                assert moments and moments.sensitivity
                *stack, rows = whole(moments.sensitivity.shape)
                length = rows.stop // len(parts)
                own = slice(parts.index(part) * length, (parts.index(part) + 1) * length)
                return replace(moments, sensitivity=crop(moments.sensitivity, (*stack, own)))
        return None

    def _compare(self, key: str | None, matrix: Array) -> None:
        """The first row is the first in every order that a converter gives the rows."""
        if (theirs := self.entries.samples.get(key or "")) is not None and len(matrix.shape) == 2:
            ours = first_values(matrix).astype(np.float64)
            if ours.shape == theirs.shape and ours.any() and theirs.any():
                with np.errstate(all="ignore"):
                    self.likeness.append(ours @ theirs / np.sqrt((ours @ ours) * (theirs @ theirs)))


def _stack(arrays: list[Array | None], shape: tuple[int, ...]) -> Array:
    """An expert that no token reached has zeros."""
    nothing = broadcast(constant(0), shape)
    return Stacked([Cast(array, "float32", "inf", "") if array else nothing for array in arrays])
