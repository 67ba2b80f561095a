"""`evaluate` rounds activations as the candidate's runtime does."""

import pytest

import qtool
from tests.support import torch_models
from tests.support.torch_models import PASSAGE

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


def outliers(model):
    """As in real models, a few features are so large that rounding by token hurts the others."""
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight[0] = 40
        layer.mlp.gate_proj.weight[:, 0] /= 40
        layer.mlp.up_proj.weight[:, 0] /= 40


def test_int8_activations_cost_what_they_do_in_compressed_tensors(text, tmp_path):
    pytest.importorskip("compressed_tensors")
    model, both = torch_models.make(tmp_path / "model", change=outliers), tmp_path / "both"
    options = {"layout": "compressed-tensors", "type": "int8"}
    qtool.files.quantize(model, tmp_path / "weights", **options)
    qtool.files.quantize(model, both, activations="int8", **options)
    result = qtool.files.evaluate(model, tmp_path / "weights", both, text=text, tokens=512)
    really = torch_models.judged_plainly(
        model, both, torch_models.windows_of(model, PASSAGE, 8, 64)
    )
    assert result.candidates[1].kl == pytest.approx(really["kl"], rel=0.15)
    assert result.candidates[0].kl < really["kl"] / 5


@pytest.mark.parametrize(
    ("rounding", "arguments"),
    [
        ({}, {"strategy": "token"}),
        ({"is_symmetric": False}, {"strategy": "token", "symmetric": False}),
        ({"per_tensor": True}, {"strategy": "tensor"}),
        ({"is_float": True}, {"strategy": "token", "type": "float"}),
        ({"is_float": True, "group_size": 32}, {"group_size": 32, "type": "float"}),
    ],
)
def test_each_rounding_is_that_of_compressed_tensors(rounding, arguments, text):
    peer = pytest.importorskip("compressed_tensors.quantization")
    import torch
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    from qtool.runtimes.activations import InputRounding
    from qtool.runtimes.streaming.rounding import rounded

    inputs = torch.randn(2, 5, 64, generator=torch.Generator().manual_seed(0)) ** 3
    arguments = peer.QuantizationArgs(num_bits=8, dynamic=True, **arguments)
    scale, zero_point = compute_dynamic_scales_and_zp(inputs, arguments, torch.nn.Identity())
    expected = peer.fake_quantize(inputs, scale, zero_point, arguments)
    # The largest value lies on a tie, which the last bit of the scale decides.
    assert torch.isclose(rounded(inputs, InputRounding(**rounding)), expected).float().mean() > 0.98
