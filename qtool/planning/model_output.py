"""Choosing how each tensor goes into an output. Nothing is read or written until the end."""

from dataclasses import replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from qtool.arrays import Array, Cast, Packed
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.writing.destination import Destination
from qtool.checkpoints.writing.plan import Plan
from qtool.errors import QtoolError, listing
from qtool.kernels.dtypes import integer_bits
from qtool.kernels.operands import Overflow
from qtool.layouts import writer_for
from qtool.layouts.guards.companions import is_mask_or_positions
from qtool.layouts.writer import Model, Options
from qtool.planning.context import Context
from qtool.planning.entry import Facts, facts_of
from qtool.schemes.fitting.tally import Tally
from qtool.schemes.recipe import Recipe, recipe_for
from qtool.schemes.scaled import Scaled
from qtool.schemes.tensor import Tensor

if TYPE_CHECKING:
    from qtool.schemes.fitting.batches import Encoder
    from qtool.schemes.fitting.moments import Moments


class Output:
    """One model. Each `add_` method takes one tensor and says how it will be stored."""

    def __init__(
        self,
        run: Context,
        source: Checkpoint,
        destination: Destination,
        layout: str | None,
        options: Options,
        prefix: str = "",
    ) -> None:
        self.run, self.source, self.destination, self.prefix = run, source, destination, prefix
        self.float_dtype = source.float_dtype()
        facts = source.config, source.has_config, source.files, source.folder, source.label
        place = destination.container, destination.kind == "folder"
        model = Model(source.tensors, *facts, self.float_dtype, *place, options)
        self.writer = writer_for(layout or destination.format.layout, model)
        self.tensors = self.writer.tensors
        self.selected: list[Tensor] = []
        self.moments: dict[str, Moments] = {}  # from --calibration
        self.plan = Plan(source, destination, self.writer)
        self.written: dict[str, Facts] = {}
        self._holds_one_array = destination.format.holds_one_array
        self.recipe_for = lru_cache(64)(recipe_for)  # a model's tensors have few shapes

    @cached_property
    def _encoder(self) -> "Encoder":
        from qtool.schemes.fitting.batches import Encoder  # which only decoding need not wait for

        return Encoder()

    def names(self, name: str) -> tuple[str, ...]:
        """All that globs may call a tensor."""
        if self.prefix:
            return self.prefix + name, name
        return name, *self.writer.aliases.get(name, ())

    def add_plain(self, tensor: Tensor, data: Array) -> Facts:
        return self._add(Tensor.plain(tensor.name, data, tensor.file))

    def add_cast(self, tensor: Tensor, dtype: str, overflow: Overflow, advice: str) -> Facts:
        """The real values as a float dtype. `advice` is the way out if they overflow it."""
        dtype = self.writer.float_dtype(tensor, dtype)
        same = not tensor.quantized and tensor.type == dtype and overflow != "saturate"
        data = tensor.data if same else Cast(tensor.data, dtype, overflow, advice)
        return self.add_plain(tensor, data)

    def add_encoded(self, tensor: Tensor, recipe: Recipe, measure: bool = True) -> Facts:
        """The real values, quantized. What that loses is noted in `plan.tallies` as they are."""
        tally = self.plan.tallies[tensor.name] = Tally()
        if moments := self.moments.get(tensor.name):
            recipe = replace(recipe, moments=moments)
        scaled = self._encoder.encode(tensor.data, recipe, tally, measure, tensor.file)
        dtype, type = tensor.original_dtype or self.float_dtype, recipe.qtype.name
        made = Tensor(tensor.name, scaled, type, scaled.block_shape, dtype=dtype, file=tensor.file)
        if not self._holds_one_array:
            made.layout, made.stored = self.writer.name, self.writer.store(made)
            return self._add(made)
        container, bits = self.destination.container, recipe.qtype.bits
        if recipe.scale is None:
            raise QtoolError(
                "usage",
                f"a .{container} file has no place for fitted scales; give --scale or --like, "
                "or write .safetensors or .npz",
                self.destination.label,
            )
        assert isinstance(scaled, Scaled)  # block types take no --scale
        codes = (
            Packed(scaled.codes, bits)
            if self.destination.format.holds == "packed" and bits < 8
            else scaled.codes
        )
        return self._add(replace(made, stored={tensor.name: codes}))

    def add_stored(self, tensor: Tensor) -> Facts:
        """A quantized tensor, with the same codes and parameters, in the writer's layout."""
        if tensor.dtype is None:
            tensor = replace(tensor, dtype=self.float_dtype)
        return self._add(replace(tensor, layout=self.writer.name, stored=self.writer.store(tensor)))

    def add_verbatim(self, tensor: Tensor) -> Facts:
        """A tensor's stored arrays as they are."""
        if tensor.quantized:
            return self._add(tensor)
        if tensor.real and self.writer.float_dtype(tensor, tensor.type) != tensor.type:
            return self.add_cast(tensor, tensor.type, "error", "")
        return self.add_plain(tensor, tensor.data)

    def add_unchanged(self, tensor: Tensor) -> Facts:
        """A tensor that the command leaves alone, in a form that the output still describes."""
        return self.add_verbatim(tensor) if self.can_copy(tensor) else self.add_stored(tensor)

    def can_copy(self, tensor: Tensor) -> bool:
        """Whether its stored arrays will mean the same with no config, header or option."""
        if not tensor.quantized:
            return True
        described = tensor.name in self.source.described and not tensor.problem
        return self.source.describes_itself and self.writer.admits(tensor) and not described

    def warn_of_bare_codes(self, tensors: list[Tensor]) -> None:
        if names := [tensor.name for tensor in tensors if is_bare(tensor)]:
            message = (
                f"8- or 16-bit integers with no scale are copied as they are: {listing(names)}"
            )
            self.run.notes.add("no_parameters", "warning", message)

    def _add(self, tensor: Tensor) -> Facts:
        self.plan.tensors.append(tensor)
        facts = self.written[tensor.name] = facts_of(tensor)
        return facts


def is_bare(tensor: Tensor) -> bool:
    """Whether it looks like codes that have lost their parameters."""
    if tensor.quantized or tensor.problem or not 0 < integer_bits(tensor.type) <= 16:
        return False
    return not is_mask_or_positions(tensor.name, tensor.data)
