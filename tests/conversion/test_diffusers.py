"""diffusers loads the GGUF file of a tiny random model of each family, and runs it."""

import re
from pathlib import Path
from unittest import mock

import pytest

from qtool.layouts.producers.gguf.diffusion import DECODED_TYPES
from qtool.models.diffusion.families import FAMILIES
from qtool.models.diffusion.recognising import diffusion_model_of, family_under_diffusers_names
from tests.support.diffusers_cases import CASES, Given
from tests.support.diffusion_models import as_comfyui_loads, random_weights
from tests.support.helpers import run, write_safetensors

pytestmark = [
    pytest.mark.peers,
    pytest.mark.usefixtures("in_a_scratch_folder"),
    pytest.mark.filterwarnings("ignore"),
]


def empty_model(case):
    import diffusers
    import torch

    with torch.device("meta"):
        return getattr(diffusers, case.model_class)(**case.config)


def release_shapes(case, model):
    shapes = {}
    for name, tensor in model.state_dict().items():
        for pattern, text in case.renames.items():
            name = re.sub(pattern, text, name)
        shapes[name] = (shapes.get(name, (0,))[0] + tensor.shape[0], *tensor.shape[1:])
    return shapes


def write_release(case):
    """The model's config in `config/`, and its weights in BF16. Returns their shapes."""
    model = empty_model(case)
    model.save_config("config")
    shapes = release_shapes(case, model)
    write_safetensors("release.safetensors", random_weights(shapes, prefix=case.prefix))
    return shapes


def argument(given, generator, dtype):
    import torch

    if isinstance(given, Given):
        return given.value
    if isinstance(given, dict):
        return {key: argument(each, generator, dtype) for key, each in given.items()}
    if isinstance(given, tuple):
        return torch.randn(given, generator=generator).to(dtype)
    if isinstance(given, list) and isinstance(given[0], tuple):
        return [argument(given[0], generator, dtype)]
    return torch.tensor(given) if isinstance(given, list) else given


def output_of(case, path, dtype="float32"):
    import diffusers
    import torch

    dtype, options = getattr(torch, dtype), {"config": str(Path("config").absolute())}
    if path.endswith(".gguf"):
        options["quantization_config"] = diffusers.GGUFQuantizationConfig(compute_dtype=dtype)
    with mock.patch("torch.split", lambda tensor, sizes, dim: tensor.split(case.split, dim)):
        model = getattr(diffusers, case.model_class).from_single_file(path, dtype=dtype, **options)
    assert not any(parameter.is_meta for parameter in model.parameters())
    with torch.no_grad():
        output = model(**argument(case.inputs, torch.Generator().manual_seed(0), dtype))
    return output[0][0].float()


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("name", CASES)
def test_diffusers_runs_each_family(name):
    case = CASES[name]
    shapes = write_release(case)
    expected = output_of(case, "release.safetensors")
    for type, dtype, limit in (("Q8_0", "float32", 0.02), ("Q4_K_M", "bfloat16", 0.2)):
        result = run("quantize", "release.safetensors", f"{type}.gguf", "--type", type, "--json")
        assert {note["code"] for note in result.json["notes"]} <= {"fallback"}
        assert 0 < relative_error(output_of(case, f"{type}.gguf", dtype), expected) < limit

    architecture, tensors = as_comfyui_loads("Q4_K_M.gguf")
    assert architecture == case.architecture
    assert {name: shape for name, (_, shape) in tensors.items()} == shapes
    assert not run("check", "Q4_K_M.gguf").err
    assert not run("compare", "release.safetensors", "Q8_0.gguf", "--min-sqnr", 40).err
    run("dequantize", "Q8_0.gguf", "back.safetensors")
    assert relative_error(output_of(case, "back.safetensors"), expected) < 0.02


def test_diffusers_decodes_every_type_that_is_offered():
    from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES

    assert set(DECODED_TYPES) <= {type.name for type in SUPPORTED_GGUF_QUANT_TYPES}


def test_each_family_has_a_case_and_is_known_under_diffusers_names_too():
    found = set()
    for case in CASES.values():
        model = empty_model(case)
        family, names = diffusion_model_of(release_shapes(case, model)).family, model.state_dict()
        found.add(family)
        if family.diffusers_marks:
            assert not diffusion_model_of(names)
            assert family_under_diffusers_names(names) is family
        else:
            assert diffusion_model_of(names).family.title == family.title
    assert found == {family for family in FAMILIES if "diffusers does not" not in family.note}
