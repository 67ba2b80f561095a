"""Between a GGUF tensor and the Hugging Face tensors that it is made of: names and row order."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from qtool.arrays import Array, Generated, crop, reshape
from qtool.arrays.boxes import whole
from qtool.errors import QtoolError, counted
from qtool.formats.base import require_count
from qtool.kernels.operands import Data, Shape
from qtool.models.architectures import ARCHITECTURES, Architecture
from qtool.schemes.ggml import Blocks
from qtool.schemes.tensor import Tensor

EMBEDDING, HEAD = "token_embd.weight", "output.weight"

#: Masks and rotary frequencies, which follow from the config, so that each side has its own.
DERIVED = re.compile(
    r"rope_(freqs|factors_long|factors_short)\.weight"
    r"|(.*\.)?rotary_emb(_local)?\.(original_)?inv_freq"
    r"|.*\.(attn|attention)\.(masked_)?bias"
)
#: The parts of a multimodal model that llama.cpp keeps in a file of their own.
VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*")

_CONVERTED = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")
_EXPERT = re.compile(r"(?<=\.experts\.)(0|[1-9]\d{0,8})(?=\.)")
_FUSED_EXPERTS = re.compile(r".*\.(\d+)\.\w+\.experts\.(gate_up|down)_proj(\.weight)?")


class Origin(NamedTuple):
    """What a GGUF tensor is made of. Its columns are always the layer's inputs, in their order."""

    names: tuple[str, ...]  # one, or one for each expert
    stacked: bool = False  # whether its first axis runs over `names`
    transposed: bool = False  # whether the original is `[inputs, outputs]`
    rows: Array | None = None  # row `i` is the original's output `rows[i]`
    original_rows: Array | None = None  # the original's output `i` is row `original_rows[i]`
    offset: float = 0  # added to every value


@dataclass(frozen=True)
class Naming:
    """The names of one model: its architecture, and the keys of its header."""

    architecture: Architecture
    values: Mapping[str, Any]

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Naming | None":
        architecture = ARCHITECTURES.get(str(values.get("general.architecture")))
        return cls(architecture, values) if architecture else None

    def count(self, key: str, default: int = 0) -> int:
        key = f"{self.architecture.name}.{key}"
        value = self.values.get(key, default)
        if not isinstance(value, int) or value < 0:
            raise QtoolError("damaged", f"{key} is {value!r:.60}, which is not a count")
        return value

    def original(self, name: str) -> str | None:
        """The standard name of a GGUF tensor, with `{}` for the number of an expert."""
        if not (match := _CONVERTED.fullmatch(name)):
            return None
        (layer, module, kind), model = match.groups(), self.architecture
        if layer is not None:
            found = {**model.modules, **model.dense, **model.mixture}.get(module)
            return found and f"{model.root}.{model.layers}.{layer}.{found}.{kind}"
        if module in model.outside:
            return f"{model.root}.{model.outside[module]}.{kind}"
        return f"{model.head}.{kind}" if name == HEAD else None

    def origin(self, name: str, shape: Shape) -> Origin | None:
        """None for a tensor that the original does not have."""
        original, model = self.original(name), self.architecture
        if original is None:
            return None
        if "{}" in original:
            if len(shape) != 3:
                return None
            require_count(shape[0])
            return Origin(tuple(map(original.format, range(shape[0]))), stacked=True)
        module = name.split(".")[-2]
        transposed = model.transposes and name.startswith("blk.") and len(shape) == 2
        offset = model.norm_offset if name.endswith("_norm.weight") else 0
        origin = Origin((original,), transposed=transposed, offset=offset)
        heads = self.count("attention.head_count")
        if model.interleaves and module in ("attn_q", "attn_k"):
            heads = heads if module == "attn_q" else self.count("attention.head_count_kv", heads)
            return _reordered(origin, shape, 2, _part_length(name, shape, heads, 2), 1)
        if model.fuses_by_head and module == "attn_qkv":
            return _reordered(origin, shape, heads, 3, _part_length(name, shape, heads, 3))
        return origin

    def modules(self) -> Iterator[str]:
        """llama.cpp's name for every module that the model has, in the order of the file."""
        model = self.architecture
        feed_forward = model.mixture if self.count("expert_count") else model.dense
        require_count(self.count("block_count") * len(model.modules))
        yield from (module for module in model.outside if module != "output_norm")
        for layer in range(self.count("block_count")):
            yield from (f"blk.{layer}.{module}" for module in (*model.modules, *feed_forward))
        yield from ("output_norm", "output")

    def one_by_one(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The original's tensors, with experts that it stores stacked each under its own name."""
        found: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            match = _FUSED_EXPERTS.fullmatch(name) if self.architecture.mixture else None
            parts = match[2].split("_") if match else []
            if (
                not match
                or tensor.problem
                or len(tensor.shape) != 3
                or tensor.shape[1] % len(parts)
            ):
                found[name] = tensor
                continue
            require_count(tensor.shape[0])
            rows = tensor.shape[1] // len(parts)
            for position, part in enumerate(parts):
                original = self.original(f"blk.{match[1]}.ffn_{part}_exps.weight") or name
                span = slice(position * rows, (position + 1) * rows)
                for number in range(tensor.shape[0]):
                    found[original.format(number)] = expert(tensor, number, span)
        return found


def without_expert(name: str) -> str:
    """The name with `{}` for the number of its expert, as `Naming.original` gives it."""
    return _EXPERT.sub("{}", name)


def _part_length(name: str, shape: Shape, heads: int, parts: int) -> int:
    rows = shape[0] if shape else 0
    if not heads or not rows or rows % (parts * heads):
        raise QtoolError(
            "damaged",
            f"the model claims {counted(heads, 'head')} for the {rows} rows of '{name}', "
            "which cannot be, so llama.cpp's order of those rows is not known",
        )
    return rows // (parts * heads)


def _reordered(origin: Origin, shape: Shape, outer: int, inner: int, run: int) -> Origin:
    """The original's rows are `[..., outer, inner, run]`, and llama.cpp swaps outer and inner."""
    return origin._replace(
        rows=Generated(shape[:1], "int64", partial(_swapped, outer, inner, run)),
        original_rows=Generated(shape[:1], "int64", partial(_swapped, inner, outer, run)),
    )


def _swapped(outer: int, inner: int, run: int, rows: Data) -> Data:
    within = rows % (outer * inner * run) // run
    moved: Data = rows + (within % outer * inner + within // outer - within) * run
    return moved


def expert(tensor: Tensor, number: int, rows: slice | None = None) -> Tensor:
    """One matrix of a stack, or some of its rows."""

    def pick(data: Array) -> Array:
        _, every_row, columns = whole(data.shape)
        one = crop(data, (slice(number, number + 1), rows or every_row, columns))
        return reshape(one, one.shape[1:])

    one = with_rows(tensor, pick)
    share = one.size * tensor.nbytes // max(tensor.size, 1)
    return replace(
        one,
        name=f"{tensor.name}[{number}]",
        block_shape=tensor.block_shape and tensor.block_shape[1:],
        stored={tensor.name: Array((share,), "uint8")},  # only so that its bytes are counted
    )


def with_rows(tensor: Tensor, choose: Callable[[Array], Array]) -> Tensor:
    """Whole rows are chosen while they are still blocks, which are smaller than their values."""
    data = tensor.data
    if isinstance(data, Blocks) and len(data.shape) > 1:
        return replace(tensor, data=Blocks(choose(data.data), data.block))
    return replace(tensor, data=choose(data))
