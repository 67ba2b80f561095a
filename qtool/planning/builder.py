"""Building one model's plan, a tensor at a time. The arrays are lazy, so nothing is read yet."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from qtool.arrays import Array, Cast, Packed
from qtool.checkpoints.writing.plan import Plan
from qtool.errors import QtoolError
from qtool.kernels.dtypes import OUTPUT_FLOATS
from qtool.kernels.operands import Overflow, Shape
from qtool.planning.entry import TensorFacts, facts_of
from qtool.planning.model import PreparedModel
from qtool.schemes.fitting.tally import Tally
from qtool.schemes.recipe import Recipe, recipe_for
from qtool.schemes.scaled import Scaled
from qtool.schemes.settings import Settings
from qtool.schemes.tensor import Tensor

if TYPE_CHECKING:
    from qtool.schemes.fitting.batches import Encoder
    from qtool.schemes.fitting.encoding import Encoded
    from qtool.schemes.moments import Moments

_WIDER_TYPE = "choose a wider type for it"


class Declined(NamedTuple):
    """The layout's loaders would take no such codes for a tensor."""

    reason: str


class PlanBuilder:
    """Each `add_` method takes one tensor into the plan, and says how it will be stored.

    `moments` are the statistics of `--calibration`, by the tensors' names.
    """

    def __init__(self, model: PreparedModel, moments: Mapping[str, "Moments"] | None = None):
        self.model = model
        self.moments = moments or {}
        self.plan = Plan(
            model.source,
            model.destination,
            model.writer,
            made=model.side_files,
            entries=model.header_entries,
        )
        self.written: dict[str, TensorFacts] = {}
        #: The tensors that the layout would not quantize as asked, by the reason.
        self.declined: dict[str, list[str]] = {}
        #: How each quantized tensor is encoded.
        self.recipes: dict[str, Recipe] = {}
        #: Tensors that `--tune` has encoded already, by those recipes.
        self.tuned: Mapping[str, Encoded] = {}
        self._writer = model.writer
        self._holds_one_array = model.destination.format.holds_one_array
        # A model's tensors have few shapes, and those that share a recipe are encoded together.
        self._completed = lru_cache(256)(self._complete)

    @cached_property
    def _encoder(self) -> "Encoder":
        from qtool.schemes.fitting.batches import Encoder  # which only decoding need not wait for

        return Encoder()

    def _complete(self, shape: Shape, given: Settings) -> tuple[Settings, Recipe]:
        settings = self._writer.with_defaults(given)
        recipe = recipe_for(shape, settings, self._writer.usual_blocks(shape))
        method = settings.method or self._writer.usual_method(recipe.qtype)
        return settings, replace(recipe, method=method) if method else recipe

    def recipe(self, tensor: Tensor, given: Settings) -> Recipe | Declined:
        """How the tensor would be encoded, given settings that name no float type."""
        if given.type == "bool":
            raise QtoolError("usage", "quantize does not make booleans; see `qtool elementwise`")
        settings, recipe = self._completed(tensor.shape, given)
        if reason := self._writer.declines(tensor, settings, recipe):
            return Declined(reason)
        if recipe.qtype.name == "nvfp4":
            return replace(recipe, tensor_scale=self._writer.tensor_scale(tensor))
        return recipe

    def float_type(self, tensor: Tensor) -> str:
        """The dtype of a tensor that is left float."""
        is_plain = not tensor.quantized and tensor.type in OUTPUT_FLOATS
        return tensor.type if is_plain else self.model.float_dtype

    def add_as_asked(self, tensor: Tensor, given: Settings) -> TensorFacts:
        """The tensor in the type that the settings name, or as floats if the layout declines."""
        if given.type in OUTPUT_FLOATS:
            return self.add_cast(tensor, given.type, advice=_WIDER_TYPE, is_chosen=True)
        recipe = self.recipe(tensor, given)
        if isinstance(recipe, Declined):
            self.declined.setdefault(recipe.reason, []).append(self.model.prefix + tensor.name)
            return self.add_cast(tensor, self.float_type(tensor), advice=_WIDER_TYPE)
        return self.add_encoded(tensor, recipe, self._completed(tensor.shape, given)[0])

    def add_plain(self, tensor: Tensor, data: Array) -> TensorFacts:
        return self._add(Tensor.plain(tensor.name, data, tensor.file))

    def add_cast(
        self,
        tensor: Tensor,
        dtype: str,
        *,
        overflow: Overflow = "error",
        advice: str = "",
        is_chosen: bool = False,
    ) -> TensorFacts:
        """The real values as a float dtype, or as the one that the layout needs in its place.

        `advice` is the way out if they overflow. `is_chosen` says that the dtype was chosen for
        this very tensor, and not for all alike.
        """
        dtype = self._writer.float_dtype(tensor, dtype, is_chosen)
        same = not tensor.quantized and tensor.type == dtype and overflow != "saturate"
        data = tensor.data if same else Cast(tensor.data, dtype, overflow, advice)
        return self.add_plain(tensor, data)

    def add_encoded(
        self,
        tensor: Tensor,
        recipe: Recipe,
        settings: Settings | None = None,
        *,
        measure: bool = True,
    ) -> TensorFacts:
        """The real values, quantized. `plan.tallies` learns the loss as they are written."""
        if moments := self.moments.get(tensor.name):
            recipe = replace(recipe, moments=moments)
        if tensor.name in self.tuned:
            data, tally = self.tuned[tensor.name]
        else:
            tally = Tally()
            data = self._encoder.encode(tensor.data, recipe, tally, measure, tensor.file)
        self.recipes[tensor.name], self.plan.tallies[tensor.name] = recipe, tally
        encoded = Tensor(
            tensor.name,
            data,
            type=recipe.qtype.name,
            block_shape=data.block_shape,
            dtype=tensor.original_dtype or self.model.float_dtype,
            file=tensor.file,
        )
        if self._holds_one_array:
            encoded.stored = {tensor.name: self._bare_codes(data, recipe)}
            return self._add(encoded)
        return self._add_in_layout(encoded, settings)

    def _bare_codes(self, data: Array, recipe: Recipe) -> Array:
        """The codes alone, for a file that holds one array."""
        destination, bits = self.model.destination, recipe.qtype.bits
        if recipe.scale is None:
            raise QtoolError(
                "usage",
                f"a .{destination.container} file has no place for fitted scales; give --scale or "
                "--like, or write .safetensors or .npz",
                destination.label,
            )
        assert isinstance(data, Scaled)  # block types take no --scale
        is_packed = destination.format.holds == "packed" and bits < 8
        return Packed(data.codes, bits) if is_packed else data.codes

    def add_stored(self, tensor: Tensor) -> TensorFacts:
        """A quantized tensor, with the same codes and parameters, in the writer's layout."""
        return self._add_in_layout(replace(tensor, dtype=tensor.dtype or self.model.float_dtype))

    def add_verbatim(self, tensor: Tensor) -> TensorFacts:
        """A tensor's stored arrays as they are, unless the layout needs another float dtype."""
        if tensor.quantized:
            return self._add(tensor)
        if tensor.real and self._writer.float_dtype(tensor, tensor.type) != tensor.type:
            return self.add_cast(tensor, tensor.type)
        return self.add_plain(tensor, tensor.data)

    def add_unchanged(self, tensor: Tensor) -> TensorFacts:
        """A tensor that the command leaves alone, in a form that the output still describes."""
        return self.add_verbatim(tensor) if self.can_copy(tensor) else self.add_stored(tensor)

    def can_copy(self, tensor: Tensor) -> bool:
        """Whether its stored arrays will mean the same with no config, header or option."""
        if not tensor.quantized:
            return True
        source = self.model.source
        needs_params = tensor.name in source.described and not tensor.problem
        return source.describes_itself and self._writer.admits(tensor) and not needs_params

    def _add_in_layout(self, tensor: Tensor, settings: Settings | None = None) -> TensorFacts:
        """`tensor` is changed, so it must be no tensor of the model's own."""
        tensor.stored, self.plan.forms[tensor.name] = self._writer.store(tensor, settings)
        tensor.layout = self._writer.name
        return self._add(tensor)

    def _add(self, tensor: Tensor) -> TensorFacts:
        self.plan.tensors.append(tensor)
        facts = self.written[tensor.name] = facts_of(tensor)
        return facts
