"""llama.cpp runs qtool's file as transformers runs the folder."""

import numpy as np
import pytest

from qtool import files
from tests.architectures.specimen import only, projector_of
from tests.support import judging, llama_cpp

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


def test_the_file_states_its_architecture_and_context(specimen):
    case, config = specimen.case, specimen.reference.model.config.get_text_config()
    assert files.inspect(specimen.exact).metadata["general.architecture"] == case.architecture
    assert judging.context_length(specimen.exact) == (
        case.context or config.max_position_embeddings
    )


def test_predictions(specimen, build):
    assert "missing_keys" not in specimen.reference.loading_faults  # or they are made up anew
    specimen.assert_computes_alike(specimen.exact, build)


def test_token_ids(specimen, build):
    judging.assert_tokenizes_alike(specimen.reference, specimen.exact, build)


@only(lambda case: not case.embedder)
def test_decoded_text_and_stop_tokens(specimen, build):
    judging.assert_prints_alike(specimen.reference, specimen.exact, build)
    judging.assert_stops_alike(specimen.reference, specimen.exact, build)


@only(lambda case: case.vision)
def test_an_image_is_seen(specimen, build, tmp_path, monkeypatch):
    """The newer llama.cpp can also write down the image's embeddings."""
    specimen.image.save(image := tmp_path / "image.png")
    monkeypatch.setenv("MTMD_DEBUG_EMBEDDINGS", str(written := tmp_path / "embeddings"))
    model = "-m", specimen.converted, "--mmproj", projector_of(specimen.converted)
    options = "-p", "What is this?", "-n", 2, "-c", 2048, "--jinja", "--no-warmup"
    llama_cpp.program(
        "llama-mtmd-cli", *model, "--image", image, *options, *llama_cpp.EXACT, build=build
    )
    if build == llama_cpp.NEWER and specimen.case.vision.embed:
        expected = specimen.image_embeddings(specimen.reference)
        actual = np.fromfile(written, np.float32, offset=8).reshape(expected.shape)
        # llama.cpp rounds the input of each product to the 16 bits of the weights.
        assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("qwen3", "qwen3.rope.freq_base=500000"),
        ("qwen3", "qwen3.attention.layer_norm_rms_epsilon=1e-5"),
        ("gemma2", "gemma2.attention.sliding_window=25"),
    ],
)
def test_a_small_mistake_shows_in_these_models(specimens, name, edit, tmp_path):
    specimen = specimens(name)
    files.convert(specimen.exact, path := tmp_path / "wrong.gguf", set=edit)
    with pytest.raises(AssertionError, match="the KL is up to"):
        specimen.assert_computes_alike(path, llama_cpp.B9222)
