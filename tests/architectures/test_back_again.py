"""A GGUF file comes back as a folder that transformers runs as it does the original."""

import re

import numpy as np
import pytest

from qtool import files
from tests.architectures.specimen import only
from tests.support import judging
from tests.support.judging import MAX_DISTANCE, sentence_embeddings
from tests.support.tokenizers import AWKWARD

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


def test_from_qtools_file(specimen, tmp_path):
    assert_comes_back(specimen, specimen.exact, tmp_path / "back")


@only(lambda case: not case.converter.wrong and not case.converter.fails)
def test_from_the_converters_file(specimen, tmp_path):
    assert_comes_back(specimen, specimen.theirs, tmp_path / "back")


def assert_comes_back(specimen, path, folder):
    import transformers

    specimen.assert_quiet(files.dequantize(path, f"{folder}/"))
    # Where several classes share an architecture, any that computes the same will do.
    (model_class,) = transformers.AutoConfig.from_pretrained(folder).architectures
    case, original, back = specimen.case, specimen.reference, judging.Reference(folder, model_class)
    left_out = case.vision and case.vision.left_out
    faults = [
        f"{kind}: {name}"
        for kind, names in back.loading_faults.items()
        for name in names
        if not any(re.search(each, str(name)) for each in (left_out, case.unloaded) if each)
    ]
    assert not faults

    for text in (AWKWARD, judging.PROSE[:400], original.chat() or ""):
        assert back.tokenizer.encode(text) == original.tokenizer.encode(text)
    if case.embedder:
        distances = np.linalg.norm(sentence_embeddings(folder) - specimen.embeddings, axis=-1)
        assert distances.max() < MAX_DISTANCE
    else:
        assert back.chat() == original.chat()
        # The converter writes only the first stop token.
        stops = original.stop_tokens() if path == specimen.exact else {back.tokenizer.eos_token_id}
        assert back.stop_tokens() >= stops
        assert back.tokenizer.eos_token_id in original.stop_tokens()
        ids = original.tokenizer.encode(original.prose(96))[: judging.context_length(path)]
        judging.assert_same_predictions(original.logits(ids), back.logits(ids))
    if case.vision:
        assert_same_tower(original.model, back.model, left_out)
    if case.vision and case.vision.embed:
        expected, actual = (specimen.image_embeddings(each) for each in (original, back))
        assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)


def assert_same_tower(original, back, left_out):
    """All weights outside the language model are there, to the 16 bits of the projector's file."""
    language = [*original.get_decoder().parameters(), original.get_output_embeddings().weight]
    skipped = {weight.data_ptr() for weight in language}
    tower = {
        name: weight
        for name, weight in original.state_dict().items()
        if weight.data_ptr() not in skipped and not (left_out and re.search(left_out, name))
    }
    assert tower
    weights = back.state_dict()
    for name, weight in tower.items():
        np.testing.assert_allclose(weights[name], weight, rtol=1e-3, atol=1e-6, err_msg=name)
