"""Writing GGUF, from a Hugging Face model or from another GGUF file."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from qtool.arrays import Array, Mapped, reshape
from qtool.conversion.edits import edited, parse_edits, without
from qtool.errors import Finding, QtoolError, blame, counted, listing
from qtool.formats.base import Contents
from qtool.formats.gguf.values import Keys, alignment_of, plain_values, value_of
from qtool.formats.gguf.writing import SPLIT_KEYS, Description
from qtool.kernels.dtypes import FLOAT8
from qtool.kernels.ggml import BlockType
from qtool.layouts.producers.gguf import TRUE_SHAPE, mixes
from qtool.layouts.writer import Model, Part, Writer
from qtool.models.gguf_names import Naming
from qtool.schemes.ggml import Blocks
from qtool.schemes.recipe import Recipe
from qtool.schemes.settings import Settings
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import TYPES

_TYPES = tuple(name for name, qtype in TYPES.items() if qtype.block_type)


class GgufWriter(Writer):
    name = "gguf"
    takes = ("pure", "set", "unset")

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._edits = parse_edits(model.options.set)
        self._source: Contents | None = None
        self._blocks: dict[str, BlockType] = {}
        self._mix: mixes.Mix | None = None  # if `--type` named one
        self._quantizes = False
        with blame(model.label):
            is_gguf = any(contents.container == "gguf" for contents in model.files)
            keys = self._take_gguf() if is_gguf else self._take_folder()
        self._keys = without(edited(keys, self._edits), model.options.unset)
        self._values = plain_values(self._keys)
        self._alignment = alignment_of(self._values)

    def _take_gguf(self) -> Keys:
        self._source, *others = self.model.files
        if others:
            raise QtoolError("usage", "a GGUF file is written from one other; name that file")
        header = self._source.facts
        self.tensors = {
            name: self._as_stored(tensor) if TRUE_SHAPE + name in header.values else tensor
            for name, tensor in self.tensors.items()
        }
        return {key: value for key, value in header.keys().items() if key not in SPLIT_KEYS}

    def _as_stored(self, tensor: Tensor) -> Tensor:
        """ComfyUI's rows of 256 again, for the key with the true shape is kept."""
        assert self._source
        rows, block = self._source.arrays[tensor.name], self._source.facts.types.get(tensor.name)
        shape = Blocks(rows, block).shape if block else rows.shape
        if tensor.problem:
            return tensor
        blocks = tensor.block_shape and (*[1] * (len(shape) - 1), tensor.block_shape[-1])
        return replace(tensor, data=reshape(tensor.data, shape), block_shape=blocks)

    def _take_folder(self) -> Keys:
        from qtool.conversion.converted import ModelFolder
        from qtool.conversion.to_gguf import to_gguf
        from qtool.models.side_files import SideFiles

        files = SideFiles(self.model.folder) if self.model.folder else None
        converted = to_gguf(ModelFolder(self.model.config, self.tensors, files), self._edits)[0]
        self.tensors, self.aliases = converted.tensors, converted.source_names
        self._exact_blocks = converted.exact_blocks
        self.findings += converted.findings
        return converted.keys

    def mix(self, type: str | None, calibrated: bool) -> Mapping[str, str]:
        mix = mixes.mix_named(type or "Q8_0")
        self._mix, self._quantizes = mix if type else None, True
        shapes = {name: tensor.shape for name, tensor in self.tensors.items()}
        wanted = mixes.Mixer(mix, shapes, self._values, calibrated).types()
        wanted = {name: kind for name, kind in wanted.items() if self.tensors[name].real}
        if self.model.options.pure:
            wanted = dict.fromkeys(wanted, mix.type)
        elif mix.name == "Q2_K_S" and not calibrated:
            self._warn("uncalibrated", "Q2_K_S is meant to be made with --calibration")
        if mix.type != "float32":
            self._spare_wide(wanted)
        if mix.type in _TYPES and any(self.tensors[name].quantized for name in wanted):
            message = "the source is already quantized, so its errors and the new ones add up"
            self._warn("requantized", f"{message}; start from the float model if you have it")
        types = {name: mixes.fitted(kind, shapes[name]) for name, kind in wanted.items()}
        if short := Counter(types[name] for name in types if types[name] != wanted[name]):
            instead = ", ".join(f"{kind} for {count:,}" for kind, count in short.most_common())
            message = f"the rows of {counted(short.total(), 'tensor')} do not fill the blocks"
            self.findings.append(Finding("fallback", "note", f"{message}; used {instead}"))
        # Encoding blocks again as the same type could only lose.
        return {n: kind for n, kind in types.items() if not type or kind != self.tensors[n].type}

    def _spare_wide(self, wanted: dict[str, str]) -> None:
        """A converter leaves a matrix F32 among narrower ones only if a kernel needs that."""
        wide = [name for name in wanted if self.tensors[name].type == "float32"]
        if 0 < len(wide) < len(wanted) and Naming.of(self._values) is None:
            for name in wide:
                del wanted[name]
            self._warn(
                "left_float",
                f"{counted(len(wide), 'tensor')} left F32 as in the source, since some kernels "
                f"need that and qtool does not know this architecture: {listing(wide)}",
            )

    def choices(self) -> tuple[str, ...]:
        return _TYPES

    def settings(self, given: Settings) -> Settings:
        type = "MXFP4" if given.type == "mxfp4" else given.type or "Q8_0"
        if type not in _TYPES:
            message = f"GGUF has no type {type}; choose from {', '.join(_TYPES)}, F16, BF16, F32"
            raise QtoolError("usage", message)
        return replace(given, type=type)

    def declines(self, tensor: Tensor, recipe: Recipe) -> str | None:
        return "llama.cpp takes vectors only as F32" if len(tensor.shape) < 2 else None

    def float_dtype(self, tensor: Tensor, wanted: str) -> str:
        is_unchanged = wanted == tensor.type
        if self._source and is_unchanged:
            return wanted
        if wanted == "float64":
            advice = "narrow it first: qtool dequantize SRC DST --cast floats --dtype float32"
            raise QtoolError("inexact", f"llama.cpp does not run float64; {advice}")
        is_ruled = self._quantizes and not is_unchanged and len(tensor.shape) > 1
        if not is_ruled and not mixes.is_quantized_by_llama(tensor.name, tensor.shape):
            return "float32"
        return "bfloat16" if wanted in FLOAT8 else wanted

    def adapted(self, tensor: Tensor) -> Tensor:
        if self._source:
            return tensor
        blocks = self._exact_blocks(tensor.name)
        return replace(tensor, data=blocks, type=blocks.type, block_shape=blocks.block_shape)

    def store(self, tensor: Tensor) -> dict[str, Array]:
        name, data = tensor.name, tensor.data
        if isinstance(data, Blocks) and data is not self.tensors[name].data:
            self._blocks[name] = data.block
            return {name: data.data}
        if not self._source:
            return self.store(self.adapted(tensor))
        if block := self._source.facts.types.get(name):
            if not isinstance(data, Blocks | Mapped) and TRUE_SHAPE + name not in self._values:
                raise QtoolError("inexact", "its blocks cannot be kept with the axes reordered")
            self._blocks[name] = block
        return dict(tensor.stored)

    def header_overhead(self) -> int:
        return 256 + sum(8 + len(k.encode()) + len(v.data) for k, v in self._keys.items())

    def header_bytes(self, tensor: Tensor) -> int:
        return sum(256 + 2 * self._alignment + len(name.encode()) for name in tensor.stored)

    def metadata(self, part: Part) -> Description:
        keys = dict(self._keys)
        if not part.number:
            self._describe_types(keys, part.whole)
        blocks = {
            t.name: self._blocks[t.name]
            for t in part.tensors
            if t.quantized and t.name in self._blocks
        }
        whole = Description(keys, blocks)
        if part.of == 1:
            return whole
        return whole.part(part.number, part.of, sum(len(tensor.stored) for tensor in part.whole))

    def _describe_types(self, keys: Keys, tensors: list[Tensor]) -> None:
        """Write anew the keys that say how the file is quantized, unless it is as it was."""
        if self._source and all(t.data is self.tensors[t.name].data for t in tensors):
            return
        sizes, delicate = Counter[str](), []
        for tensor in tensors:
            block = self._blocks.get(tensor.name) if tensor.quantized else None
            if mixes.is_quantized_by_llama(tensor.name, tensor.shape):
                sizes[block.name if block else tensor.type] += tensor.size
            elif block and not self.tensors[tensor.name].quantized:
                delicate.append(tensor.name)
        if delicate:
            message = f"{listing(delicate)} is quantized, which llama-quantize never does"
            self._warn("delicate", f"{message}; the model may suffer or fail to run")
        commonest = (
            mixes.BY_TYPE[type] for type, _ in sizes.most_common() if type in mixes.BY_TYPE
        )
        mix = self._mix or next(commonest, mixes.BY_TYPE["float32"])
        for key in [key for key in keys if key.startswith("quantize.") and key not in self._edits]:
            del keys[key]
        written = {"general.file_type": mix.number, "general.quantization_version": 2}
        keys |= {key: value_of(value) for key, value in written.items() if key not in self._edits}

    def _warn(self, code: str, message: str) -> None:
        if (finding := Finding(code, "warning", message)) not in self.findings:
            self.findings.append(finding)


WRITER = GgufWriter
