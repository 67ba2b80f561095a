"""Every architecture in the table has cases, and passes a quick test that needs no torch."""

import pytest

from qtool import files
from qtool.models.architectures import ARCHITECTURES
from tests.architectures.building import write_implied_model
from tests.architectures.families import CASES
from tests.support.helpers import write_safetensors
from tests.support.llama_cpp import B9222


def test_every_architecture_has_a_case():
    assert {case.architecture for case in CASES} == set(ARCHITECTURES)


def test_every_architecture_has_settings_to_draw():
    assert {case.architecture for case in CASES if case.draws} == set(ARCHITECTURES)


def test_an_architecture_says_if_only_the_newer_llama_cpp_runs_it():
    run_in_both = {case.architecture for case in CASES if B9222 in case.builds}
    assert run_in_both == {name for name, a in ARCHITECTURES.items() if not a.needs_newer_llama_cpp}


def test_cases_have_names_of_their_own():
    assert len({case.name for case in CASES}) == len(CASES)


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
