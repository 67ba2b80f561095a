"""Every architecture in the table has cases, and passes a quick test that needs no torch."""

import numpy as np
import pytest

from qtool import files
from qtool.models.architectures import ARCHITECTURES
from qtool.models.identify import model_of_folder
from tests.architectures.building import save_modules, with_vocabulary
from tests.architectures.families import CASES
from tests.support.helpers import write_safetensors
from tests.support.llama_cpp import B9222
from tests.support.model_folders import edit_json
from tests.support.tokenizers import save_tokenizer


def test_every_architecture_has_a_case():
    assert {case.architecture for case in CASES} == set(ARCHITECTURES)


def test_every_architecture_has_settings_to_draw():
    assert {case.architecture for case in CASES if case.draws} == set(ARCHITECTURES)


def test_an_architecture_says_if_only_the_newer_llama_cpp_runs_it():
    run_in_both = {case.architecture for case in CASES if B9222 in case.builds}
    assert run_in_both == {name for name, a in ARCHITECTURES.items() if not a.needs_newer_llama_cpp}


def test_cases_have_names_of_their_own():
    assert len({case.name for case in CASES}) == len(CASES)


def write_implied_model(case, folder):
    """The case's config, with random tensors of the shapes that qtool takes it to imply."""
    variants = ARCHITECTURES[case.architecture].variants
    variant = next(variant for variant in variants if case.model_class in variant.classes)
    tokenizer = save_tokenizer(folder, case.tokenizer, special=case.special_tokens)
    config = {"model_type": variant.model_type, "architectures": [case.model_class]}
    config |= with_vocabulary(case.config, tokenizer)
    edit_json(folder / "config.json", **config)
    model, random = model_of_folder(config, stored=()), np.random.default_rng(0)
    tensors = {
        model.saved_name(name): random.standard_normal(shape, np.float32)
        for rule in model.rules
        for name, shape in rule.sources.items()
    }
    fillers = {model.saved_name(n): np.zeros(s, np.float32) for n, s in model.fillers().items()}
    write_safetensors(folder / "model.safetensors", tensors | fillers)
    if case.embedder:
        save_modules(case.embedder, folder, model.config.width)
    return tensors


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_there_and_back(architecture, tmp_path):
    cases = [case for case in CASES if case.architecture == architecture]
    case = min(cases, key=lambda case: bool(case.vision))
    folder, path, back = tmp_path / "model", tmp_path / "model.gguf", tmp_path / "back"
    tensors = write_implied_model(case, folder)
    files.convert(folder, path)
    files.dequantize(path, f"{back}/")
    assert files.inspect(path).metadata["general.architecture"] == architecture
    for source in (folder, path, back):
        assert (result := files.check(source)), result
    for source in (path, back):
        assert (result := files.compare(folder, source, min_sqnr=100)), result

    # The comparison must reach every value, and not only pair nothing with nothing.
    assert files.inspect(back).summary["values"] >= sum(tensor.size for tensor in tensors.values())
    for name in (min(tensors), max(tensors)):
        tensors[name] = tensors[name] + 1
    write_safetensors(folder / "model.safetensors", tensors)
    assert not files.compare(folder, path, min_sqnr=100)
