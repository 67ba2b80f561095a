"""Which of the files beside a GGUF model is its vision projector."""

from contextlib import closing

import numpy as np
import pytest

from qtool.checkpoints.reading.projectors import open_projector
from tests.support.container_files import write_gguf
from tests.support.sources import open_source


@pytest.mark.parametrize(
    ("widths", "chosen", "warning"),
    [
        ({}, None, ""),
        ({"mmproj-F16.gguf": 4, "mmproj-other.gguf": 8}, "mmproj-F16.gguf", ""),
        ({"mmproj-F16.gguf": 4, "mmproj-x.gguf": 4}, "mmproj-x.gguf", ""),
        ({"MMPROJ.GGUF": 4, "mmproj-x.gguf": 8}, "MMPROJ.GGUF", ""),
        ({"mmproj-F16.gguf": 4, "mmproj-F32.gguf": 4}, None, "several projectors"),
        ({"mmproj-x.gguf": None}, None, "ignored"),
    ],
)
def test_it_is_the_one_of_its_name_or_the_only_one_that_fits(tmp_path, widths, chosen, warning):
    pytest.importorskip("gguf")
    write_gguf(tmp_path / "x.gguf", {"w": np.ones(4, np.float32)})
    for name, width in widths.items():
        if width:
            write_gguf(tmp_path / name, {"w": np.ones(width, np.float32)}, architecture="clip")
        else:
            (tmp_path / name).write_bytes(b"GGUF")
    with closing(open_source(tmp_path / "x.gguf")) as model:
        found = open_projector(model, lambda candidate: candidate.tensors["w"].shape == (4,))
        assert (found and found.label) == (chosen and str(tmp_path / chosen))
        assert len(model.opened) == 1 + bool(chosen)
        assert [warning in each.message for each in model.findings] == [True] * bool(warning)
