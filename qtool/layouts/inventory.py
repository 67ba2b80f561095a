"""The stored arrays of a checkpoint, while layouts gather them into logical tensors."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple, NoReturn

from qtool.arrays import Array, Unreadable
from qtool.errors import Finding, QtoolError, Severity
from qtool.formats.base import Contents
from qtool.jsontext import Json, read_object
from qtool.kernels.operands import Rounding, Shape
from qtool.models.config import nested_quantization, quantization_of, side_quantization
from qtool.schemes.scaled import Scaled
from qtool.schemes.settings import Rules, Settings
from qtool.schemes.tensor import Activation, Tensor
from qtool.storage.location import Location


class Decoded(NamedTuple):
    """What a layout makes of some stored arrays."""

    data: Array  # the real values
    type: str
    #: The blocks to report. Needed unless `data` is a `Scaled` whose own blocks tell the truth.
    block_shape: Shape | None = None
    dtype: str | None = None  # the original float dtype, where the layout records one
    rounding: Rounding | None = None


@dataclass
class Inventory:
    """Layouts take arrays from `arrays` by claiming them; what is left is plain."""

    files: list[Contents]
    params: Rules = field(default_factory=Rules)
    config: Json = field(default_factory=dict)
    folder: Location | None = None  # where side files are
    #: Names that an index lists but no file at hand holds, with the shard said to hold each.
    absent: Mapping[str, str] = field(default_factory=dict)
    #: The only tensors whose values will be read, where looking at the others' data is dear.
    wanted: set[str] | None = None

    def __post_init__(self) -> None:
        self.arrays = {name: a for contents in self.files for name, a in contents.arrays.items()}
        self.origin = {name: contents for contents in self.files for name in contents.arrays}
        self.tensors: list[Tensor] = []
        self.activations: list[Activation] = []
        self.dropped: list[str] = []
        #: Why no tensor of the checkpoint can be trusted. Only `inspect` and `check` go on.
        self.problems: list[QtoolError] = []
        self.findings: list[Finding] = []
        self.consulted: set[str] = set()
        #: The description of the quantization, and the file that has it.
        self.quantization: Json = {}
        self.declarer = "config.json"
        #: Files that describe the model as well as its quantization, as config.json does.
        self.side_configs: dict[str, Json] = {}
        #: What, besides a config or a stray scale, says that FP8 weights have scales.
        self.implies_scales = ""
        #: The weights whose inputs have a stored scale, by the config: its name, and the array.
        self.input_scales: dict[str, tuple[str, Array | None]] = {}

    @property
    def method(self) -> str:
        """The config's `quant_method`, in lower case; '' if there is none."""
        return str(self.quantization.get("quant_method") or "").lower()

    def stored(self, name: str) -> Array:
        """A stored array, claimed or not: tensors may share a scale."""
        if name not in self.origin:
            shard = (
                f", which the index places in {self.absent[name]}" if name in self.absent else ""
            )
            raise QtoolError("undecodable", f"it needs the missing tensor '{name}'{shard}")
        return self.origin[name].arrays[name]

    def side_file(self, name: str) -> Json | None:
        """A JSON file beside the weights, if it is there."""
        if self.folder is None or not (self.folder / name).is_file():
            return None
        return read_object(self.folder / name)

    def read_description(self, side_files: Iterable[str], configs: Iterable[str]) -> None:
        """Find how the model is quantized: in its config, else in one of these files.

        `configs` have names that anyone may use for anything, so one that is broken is passed over.
        """
        self.quantization = quantization_of(self.config)
        for name in side_files:
            if not self.quantization and (found := side_quantization(self.side_file(name) or {})):
                self.quantization, self.declarer = found, name
        for name in configs:
            with suppress(QtoolError):
                if found := nested_quantization(document := self.side_file(name) or {}):
                    self.side_configs[name] = document
                    if not self.quantization:
                        self.quantization, self.declarer = found, name

    def facts(self, name: str) -> Settings:
        """What `--params` says about a logical tensor."""
        self.consulted.add(name)
        return self.params.get(name)

    def claim(
        self, name: str, layout: str | None, stored: Iterable[str], build: Callable[[], Decoded]
    ) -> None:
        """Make the tensor `name` of those `stored` arrays that exist, the codes first.

        If `build` raises a QtoolError, the tensor is listed with that as its problem.
        """
        arrays = {part: self.stored(part) for part in stored if part in self.origin}
        first, codes = next(iter(arrays.items()))
        try:
            made = build()
        except QtoolError as error:
            made = Decoded(Unreadable(codes.shape, codes.dtype, error), codes.dtype, codes.shape)
        for part in arrays:
            self.arrays.pop(part, None)
        block_shape = made.block_shape
        if block_shape is None and isinstance(made.data, Scaled):
            block_shape = made.data.block_shape
        file = self.origin[first].file.label
        layout = None if block_shape is None else layout
        facts = made.type, block_shape, layout, arrays, made.dtype, file, made.rounding
        self.tensors.append(Tensor(name, made.data, *facts))

    def reject(self, name: str, error: QtoolError) -> None:
        """List an array that nobody claimed as a tensor that cannot be read."""

        def build() -> NoReturn:
            raise error

        self.claim(name, None, [name], build)

    def withdraw(self, position: int, error: QtoolError) -> None:
        """Make one of `tensors` unreadable, unless it has a problem already."""
        tensor = self.tensors[position]
        if not tensor.problem:
            unreadable = Unreadable(tensor.shape, tensor.type, error)
            self.tensors[position] = replace(tensor, data=unreadable)

    def drop(self, *names: str) -> None:
        """Set aside those of these arrays that exist: they describe activations, or are markers."""
        self.dropped += [name for name in names if self.arrays.pop(name, None)]

    def refuse(self, code: str, message: str) -> None:
        """Stop every command that would read values."""
        self.problems.append(QtoolError(code, message))

    @contextmanager
    def tolerating(self) -> Iterator[None]:
        """`refuse` with any QtoolError that escapes, so that the tensors can still be listed."""
        try:
            yield
        except QtoolError as error:
            if all(error.message != known.message for known in self.problems):
                self.problems.append(error)

    def report(self, code: str, severity: Severity, message: str) -> None:
        """Tell the user and go on. Only `check` treats an `error` as more than a warning."""
        self.findings.append(Finding(code, severity, message))
