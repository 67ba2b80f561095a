"""What the layouts of other programs share: they hold linear layers, of a few types."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

from qtool.arrays import Array
from qtool.errors import Finding, QtoolError, listing
from qtool.kernels.operands import Shape
from qtool.layouts.writer import LayoutDescription, StoredTensor, Writer, WriteTarget
from qtool.models.linear_layers import HEAD, Layers, fused_with
from qtool.models.roles import module_of
from qtool.schemes.parameters import affine, exactly
from qtool.schemes.recipe import Recipe
from qtool.schemes.scaled import Scaled
from qtool.schemes.settings import Settings
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import TYPES


class StoredLayer(NamedTuple):
    """One linear layer in a layout."""

    #: Its arrays by the last part of their names, codes first.
    parts: dict[str, Array]
    form: Any = None


class LinearWriter(Writer):
    """A subclass names its types, says which blocks it cannot hold, and lays out one layer."""

    types: Collection[str]
    types_in_words: str

    def __init__(self, target: WriteTarget) -> None:
        super().__init__(target)
        self.layers = Layers(target.tensors, target.config)
        #: The dtype in which the layout stores scales.
        self.scale_dtype = "float32"
        if target.container != "safetensors":
            advice = "end DST with .safetensors, or with / for a folder"
            raise self.refusal(f"is for safetensors, not .{target.container}; {advice}")

    def refusal(self, predicate: str) -> QtoolError:
        return QtoolError("unsupported", f"layout {self.name} {predicate}")

    def fault(self, code: str, message: str, tensors: Iterable[Tensor]) -> Finding:
        """That a loader would not run these tensors: a refusal, unless `--allow CODE` is given.

        If the source has them in the very same form, the fault is only copied and is a warning.
        """
        is_copied = all(map(self._is_as_in_source, tensors))
        return Finding(code, "warning" if is_copied else "error", message)

    def _is_as_in_source(self, tensor: Tensor) -> bool:
        source = self.target.tensors.get(tensor.name)
        if source is None or source.quantized != tensor.quantized:
            return False
        form = attrgetter("layout", "type", "block_shape")
        return not tensor.quantized or form(source) == form(tensor)

    def why_float(self, tensor: Tensor, type: str) -> str | None:
        """Why its loaders would take no such codes for this tensor, whatever its blocks."""
        return self.layers.why_float(tensor)

    def misfit(
        self, type: str, shape: Shape, blocks: Shape, settings: Settings | None
    ) -> str | None:
        """Why its loaders cannot take a matrix of this shape in such blocks."""
        return None

    @abstractmethod
    def layer(self, tensor: Tensor, scaled: Scaled, settings: Settings | None) -> StoredLayer:
        """Lay out a weight that the layout can hold."""

    def with_defaults(self, given: Settings) -> Settings:
        type = given.type or "int8"
        self._require_type(type, "choose one of those")
        if given.scale_dtype not in (None, self.scale_dtype):
            raise self.refusal(f"stores these scales as {self.scale_dtype}; omit --scale-dtype")
        return given if TYPES[type].scale_format else replace(given, scale_dtype=self.scale_dtype)

    def declines(self, tensor: Tensor, settings: Settings, recipe: Recipe) -> str | None:
        type = recipe.qtype.name
        reason = self.why_float(tensor, type)
        return reason or self.misfit(type, tensor.shape, recipe.block_shape, settings)

    def store(self, tensor: Tensor, settings: Settings | None) -> StoredTensor:
        advice = "dequantize it, or quantize it anew"
        self._require_type(tensor.type, advice)
        scaled = affine(tensor, self.name)
        reason = self.why_float(tensor, tensor.type)
        if reason == HEAD and self.target.config.get("tie_word_embeddings") is not True:
            reason = None  # it is a linear layer, and others have chosen to quantize it
        reason = reason or self.misfit(tensor.type, scaled.shape, scaled.block_shape, settings)
        if reason:
            raise self.refusal(f"cannot hold it, as {reason}; {advice}")
        parts, form = self.layer(tensor, scaled, settings)
        module = module_of(tensor.name)
        return StoredTensor({f"{module}.{part}": array for part, array in parts.items()}, form)

    def _require_type(self, type: str, advice: str) -> None:
        if type not in self.types:
            raise self.refusal(f"holds {self.types_in_words}, not {type}; {advice}")

    def stored_scale(self, scale: Array) -> Array:
        """The scales in the layout's dtype, refused now if that would round them."""
        if not holds(self.scale_dtype, scale):
            raise QtoolError(
                "inexact",
                f"layout {self.name} stores scales as {self.scale_dtype}, which would round these "
                f"{scale.dtype} ones; have them fitted anew, with `qtool quantize`",
            )
        return exactly(scale, self.scale_dtype)


class ConfiguredWriter(LinearWriter):
    """A layout of transformers and vLLM, which a `config.json` describes."""

    def why_float(self, tensor: Tensor, type: str) -> str | None:
        if tensor.name.endswith(".DenseReluDense.wo.weight"):
            return "transformers casts the input of T5's wo to the dtype of its weight"
        return super().why_float(tensor, type)

    def fused(self, name: str) -> str:
        return f"{fused_with(module_of(name))[0]}.weight" if name.endswith(".weight") else name

    def vllm_warnings(self, objections: list[str], schemes: Mapping[str, object]) -> list[Finding]:
        """These objections of vLLM's, and any layers that it fuses but that differ.

        They are no refusal, since the model is right in transformers and vLLM stops at it.
        `schemes` says how each quantized layer is stored.
        """
        unequal: dict[str, list[str]] = {}
        for layer in schemes:
            layers = [n for n in fused_with(layer) if f"{n}.weight" in self.target.tensors]
            if len({schemes.get(other) for other in layers}) > 1:
                unequal[layers[0]] = layers
        if unequal:
            first, others = next(iter(unequal.values())), len(unequal) - 1
            more = f" (and {others:,} more like them)" if others else ""
            reason = "it fuses these, so they need one scheme: quantize them alike, or none of them"
            objections = [*objections, f"{listing(first)}{more}: {reason}"]
        if not objections:
            return []
        message = f"vLLM will not run this model, though transformers does. {'. '.join(objections)}"
        return [Finding("not_for_vllm", "warning", message)]

    def require_config(self, is_evident: bool) -> None:
        """Without its config, a file is written only if the tensors alone say what they are."""
        if not self.target.is_folder and not is_evident:
            raise self.refusal("needs a config.json to describe this; end DST with / for a folder")

    def describe(self, tensors: list[Tensor], forms: Mapping[str, Any]) -> LayoutDescription:
        if self.target.is_folder:
            return self.describe_folder(tensors, forms)
        message = (
            f"qtool reads this file as it is, but other loaders of {self.name} need a config.json; "
            "end DST with / to write a folder that has one"
        )
        findings = [Finding("no_config", "warning", message)] if forms else []
        return LayoutDescription(findings=findings)

    @abstractmethod
    def describe_folder(self, tensors: list[Tensor], forms: Mapping[str, Any]) -> LayoutDescription:
        """`describe`, where the destination has room for a config."""


def holds(dtype: str, scale: Array) -> bool:
    """Whether a float dtype holds every one of these scales. Reads them if need be."""
    if dtype in (scale.dtype, "float32"):
        return True
    narrow = exactly(scale, dtype)
    try:
        for box in narrow.pieces():
            narrow.read(box)
    except QtoolError as error:
        if error.code != "inexact":
            raise
        return False
    return True
