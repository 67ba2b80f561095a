"""The commands work on each architecture, and raise no false alarm."""

import pytest

from qtool import files
from tests.architectures.specimen import only
from tests.support import llama_cpp
from tests.support.judging import SENTENCES

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


def test_convert(specimen, tmp_path):
    specimen.assert_quiet(files.convert(specimen.folder, tmp_path / "model.gguf"))


def test_check(specimen):
    specimen.assert_quiet(files.check(specimen.folder))
    specimen.assert_quiet(files.check(specimen.converted))


def test_compare(specimen):
    specimen.assert_quiet(files.compare(specimen.folder, specimen.exact, min_sqnr=100))


@only(lambda case: not case.converter.wrong and not case.converter.fails)
def test_check_and_compare_the_converters_file(specimen):
    specimen.assert_quiet(files.check(specimen.theirs))
    specimen.assert_quiet(files.compare(specimen.folder, specimen.theirs, min_sqnr=45))


def test_calibrate_for_a_budget(specimen, tmp_path):
    path = tmp_path / "model.gguf"
    files.quantize(specimen.folder, path, type="Q4_0", pure=True)
    budget = int(path.stat().st_size * 1.15)
    options = {"max_size": budget, "calibration": specimen.statistics}
    specimen.assert_quiet(files.quantize(specimen.folder, path, **options))
    assert path.stat().st_size <= budget
    for build in specimen.case.builds:
        if specimen.case.embedder:
            assert llama_cpp.embedding(path, SENTENCES[0], build) @ specimen.embeddings[0] > 0.7
        else:
            ids, logits = llama_cpp.predictions(path, specimen.reference.prose(16), build)
            expected = specimen.reference.logits(ids)
            assert ((logits - expected) ** 2).mean() < expected.var()  # unrelated ones give twice


def test_evaluate(specimen, tmp_path):
    files.quantize(specimen.folder, coarse := tmp_path / "model.gguf", type="Q4_0")
    options = {"text": specimen.text, "tokens": 128}
    options |= {} if specimen.case.embedder else {"context": min(64, specimen.case.context or 64)}
    reference = specimen.folder
    if '"quant_method": "fp8"' in (reference / "config.json").read_text():
        # Such a model rounds its activations too, which no GGUF file does.
        reference = tmp_path / "floats"
        files.dequantize(specimen.folder, f"{reference}/", dtype="float32")
    result = files.evaluate(reference, specimen.exact, coarse, **options)
    specimen.assert_quiet(result)
    exact_loss, coarse_loss = (
        1 - candidate.cosine if specimen.case.embedder else candidate.kl
        for candidate in result.candidates
    )
    assert exact_loss < 1e-6 < coarse_loss < 1
