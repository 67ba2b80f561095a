"""What goes into a conversion, and what comes out of it in each direction."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from qtool.conversion.tensors import Origin
from qtool.errors import Finding
from qtool.formats.gguf.values import Keys
from qtool.jsontext import Json
from qtool.models.side_files import SideFiles
from qtool.schemes.ggml import Blocks
from qtool.schemes.tensor import Tensor


@dataclass(frozen=True)
class ModelFolder:
    """A model as Hugging Face stores it."""

    config: Json
    tensors: Mapping[str, Tensor]
    files: SideFiles | None  # None for weights that lie in no folder


@dataclass(frozen=True)
class GgufFile:
    label: str
    keys: Keys
    tensors: Mapping[str, Tensor]


@dataclass
class Converted:
    """The contents of one GGUF file, before types are chosen for its tensors."""

    keys: Keys
    tensors: dict[str, Tensor]
    #: The names that each tensor had in the source, by which globs find it too.
    source_names: dict[str, tuple[str, ...]]
    #: Given the name of a quantized tensor, its own codes as GGML's blocks. It raises `inexact`
    #: if no GGML type holds them.
    exact_blocks: Callable[[str], Blocks]
    #: What comes before the model's file name. It is "mmproj-" for a vision tower.
    file_prefix: str = ""
    #: By the name of each tensor that a rule made, that rule and the tensors that it took.
    origins: dict[str, Origin] = field(default_factory=dict)
    #: An error among them is a refusal, unless its code is allowed.
    findings: list[Finding] = field(default_factory=list)


@dataclass
class Restored:
    """A GGUF model as the contents of a folder that transformers loads."""

    config: Json
    tensors: dict[str, Tensor]
    #: The names that each tensor had in the GGUF file, by which globs find it too.
    source_names: dict[str, tuple[str, ...]]
    #: The tokenizer, the chat template and the other small files, by name.
    files: dict[str, bytes]
    #: An error among them is a refusal, unless its code is allowed.
    findings: list[Finding] = field(default_factory=list)
