"""Transformers loads what qtool writes, and computes just what it does with the decoded copy."""

import json
from contextlib import suppress

import pytest

from qtool.errors import QtoolError
from qtool.layouts.producers.compressed_tensors.transformers import CONVERTED_FLOATS
from qtool.models.model_types import require_describable
from tests.support.float_models import config_of
from tests.support.helpers import corpus_cases, refused, run
from tests.support.hub import download

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

CT = "compressed-tensors"
SMALL = {
    "vocab_size": 160,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}
MIXED = {
    "*.0.mlp.down_proj.*": {"type": "int8"},
    "*.1.self_attn.o_proj.*": {"type": "bfloat16"},
    "*.mlp.up_proj.*": {"type": "fp8"},
    "*.v_proj.*": {"type": "uint3", "group_size": 64},
    "*": {"type": "int4"},
}


@pytest.fixture(scope="module")
def transformers():
    pytest.importorskip("compressed_tensors")
    pytest.importorskip("torch").set_num_threads(1)
    return pytest.importorskip("transformers")


def saved(transformers, folder, type, dtype="bfloat16", auto="AutoModelForCausalLM", **config):
    """A model with random weights and biases."""
    import torch

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(type, **config)
    model = getattr(transformers, auto).from_config(config, dtype=getattr(torch, dtype))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.05)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llama(transformers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    extras = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}
    return saved(transformers, folder, "llama", **SMALL, **extras)


def outputs(transformers, folder, auto, **options):
    """What it generates, which comes first as it does for users, and then its logits."""
    import torch

    loader = getattr(transformers, auto)
    model, report = loader.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    ids = torch.arange(3, 11)[None]
    steps = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    tokens = model.generate(ids, **steps).tolist() if model.can_generate() else None
    more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return tokens, model(input_ids=ids, **more)[0]


def assert_loads(transformers, folder, reference=None, auto="AutoModelForCausalLM", **options):
    """The model in `folder` gives the very outputs of `reference`, or of itself, dequantized."""
    dtype = config_of(folder).get("dtype", "auto")
    run("dequantize", reference or folder, f"{folder}-float/", "--dtype", dtype)
    tokens, actual = outputs(transformers, folder, auto, **options)
    expected_tokens, expected = outputs(transformers, f"{folder}-float", auto)
    assert (tokens, actual.dtype) == (expected_tokens, expected.dtype)
    assert actual.equal(expected), (actual - expected).abs().max()


def quantized(source, tmp_path, layout, *options):
    tmp_path.mkdir(exist_ok=True)
    run("quantize", source, f"{tmp_path}/out/", "--layout", layout, *options)
    return tmp_path / "out"


@pytest.mark.parametrize("type", ["int8", "int4", "fp8"])
def test_smollm2(transformers, tmp_path, type):
    source = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert_loads(transformers, quantized(source, tmp_path, CT, "--type", type))


@pytest.mark.parametrize(
    "options",
    [
        f"{CT} --type int8",
        f"{CT} --type int8 --group-size 128",
        f"{CT} --type int8 --block-shape 48,64",
        f"{CT} --type uint8",
        f"{CT} --type uint8 --group-size 32",
        f"{CT} --type qasymm8",
        f"{CT} --type int4 --group-size 256",
        f"{CT} --type int4 --asymmetric",
        f"{CT} --type uint4 --symmetric",
        f"{CT} --type uint4 --axis 0",
        f"{CT} --type uint4 --per-tensor",
        f"{CT} --type uint4 --block-shape 32,32",
        f"{CT} --type int2",
        f"{CT} --type uint3",
        f"{CT} --type int6 --exclude *.1.mlp.*",
        f"{CT} --type fp8",
        f"{CT} --type fp8 --per-tensor",
        f"{CT} --type fp8 --group-size 32",
        f"{CT} --type fp8 --block-shape 128,128",
        f"{CT} --type fp8 --block-shape 96,96",
        f"{CT} --type mxfp4",
        f"{CT} --type mxfp8",
        f"{CT} --type nvfp4",
        f"{CT} --rules {json.dumps(MIXED, separators=',:')}",
        "block-fp8",
        "block-fp8 --block-shape 64,32 --exclude *.o_proj.*",
    ],
    ids=lambda options: options[:64],
)
def test_model_with_biases_and_untied_head(transformers, llama, tmp_path, options):
    assert_loads(transformers, quantized(llama, tmp_path, *options.split()))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("options", [f"{CT} --type uint4", f"{CT} --type fp8", "block-fp8"])
def test_other_dtypes(transformers, tmp_path, dtype, options):
    source = saved(transformers, tmp_path / "in", "llama", dtype, **SMALL)
    assert_loads(transformers, quantized(source, tmp_path, *options.split()))


def test_base_model_class_drops_the_prefix(transformers, tmp_path):
    source = saved(transformers, tmp_path / "in", "llama", **SMALL, tie_word_embeddings=True)
    assert_loads(transformers, quantized(source, tmp_path, CT, "--rules", MIXED), auto="AutoModel")


def test_checkpoint_without_the_base_models_prefix(transformers, tmp_path):
    config = SMALL | {"tie_word_embeddings": True}
    source = saved(transformers, tmp_path / "in", "llama", auto="AutoModel", **config)
    assert_loads(transformers, quantized(source, tmp_path, CT, "--rules", MIXED))


def test_multimodal_renaming(transformers, tmp_path):
    auto, vision = "AutoModelForImageTextToText", SMALL | {"image_size": 28, "patch_size": 14}
    parts = {"text_config": SMALL, "vision_config": vision}
    source = saved(transformers, tmp_path / "in", "llava", auto=auto, **parts)
    rules = {"*vision*": {"type": "bfloat16"}, "*.0.self_attn.q_proj.*": {"type": "int8"}} | MIXED
    options = "--rules", rules, "--allow", "settings"  # with such a mix it takes only text at first
    assert_loads(transformers, quantized(source, tmp_path, CT, *options), auto=auto)


@pytest.mark.parametrize("type", ["int8", "fp8"])
def test_generating_from_an_image(transformers, tmp_path, type):
    import torch

    auto, vision = "AutoModelForImageTextToText", SMALL | {"image_size": 28, "patch_size": 14}
    parts = {"text_config": SMALL, "vision_config": vision, "image_token_index": 9}
    source = saved(transformers, tmp_path / "in", "llava", auto=auto, **parts)
    out = quantized(source, tmp_path, CT, "--type", type)
    run("dequantize", out, f"{out}-float/")
    prompt = {"input_ids": torch.tensor([[9] * 4 + [3]]), "pixel_values": torch.rand(1, 3, 28, 28)}
    models = (getattr(transformers, auto).from_pretrained(f) for f in (out, f"{out}-float"))
    actual, expected = (model.generate(**prompt, max_new_tokens=3) for model in models)
    assert actual.equal(expected)


def test_tied_head_of_another_name(transformers, tmp_path):
    auto = "AutoModelForMaskedLM"
    source = saved(transformers, tmp_path / "in", "bert", auto=auto, **SMALL)
    assert_loads(transformers, quantized(source, tmp_path, CT), auto=auto)


@pytest.mark.parametrize("type", ["mixtral", "qwen2_moe"])
@pytest.mark.parametrize(
    "options",
    [
        f"{CT} --type int8",
        f"{CT} --type fp8",
        f"{CT} --type fp8 --per-tensor",
        f"{CT} --type fp8 --exclude *.experts.*",
        f'{CT} --rules {{"*.experts.*":{{"type":"int4"}},"*":{{"type":"fp8"}}}}',
        "block-fp8",
        f"{CT} --type mxfp4",
        f"{CT} --type nvfp4",
    ],
)
def test_mixture_of_experts(transformers, tmp_path, type, options):
    sizes = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    experts = {"num_experts": 3, "num_local_experts": 3, "num_experts_per_tok": 2}
    source = saved(transformers, tmp_path / "in", type, **SMALL, **sizes, **experts)
    assert_loads(transformers, quantized(source, tmp_path, *options.split()))


@pytest.mark.parametrize("type", ["mxfp4", "nvfp4"])
def test_four_bit_floats_in_a_float16_model(transformers, tmp_path, type):
    source = saved(transformers, tmp_path / "in", "llama", "float16", **SMALL)
    out = quantized(source, tmp_path, CT, "--type", type)
    run("dequantize", out, f"{out}-float/")
    auto = "AutoModelForCausalLM"
    (_, actual), (_, expected) = (outputs(transformers, f, auto) for f in (out, f"{out}-float"))
    assert (actual - expected).norm() < 0.01 * expected.norm()  # it decodes by way of bfloat16


def test_stacked_experts_stay_float(transformers, tmp_path):
    experts = {"num_local_experts": 3, "num_experts_per_tok": 2}
    source = saved(transformers, tmp_path / "in", "gpt_oss", **SMALL, **experts)
    assert_loads(transformers, quantized(source, tmp_path, CT, "--type", "int4"))


@pytest.mark.parametrize("layout", [CT, "block-fp8"])
def test_gpt2_is_refused(tmp_path, layout):
    source = download("distilbert/distilgpt2")
    assert "Conv1D" in refused("quantize", source, f"{tmp_path}/out/", "--layout", layout)


def test_gpt2s_names_on_true_linear_layers(transformers, tmp_path):
    source = saved(transformers, tmp_path / "in", "gpt_bigcode", n_embd=128, n_layer=1, n_head=2)
    assert_loads(transformers, quantized(source, tmp_path, CT))


@pytest.mark.parametrize("type", ["int8", "int4", "uint3", "mxfp4"])
def test_architectures_that_trip_over_packed_layers(transformers, tmp_path, type):
    source = saved(transformers, tmp_path / "in", "falcon", **SMALL)
    assert_loads(transformers, quantized(source, tmp_path, CT, "--type", type))


def test_a_hybrid_whose_convolutions_transformers_joins(transformers, tmp_path):
    sizes = SMALL | {"num_hidden_layers": 4, "eos_token_id": 1}
    sizes |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    source = saved(transformers, tmp_path / "in", "olmo_hybrid", **sizes)
    assert "only beside FP8" in refused("quantize", source, tmp_path / "out", "--layout", CT)
    with pytest.raises(RuntimeError, match="conversion of the weights"):
        assert_loads(transformers, quantized(source, tmp_path / "int8", CT, "--allow", "settings"))
    assert_loads(transformers, quantized(source, tmp_path / "fp8", CT, "--type", "fp8"))


def test_every_model_type_that_converts_float_weights_is_known(transformers):
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    def converts_a_weight(step):
        sources = step.source_patterns if isinstance(step, WeightConverter) else []
        return sources and all(s.endswith(".weight") and "experts.*" not in s for s in sources)

    found = set()
    for type in transformers.CONFIG_MAPPING:
        with suppress(QtoolError):  # for those that are refused in any case
            require_describable({"model_type": type}, is_uniform=True)
            if any(map(converts_a_weight, get_checkpoint_conversion_mapping(type) or ())):
                found.add(type)
    assert found == CONVERTED_FLOATS.keys()


T5 = {"d_model": 128, "d_ff": 128, "num_heads": 2, "num_layers": 1, "decoder_start_token_id": 0}
BART = {"d_model": 128, "encoder_layers": 1, "decoder_layers": 1}
BART |= {"encoder_ffn_dim": 128, "decoder_ffn_dim": 128}


@pytest.mark.parametrize(("type", "config"), [("t5", T5), ("bart", BART)], ids=["t5", "bart"])
@pytest.mark.parametrize("options", [CT, f"{CT} --type fp8", f"{CT} --type uint4", "block-fp8"])
def test_encoder_and_decoder(transformers, tmp_path, type, config, options):
    auto = "AutoModelForSeq2SeqLM"
    source = saved(transformers, tmp_path / "in", type, auto=auto, vocab_size=160, **config)
    assert_loads(transformers, quantized(source, tmp_path, *options.split()), auto=auto)


@pytest.mark.parametrize("type", ["llama", "mixtral"])
@pytest.mark.parametrize("activations", ["fp8", "int8"])
def test_activations_are_rounded_a_little(transformers, tmp_path, type, activations):
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2}
    source = saved(transformers, tmp_path / "in", type, "float32", **SMALL, **experts)
    out = quantized(source, tmp_path, CT, "--activations", activations)
    run("dequantize", out, f"{out}-float/")
    auto = "AutoModelForCausalLM"
    (_, actual), (_, expected) = (outputs(transformers, f, auto) for f in (out, f"{out}-float"))
    assert 1e-4 < (actual - expected).norm() / expected.norm() < 0.08


@pytest.mark.parametrize(("options", "floats"), [("", "bfloat16"), ("--type uint3", "float16")])
def test_converted_scales_that_the_models_dtype_would_round(
    transformers, tmp_path, options, floats
):
    source, own = saved(transformers, tmp_path / "in", "llama", floats, **SMALL), tmp_path / "own"
    options = ("--include", "*_proj.weight", "--scale-dtype", "float16", *options.split())
    run("quantize", source, own, "--layout", "qtool", *options)
    (own / "config.json").write_text(json.dumps(config_of(own) | {"dtype": "bfloat16"}))
    run("convert", own, tmp_path / "out", "--layout", CT)
    assert_loads(transformers, tmp_path / "out", own)


PUBLISHED = ("gptq-4bit-g128", "gptq-4bit-v2", "gptq-2bit", "gptq-8bit-channel", "gptq-dynamic")
PUBLISHED += ("gptq-4bit-zero-wrap", "awq-g32-skip", "awq-g128", "ct-fp8-block", "no-corpus")


@pytest.mark.parametrize("case", [c for c in corpus_cases("layouts") if c.id in PUBLISHED])
def test_converted(transformers, tmp_path, case):
    source = case["root"] / case["input"]
    run("convert", source, f"{tmp_path}/out/", "--layout", CT)
    assert_loads(transformers, tmp_path / "out", source)
