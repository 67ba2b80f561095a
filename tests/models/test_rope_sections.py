"""The sections of Qwen's multimodal rope, which llama.cpp applies in a way of its own."""

import pytest

from qtool.models.identify import model_of_folder


@pytest.mark.parametrize(
    ("stated", "head", "written"),
    [
        ([22, 21, 21], 128, [22, 21, 21, 0]),
        ([24, 20, 20], 128, [20, 20, 20, 0]),
        ([24, 20, 20], 16, [3, 3, 2, 0]),
    ],
)
def test_rope_sections_leave_no_pair_unrotated(stated, head, written):
    text = {"head_dim": head, "rope_parameters": {"rope_theta": 5e6, "mrope_section": stated}}
    header = model_of_folder({"model_type": "qwen3_vl", "text_config": text}, ()).header()
    assert not header.findings
    assert header.keys["qwen3vl.rope.dimension_sections"].plain == written
