"""What a command asks of a layout in order to write it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from qtool.arrays import Array
from qtool.errors import Finding
from qtool.jsontext import Json
from qtool.kernels.operands import Shape
from qtool.schemes.recipe import Recipe
from qtool.schemes.settings import Settings
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import QType


@dataclass(frozen=True, kw_only=True)
class WriteTarget:
    """What a writer knows of the whole model and of its destination."""

    tensors: Mapping[str, Tensor]  # as they are before this command changes any
    config: Json
    has_config: bool
    dtype: str  # the float dtype in which the model will be loaded
    container: str
    is_folder: bool  # whether the destination has room for a config
    activations: str | None = None  # `--activations`
    #: From `--calibration`, by a matrix's name: the largest magnitude among its inputs.
    input_peaks: Mapping[str, float] = field(default_factory=dict)
    keeps_codes: bool = False  # whether quantized tensors must keep their codes and scales


class StoredTensor(NamedTuple):
    """A quantized tensor in a layout."""

    #: Lazy arrays by name, codes first.
    arrays: dict[str, Array]
    #: What the header or the config must say of it. Only the writer that made it looks inside.
    form: Any = None


class ShardContents(NamedTuple):
    """One of the files of an output."""

    tensors: list[Tensor]
    inherited: dict[str, str]  # the source's header entries that are still true
    number: int  # from 0
    shard_count: int
    all_tensors: list[Tensor]  # those of all the files
    forms: Mapping[str, Any]  # from `store`, by the tensor's name


class LayoutDescription(NamedTuple):
    """What a writer has to say of a whole output."""

    #: The entry for `config.json`.
    quantization_config: Json | None = None
    #: The dtype that `config.json` must name, where the layout depends on it.
    config_dtype: str | None = None
    #: An error among them is a refusal, unless its code is allowed.
    findings: Sequence[Finding] = ()
    #: Other entries for `config.json`.
    more_config: Json | None = None
    #: What they are all added to, if not to the source's config.
    base_config: Json | None = None


class Writer(ABC):
    """A layout being written. Whatever it cannot hold, it refuses before any data is written.

    No method changes the writer, so they may be called in any order and as often as a budget
    likes. What is learnt of a tensor travels in its `form`, and the plan hands that back.
    """

    name: str
    #: The flags that apply to it, of those that only some layouts take.
    takes: tuple[str, ...] = ()
    #: Whether it makes a folder into a model for another runtime, such as llama.cpp. A fault in
    #: the model's description is then a refusal, and otherwise a warning.
    is_for_another_runtime = False

    def __init__(self, target: WriteTarget) -> None:
        self.target = target

    # Choosing.

    def choices(self) -> tuple[str, ...]:
        """The types that all the layout's loaders run, among which a budget may choose."""
        return ()

    def fused(self, name: str) -> str:
        """A key shared by the tensors that a loader joins, and which so need one type."""
        return name

    def with_defaults(self, given: Settings) -> Settings:
        """The user's settings over this layout's own, refused if it can never hold them."""
        return given

    def usual_blocks(self, shape: Shape) -> Shape | None:
        """The blocks of a tensor whose settings name none, if not those of its type."""
        return None

    def usual_method(self, qtype: QType) -> str | None:
        """How scales are fitted with no `--method` and no statistics, if not as elsewhere."""
        return None

    def tensor_scale(self, tensor: Tensor) -> Array | None:
        """nvfp4's factor for a whole tensor, unless that may be fitted to the tensor alone."""
        return None

    def declines(self, tensor: Tensor, settings: Settings, recipe: Recipe) -> str | None:
        """Why this tensor must stay float, as in "its loaders take only linear layers"."""
        return None

    def float_dtype(self, tensor: Tensor, wanted: str, is_chosen: bool = False) -> str:
        """The dtype in which to store a tensor that is to be `wanted`, or is that already.

        `is_chosen` says that the dtype was chosen for this very tensor, as by a rule.
        """
        return wanted

    # Storing.

    def admits(self, tensor: Tensor) -> bool:
        """Whether a tensor that describes itself may be copied in its own layout."""
        return False

    def adapted(self, tensor: Tensor) -> Tensor:
        """The same values, described in a way that the layout can hold."""
        return tensor

    @abstractmethod
    def store(self, tensor: Tensor, settings: Settings | None) -> StoredTensor:
        """Hold a quantized tensor exactly. `settings` encoded it, unless its codes are kept.

        Codes that are made on demand are made once under the views that keep their source's
        `pieces`: `Packed`, `Mapped`, and `reinterpret` to a dtype of the same size.
        """

    def metadata(self, shard: ShardContents) -> Any:
        """What the container's sink is to put in the file's header."""
        return shard.inherited | {"format": shard.inherited.get("format", "pt")}

    def describe(self, tensors: list[Tensor], forms: Mapping[str, Any]) -> LayoutDescription:
        """Given every tensor that is written, and the forms of those that `store` was given."""
        return LayoutDescription()

    # Sizing.

    def header_overhead(self) -> int:
        """What the first file's header takes, if that is much, before any tensor is added."""
        return 0

    def header_bytes(self, tensor: Tensor) -> int:
        """At least what the tensor adds to a file's header."""
        return sum(128 + len(name) for name in tensor.stored)
