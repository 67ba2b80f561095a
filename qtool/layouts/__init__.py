"""Conventions: which stored arrays belong together, and what they mean."""

import importlib
from typing import NamedTuple

from qtool.errors import QtoolError, blame, listing
from qtool.kernels.dtypes import FLOAT8
from qtool.layouts.guards import companions, leftovers, unexplained
from qtool.layouts.inventory import Inventory
from qtool.layouts.shared import float4
from qtool.layouts.writer import Writer, WriteTarget
from qtool.schemes.settings import choice
from qtool.schemes.tensor import Tensor

OWN = "qtool"


class Layout(NamedTuple):
    """A convention for storing quantized tensors, and the module of `producers` that reads it."""

    module: str
    methods: tuple[str, ...] = ()  # values of `quant_method`
    side_files: tuple[str, ...] = ()  # files that describe it, so are left behind with it
    configs: tuple[str, ...] = ()  # files that describe it and the model, as config.json does
    metadata: tuple[str, ...] = ()  # header entries that describe it
    containers: tuple[str, ...] = ("safetensors", "npz", "pytorch")
    #: How the names of its stored arrays end. If it has any, it is not even imported unless one
    #: of these, of its methods or of its header entries is there.
    endings: tuple[str, ...] = ()
    standalone: bool = False  # whether its header entry says all, whatever lies beside the file
    #: What to call it, if it moves factors between a model's tensors and so changes their values.
    folds: str = ""
    written: str = ""  # its name for `--layout`, if it has a `writer.py` with a `WRITER`


#: In the order in which they may claim arrays.
LAYOUTS = (
    Layout("pytorch", containers=("pytorch",)),
    Layout(OWN, (OWN,), metadata=(OWN,), standalone=True, written=OWN),
    Layout("trace"),
    Layout(
        "comfyui",
        metadata=("_quantization_metadata",),
        endings=("comfy_quant", "scale_weight", "scaled_fp8"),
        written="comfyui",
    ),
    Layout("ollama", metadata=("quant_type",), endings=(".scale",)),
    Layout("mistral", configs=("params.json",), endings=("qscale_weight", "qscale_act")),
    Layout("quark", ("quark",), endings=("weight_scale",)),
    Layout("fbgemm", ("fbgemm_fp8",), endings=("weight_scale",)),
    Layout("hqq", ("hqq",), endings=("W_q", "nbits")),
    Layout(
        "modelopt",
        ("modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"),
        ("hf_quant_config.json",),
        endings=("weight_scale", "weight_scale_2"),
    ),
    Layout(
        "compressed_tensors",
        ("compressed-tensors", "compressed_tensors"),
        ("recipe.yaml",),
        containers=("safetensors", "pytorch"),
        endings=("weight_packed", "weight_shape", "weight_scale", "bitmask"),
        written="compressed-tensors",
    ),
    Layout(
        "fp8",
        ("fp8", "mxfp8"),
        endings=("_scale_inv", "weight_scale", ".scale"),
        written="block-fp8",
    ),
    Layout(
        "gptq",
        ("gptq", "auto-round"),
        ("quantize_config.json", "quantization_config.json", "quant_log.csv"),
        endings=("qweight", "qzeros"),
    ),
    Layout(
        "awq",
        ("awq", "awq_marlin"),
        ("quant_config.json",),
        endings=("qweight", "qzeros"),
        folds="AWQ",
    ),
    Layout(
        "bitsandbytes",
        ("bitsandbytes",),
        endings=("__nf4", "__fp4", "quant_map", "absmax", "SCB"),
    ),
    Layout("gpt_oss", ("mxfp4",), endings=("_blocks", ".blocks")),
    Layout("mlx", endings=("scales", "biases"), written="mlx"),
    Layout("quanto", ("quanto",), ("quanto_qmap.json",), endings=("._data", "._scale", "._shift")),
    Layout("torchao", ("torchao",), metadata=("tensor_names",), endings=("_qdata",)),
    Layout("handmade", containers=("safetensors", "npz", "pytorch", "npy", "raw")),
    Layout("gguf", containers=("gguf",)),
    Layout("onnx", containers=("onnx",)),
    Layout("tflite", containers=("tflite",)),
)

LAYOUT_FILES = {name for layout in LAYOUTS for name in layout.side_files}
MODEL_CONFIGS = {name for layout in LAYOUTS for name in layout.configs}
LAYOUT_METADATA = {key for layout in LAYOUTS for key in layout.metadata}
STANDALONE = {layout.module for layout in LAYOUTS if layout.standalone}
FOLDING = {layout.module: layout.folds for layout in LAYOUTS if layout.folds}
WRITERS = {layout.written: layout.module for layout in LAYOUTS if layout.written}


def writer_for(layout: str, target: WriteTarget) -> Writer:
    """The writer of a layout that `--layout` can name. GGUF is the layout of its own files."""
    module = WRITERS[choice("--layout", layout, WRITERS)]
    writer: type[Writer] = importlib.import_module(f"{__name__}.producers.{module}.writer").WRITER
    return writer(target)


def is_found_in(container: str, layout: str | None) -> bool:
    """False where a layout's names could be another's, so that it is not looked for."""
    return all(container in row.containers for row in LAYOUTS if row.written == layout)


def without_layout(metadata: dict[str, str]) -> dict[str, str]:
    """The header entries that stay true when the tensors are stored in another way."""
    is_ollamas = any(key.rpartition(".")[2] == "quant_type" for key in metadata)
    return {
        key: value
        for key, value in metadata.items()
        if key not in LAYOUT_METADATA
        and key != "quantization_config"
        and (key, value) != ("format", "mlx")
        and not (is_ollamas and key.rpartition(".")[2] in ("quant_type", "group_size"))
        and not ("tensor_names" in metadata and '"_type"' in value)  # torchao's, one per tensor
    }


def resolve(inventory: Inventory) -> dict[str, Tensor]:
    """Let each layout claim its arrays, and list the logical tensors in the files' order."""
    _claim_all(inventory)
    unexplained.refuse_unknown_method(
        inventory, [method for row in LAYOUTS for method in row.methods]
    )
    leftovers.settle(inventory)
    unexplained.refuse_foreign(inventory)
    unexplained.refuse_unexplained(inventory)
    companions.refuse_accompanied(inventory)
    float4.claim(inventory)
    unexplained.warn_of_stray_zero_points(inventory)
    unexplained.warn_of_lone_shard(inventory)

    plain = [
        Tensor.plain(n, array, inventory.origin[n].file.label)
        for n, array in inventory.arrays.items()
    ]
    position = {name: index for index, name in enumerate(inventory.origin)}
    tensors: dict[str, Tensor] = {}
    for tensor in sorted(plain + inventory.tensors, key=lambda t: position[next(iter(t.stored))]):
        if tensor.name in tensors:
            both = listing([*tensors[tensor.name].stored, *tensor.stored], 6)
            error = QtoolError("ambiguous", f"it is stored twice, in {both}", tensor.place)
            inventory.problems.append(error)
        tensors[tensor.name] = _permuted(inventory, tensor)
    unexplained.refuse_incomplete(inventory, tensors)
    return tensors


def _claim_all(inventory: Inventory) -> None:
    containers = {contents.container for contents in inventory.files}
    entries = {key for contents in inventory.files for key in contents.metadata}
    endings = tuple({ending for row in LAYOUTS for ending in row.endings})
    telling = {name[-20:] for name in inventory.arrays if name.endswith(endings)}
    with inventory.tolerating():
        has_codes = telling or any(array.dtype in FLOAT8 for array in inventory.arrays.values())
        described = has_codes and STANDALONE.isdisjoint(entries)
        side_files = sorted(n for n in LAYOUT_FILES if described and n.endswith(".json"))
        inventory.read_description(side_files, MODEL_CONFIGS if described else ())
    for row in LAYOUTS:
        if containers.isdisjoint(row.containers):
            continue
        if not row.endings:
            _claim(inventory, row)
        elif (
            inventory.method in row.methods
            or not entries.isdisjoint(row.metadata)
            or any(name.endswith(row.endings) for name in telling)
        ):
            with inventory.tolerating():
                _claim(inventory, row)


def _claim(inventory: Inventory, layout: Layout) -> None:
    importlib.import_module(f"{__name__}.producers.{layout.module}").claim(inventory)


def _permuted(inventory: Inventory, tensor: Tensor) -> Tensor:
    axes = inventory.params.get(tensor.name).permute
    if axes is None or tensor.problem:
        return tensor
    with blame(tensor.place):
        inventory.consulted.add(tensor.name)
        return tensor.permuted(axes)
