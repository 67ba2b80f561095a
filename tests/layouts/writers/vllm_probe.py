"""Have vLLM parse the config of each folder named, and choose a scheme for each of its layers.

Prints, as JSON, what it chose or raised. No GPU is needed: the choice of a kernel is left out.
"""

import json
import re
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import vllm.config.vllm
from safetensors import safe_open
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors as ct
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe as ct_moe,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.utils.fp8_utils import validate_fp8_block_shape
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped

#: As the `packed_modules_mapping` of its Llama and DeepSeek.
FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
}
BACKENDS = {"w8a8_fp8": "fp8", "w8a8_int8": "int8", "wna16": "wna16", "w8a8_mxfp8": "mxfp8"}
BACKENDS |= {"w4a4_nvfp4": "nvfp4"}
LINEAR_KERNELS = {"mxfp4": "w4a4_mxfp4", "mxfp8": "w8a8_mxfp8", "nvfp4": "w4a4_nvfp4"}


class ColumnParallelLinear:
    """It goes by the name of a layer's class."""


class RoutedExperts:
    ckpt_gate_proj_name, ckpt_up_proj_name, ckpt_down_proj_name = (
        "gate_proj",
        "up_proj",
        "down_proj",
    )
    moe_config = mock.MagicMock()


def layers_of(folder):
    """Each of vLLM's layers, with the stored weight of each of its parts."""
    layers = {}
    with safe_open(folder / "model.safetensors", "pt") as file:
        for name in file.keys():  # noqa: SIM118 - it is no dict
            if found := re.fullmatch(r"(.*)\.(\w*proj\w*)\.weight(_packed)?", name):
                fused = next((key for key, parts in FUSED.items() if found[2] in parts), found[2])
                layer = re.sub(r"(?<=experts)\..*", "", f"{found[1]}.{fused}")
                layers.setdefault(layer, {})[found[2]] = file.get_tensor(name)
    return layers


def stored_as(weights):
    """What the stored parts look like: they must agree with each other, and with the scheme."""
    kinds = {weight.dtype for weight in weights}
    assert len(kinds) == 1, f"the parts of a fused layer are stored as {kinds}"
    return None if kinds == {torch.bfloat16} else kinds.pop()


def scheme_of(config, layer, parts):
    if isinstance(config, Fp8Config):
        is_float = is_layer_skipped(layer, config.ignored_layers, FUSED)
        scheme, tile = None if is_float else config, config.weight_block_size
    elif layer.endswith("experts"):
        scheme = ct.CompressedTensorsMoEMethod.get_moe_method(config, RoutedExperts(), layer)
        tile = None
    else:
        scheme = config.get_scheme(ColumnParallelLinear(), layer)
        tile = getattr(scheme, "weight_block_size", None)
    dtype = stored_as(parts.values())
    assert (scheme is None) == (dtype is None), f"{layer} is {dtype}, and taken for {scheme}"
    if bits := getattr(scheme, "num_bits", None):
        words = {weight.shape[1] for weight in parts.values()}
        assert words == {128 * bits // 32}, f"{layer} has rows of {words} words, for {bits} bits"
    if scheme and tile:
        order = FUSED.get(layer.rpartition(".")[2], parts)
        rows = [len(parts[part]) for part in order]
        validate_fp8_block_shape(SimpleNamespace(tp_size=1), 128, sum(rows), 128, rows, tile)
    return type(scheme).__name__.removeprefix("CompressedTensors")


def verdict(folder):
    described = json.loads((folder / "config.json").read_text())["quantization_config"]
    try:
        kind = Fp8Config if described["quant_method"] == "fp8" else ct.CompressedTensorsConfig
        config = kind.from_config(described)
        config.packed_modules_mapping = FUSED
        chosen = {scheme_of(config, layer, parts) for layer, parts in layers_of(folder).items()}
    except Exception as error:
        return {"error": repr(error)[:300]}
    return {"schemes": sorted(chosen - {"NoneType"})}


def main(folders):
    moe = f"{ct.__package__}.compressed_tensors_moe.compressed_tensors_moe_"
    engine = mock.MagicMock()
    engine.model_config.dtype = torch.bfloat16
    with ExitStack() as stack:
        for module, kind in BACKENDS.items():
            backend = f"{moe}{module}.select_{kind}_moe_backend"
            stack.enter_context(mock.patch(backend, return_value=(WNA16MoEBackend.MARLIN, None)))
        for kind, module in LINEAR_KERNELS.items():
            scheme = f"{ct.__package__}.schemes.compressed_tensors_{module}"
            stack.enter_context(mock.patch(f"{scheme}.init_{kind}_linear_kernel"))
        stack.enter_context(mock.patch(f"{moe}wna16.check_moe_marlin_supports_config"))
        stack.enter_context(mock.patch.object(ct_moe, "UnquantizedFusedMoEMethod", lambda _: None))
        stack.enter_context(mock.patch.object(vllm.config.vllm, "_current_vllm_config", engine))
        stack.enter_context(mock.patch("vllm.distributed.get_tensor_model_parallel_world_size"))
        print(json.dumps({folder: verdict(Path(folder)) for folder in folders}))


if __name__ == "__main__":
    main(sys.argv[1:])
