import pytest

from tests.support.torch_models import PASSAGE


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """A text of thousands of tokens. Asking for it also skips the test where torch is absent."""
    pytest.importorskip("torch").set_num_threads(1)
    pytest.importorskip("transformers").logging.disable_progress_bar()
    path = tmp_path_factory.mktemp("text") / "a text.txt"
    path.write_text(PASSAGE, encoding="utf-8")
    return path
