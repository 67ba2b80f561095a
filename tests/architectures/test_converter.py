"""qtool's files beside those of llama.cpp's converter and quantizer."""

import reprlib
from fnmatch import fnmatchcase

import numpy as np
import pytest

from tests.architectures.effective_keys import effective
from tests.architectures.specimen import only, projector_of
from tests.support import llama_cpp
from tests.support.model_folders import File, planned_types

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

#: Between them, these take each branch of the rules. Other tests try every mix on deep models.
MIXES = ("Q3_K_M", "Q4_K_M", "IQ4_XS", "MXFP4_MOE")
#: The converter writes only the first of a config's stop tokens.
FURTHER_STOPS = ("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")


def unexplained(specimen, differences):
    patterns = specimen.case.converter.differs
    return [
        f"{name}: {how}"
        for name, how in sorted(differences.items())
        if not any(fnmatchcase(name, pattern) for pattern in patterns)
    ]


def key_differences(our_path, their_path):
    ours, theirs = (effective(File(path).keys) for path in (our_path, their_path))
    differences = {}
    for key in ours | theirs:
        our, their, place = ours.get(key), theirs.get(key), ""
        if our == their or (isinstance(our, float) and their == pytest.approx(our, rel=1e-6)):
            continue
        if key in FURTHER_STOPS and their is None:
            continue
        if isinstance(our, list) and isinstance(their, list) and len(our) == len(their):
            index = next(n for n in range(len(our)) if our[n] != their[n])
            our, their, place = our[index], their[index], f"item {index} is "
        differences[key] = f"{place}{reprlib.repr(our)}, but theirs is {reprlib.repr(their)}"
    return differences


def tensor_differences(our_path, their_path):
    ours, theirs = File(our_path), File(their_path)
    differences = dict.fromkeys(ours.types.keys() - theirs.types, "only qtool writes it")
    differences |= dict.fromkeys(theirs.types.keys() - ours.types, "only the converter writes it")
    for name in ours.types.keys() & theirs.types:
        our, their = (f"{f.types[name]} {f.tensors[name].shape.tolist()}" for f in (ours, theirs))
        if our != their:
            differences[name] = f"{our}, but theirs is {their}"
        # Computed values, such as exponentials, may differ in the last bits of a float32.
        elif not np.allclose(ours.values(name), theirs.values(name), rtol=2e-6, atol=0):
            error = np.abs(ours.values(name) - theirs.values(name)).max()
            differences[name] = f"values differ by up to {error:.3g}"
    return differences


def test_keys(specimen):
    found = unexplained(specimen, key_differences(specimen.converted, specimen.theirs))
    assert not found, "\n".join(found)


def test_tensors(specimen):
    found = unexplained(specimen, tensor_differences(specimen.converted, specimen.theirs))
    assert not found, "\n".join(found)


@only(lambda case: case.vision)
def test_projector(specimen):
    paths = projector_of(specimen.converted), projector_of(specimen.theirs)
    found = unexplained(specimen, key_differences(*paths) | tensor_differences(*paths))
    assert not found, "\n".join(found)


def test_mixes(specimen):
    for mix in MIXES:
        expected = llama_cpp.planned_types(specimen.converted, mix)
        assert planned_types(specimen.converted, mix) == expected, mix
