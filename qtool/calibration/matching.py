"""Which statistics are a tensor's, under either side's names, and whether they are this model's."""

from collections.abc import Mapping
from math import prod

import numpy as np

from qtool.arrays import Array, reshape
from qtool.calibration.fingerprints import match_by_squares
from qtool.calibration.reading import Entries
from qtool.calibration.rearranging import rearranged
from qtool.calibration.statistics import first_values
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.conversion.pairing import pairing_model
from qtool.errors import QtoolError, listing, reason_of
from qtool.kernels.operands import Shape
from qtool.models.gguf_names import EMBEDDING, HEAD
from qtool.models.identify import model_of_folder
from qtool.models.rules.architecture import Architecture
from qtool.models.rules.steps import run_backward, run_forward
from qtool.models.rules.tensors import TensorRule
from qtool.schemes.moments import Moments
from qtool.schemes.tensor import Tensor

#: The cosine between sampled weights. Fine-tuning and quantizing stay far above it.
_LEAST_LIKENESS = 0.5
#: A head may be tied by one side, and an embedder's folder keeps its dense layers apart.
_OPTIONAL_MODULES = ("lm_head.", "dense_")


def match(
    entries: Entries, source: Checkpoint, tensors: Mapping[str, Tensor]
) -> dict[str, Moments]:
    """Statistics in the shape and row order of each of `tensors` that has any.

    Those are the source's own tensors, or the same model's as a GGUF file has them.
    """
    matrices = {
        t.name: t for t in tensors.values() if len(t.shape) > 1 and t.size and not t.problem
    }
    model = _model(entries, source, tensors)
    matcher = _Matcher(entries, matrices)
    matcher.match_by_name(model)
    if model:
        matcher.match_by_rules(model)
    found = matcher.checked()
    if not found and not model and source.container == "gguf" and entries.column_squares:
        if found := match_by_squares(entries, matrices):
            return found
        raise _misfit(entries, f"no matrix of {source.label} has the weights that were measured")
    unused = [name for name in entries.moments if name not in matcher.used]
    unused = [name for name in unused if name != HEAD and not name.startswith(_OPTIONAL_MODULES)]
    is_part = source.single or (not source.is_folder and source.config)
    if not found or (unused and not is_part):
        why = f"{source.label} has nothing like {listing(unused or entries.moments)}"
        if model is None and entries.is_imatrix != (source.container == "gguf"):
            why += ", and qtool does not know llama.cpp's names for its architecture"
        raise _misfit(entries, why)
    if matcher.likeness and np.mean(matcher.likeness) < _LEAST_LIKENESS:
        raise _misfit(entries, f"the shapes are those of {source.label}, but the weights are not")
    return found


def _misfit(entries: Entries, why: str) -> QtoolError:
    message = f"these statistics do not fit the model: {why}; calibrate this model"
    return QtoolError("other_model", message, entries.label)


def _model(
    entries: Entries, source: Checkpoint, tensors: Mapping[str, Tensor]
) -> Architecture | None:
    """The model, with rules that follow the forms in which each side has its tensors."""
    if entries.is_imatrix and source.container == "gguf":
        return None  # both sides have the same names, whatever the settings
    measured = {name: _matrix_of(name, moments) for name, moments in entries.moments.items()}
    if source.container == "gguf":
        return pairing_model(source.files[0].facts.keys(), tensors, {}, measured)
    if entries.is_imatrix:
        return model_of_folder(source.config, source.tensors, in_gguf=entries.moments)
    return model_of_folder(source.config, measured)


def _matrix_of(name: str, moments: Moments) -> Tensor | None:
    """A placeholder with the shape of the tensor that was measured, if the statistics tell it."""
    if not (moments.sensitivity and moments.sensitivity.shape and moments.diagonal.shape):
        return None
    (*stack, inputs), outputs = moments.diagonal.shape, moments.sensitivity.shape[-1]
    matrix = (inputs, outputs) if moments.transposed else (outputs, inputs)
    return Tensor.plain(name, Array((*stack, *matrix), "float32"))


class _Matcher:
    def __init__(self, entries: Entries, matrices: Mapping[str, Tensor]) -> None:
        self.entries = entries
        self.matrices = matrices
        self.found: dict[str, Moments] = {}
        self.used: set[str] = set()
        self.likeness: list[float] = []

    def match_by_name(self, model: Architecture | None) -> None:
        """Entries that have a tensor's name, perhaps as another class of the model spells it."""
        keys = {model.standard_name(key): key for key in self.entries.moments} if model else {}
        for name, tensor in self.matrices.items():
            key = name if name in self.entries.moments else None
            key = key or (keys.get(model.standard_name(name)) if model else None)
            if moments := self._take(key, tensor.shape):
                self.found[name] = moments
                self._compare_weights(key, tensor.data)

    def match_by_rules(self, model: Architecture) -> None:
        """Entries that have the names of the other side of the conversion."""
        other_side = self.matrices if self.entries.is_imatrix else self.entries.moments
        names = {model.standard_name(name): name for name in other_side}
        for rule in model.rules:
            try:
                if self.entries.is_imatrix:
                    self._from_gguf_names(rule, names)
                else:
                    self._to_gguf_names(rule, names)
            except QtoolError as error:
                why = f"for {listing(rule.targets)}, {reason_of(error)}"
                raise _misfit(self.entries, why) from None
        has_plain_head = HEAD in self.matrices and HEAD not in self.found
        if has_plain_head and EMBEDDING in self.found and not self.entries.is_imatrix:
            self.found[HEAD] = self.found[EMBEDDING]

    def checked(self) -> dict[str, Moments]:
        for name, moments in self.found.items():
            try:
                moments.check(self.matrices[name].shape)
            except QtoolError as error:
                raise _misfit(self.entries, f"for '{name}', {error}") from None
        return {name: self.found[name] for name in self.matrices if name in self.found}

    def _to_gguf_names(self, rule: TensorRule, keys: Mapping[str, str]) -> None:
        if not all(name in self.matrices for name in rule.targets):
            return
        sources = run_backward(rule.steps, [self.matrices[name].data for name in rule.targets])
        if len(sources) != len(rule.sources):
            raise QtoolError("shape", "the number of experts differs")
        own_keys, shapes = [keys.get(name) for name in rule.sources], [s.shape for s in sources]
        statistics = list(map(self._take, own_keys, shapes))
        if len(sources) == 1:
            self._compare_weights(own_keys[0], sources[0])
        if rule.steps:
            statistics = rearranged(rule.steps, shapes, statistics)
        self._keep(rule.targets, statistics)

    def _from_gguf_names(self, rule: TensorRule, stored_names: Mapping[str, str]) -> None:
        """A lone shard may have only some of a layer's experts, so shapes go by the first."""
        names = tuple(stored_names.get(name, "") for name in rule.sources)
        present = [self.matrices[name] for name in names if name and name not in self.found]
        if not present:
            return
        shapes = rule.sources.values() if len(names) > 1 else [present[0].shape]
        placeholders = [Array(shape, "float32") for shape in shapes]
        target_shapes = [array.shape for array in run_forward(rule.steps, placeholders)]
        statistics = list(map(self._take, rule.targets, target_shapes))
        if rule.steps:
            statistics = rearranged(rule.steps, target_shapes, statistics, backward=True)
        self._keep(names, statistics)

    def _keep(self, names: tuple[str, ...], statistics: list[Moments | None]) -> None:
        pairs = zip(names, statistics, strict=True)
        self.found |= {name: moments for name, moments in pairs if name and moments}

    def _take(self, key: str | None, shape: Shape) -> Moments | None:
        """An imatrix has its means flat, with a stack's matrices one after the other."""
        if key is None or key not in self.entries.moments:
            return None
        self.used.add(key)
        moments, stacked = self.entries.moments[key], (*shape[:-2], shape[-1])
        if self.entries.is_imatrix and moments.diagonal.size == prod(stacked):
            return Moments(reshape(moments.diagonal, stacked))
        return moments

    def _compare_weights(self, key: str | None, matrix: Array) -> None:
        """Note how like the matrix is to the one that the statistics were measured on."""
        if (theirs := self.entries.samples.get(key or "")) is not None and len(matrix.shape) == 2:
            ours = first_values(matrix).astype(np.float64)
            if ours.shape == theirs.shape and ours.any() and theirs.any():
                with np.errstate(all="ignore"):
                    self.likeness.append(ours @ theirs / np.sqrt((ours @ ours) * (theirs @ theirs)))
