"""Each documented setting, with the schemes that vLLM chooses for it, or qtool's warning.

QTOOL_VLLM names a folder into which vLLM is installed; then vLLM itself is asked too.
"""

import json
import os
import subprocess
import sys

import pytest

from tests.support.calibrated_models import write_statistics
from tests.support.float_models import decoder, model_folder
from tests.support.helpers import ROOT, read_safetensors, run

MODELS = {
    "dense": {"shapes": decoder()},
    "experts": {"shapes": decoder(experts=2)},
    "latent": {"shapes": decoder(q_a_proj=128, kv_a_proj_with_mqa=576)},
    "ragged": {"shapes": decoder(q_proj=256, k_proj=64, v_proj=64)},
    "falcon": {"shapes": decoder(), "model_type": "falcon"},
}
CT = "compressed-tensors"
RUNS = {
    f"dense {CT}": "WNA16",
    **{f"dense {CT} --type int{bits}": "WNA16" for bits in range(2, 8)},
    **{f"dense {CT} --type uint{bits}": "WNA16" for bits in (4, 8)},
    f"dense {CT} --type int8 --group-size 128": "WNA16",
    f"dense {CT} --type int4 --axis 0": "WNA16",
    f"dense {CT} --type fp8": "W8A16Fp8",
    f"dense {CT} --type fp8 --per-tensor": "W8A16Fp8",
    f"dense {CT} --type fp8 --block-shape 128,128": "W8A16Fp8",
    f"dense {CT} --type mxfp4": "W4A4Mxfp4",
    f"dense {CT} --type mxfp8": "W8A8Mxfp8",
    f"dense {CT} --type nvfp4": "W4A4Fp4",
    f"dense {CT} --activations nvfp4 --calibration": "W4A4Fp4",
    f"experts {CT} --type nvfp4": "W4A4Fp4 W4A4Nvfp4MoEMethod",
    f"experts {CT} --activations nvfp4 --calibration": "W4A4Fp4 W4A4Nvfp4MoEMethod",
    f"dense {CT} --activations int8": "W8A8Int8",
    f"dense {CT} --activations int8 --per-tensor": "W8A8Int8",
    f"dense {CT} --activations fp8": "W8A8Fp8",
    f"dense {CT} --activations fp8 --per-tensor": "W8A8Fp8",
    f"dense {CT} --activations fp8 --block-shape 128,128": "W8A8Fp8",
    f"dense {CT} --exclude *.0.self_attn.*": "WNA16",
    f'dense {CT} --rules {{"*.1.self_attn.*":{{"type":"int4"}}}}': "WNA16",
    f'dense {CT} --rules {{"*.mlp.*":{{"type":"fp8"}}}}': "W8A16Fp8 WNA16",
    f"experts {CT}": "WNA16 WNA16MoEMethod",
    f"experts {CT} --type int4": "WNA16 WNA16MoEMethod",
    f"experts {CT} --type mxfp4": "W4A4Mxfp4 W4A4Mxfp4MoEMethod",
    f"experts {CT} --activations fp8": "W8A8Fp8 W8A8Fp8MoEMethod",
    f"experts {CT} --activations int8": "W8A8Int8 WNA16MoEMethod",
    f"experts {CT} --type fp8 --exclude *.experts.*": "W8A16Fp8",
    f'experts {CT} --rules {{"*.experts.*":{{"type":"int4"}}}}': "WNA16 WNA16MoEMethod",
    f"falcon {CT}": "WNA16",
    f"falcon {CT} --type int4": "WNA16",
    f"falcon {CT} --activations int8": "W8A8Int8",
    f"latent {CT} --type fp8 --block-shape 128,128": "W8A16Fp8",
    **{f"{model} block-fp8": "Fp8Config" for model in ("dense", "experts", "latent", "ragged")},
}
REJECTED = {
    f"dense {CT} --per-tensor": "each row or group",
    f"dense {CT} --type int4 --block-shape 32,32": "each row or group",
    f"dense {CT} --type fp8 --group-size 32": "FP8 in groups",
    f"dense {CT} --exclude *.k_proj.*": "one scheme",
    f'dense {CT} --rules {{"*.up_proj.*":{{"type":"int4"}}}}': "one scheme",
    f"experts {CT} --type fp8": "--activations fp8",
    f"experts {CT} --activations fp8 --per-tensor": "each row",
    f"ragged {CT} --type fp8 --block-shape 128,128": "partial tile",
    "dense block-fp8 --exclude *.1.mlp.up_proj.*": "one scheme",
}
#: Its parser takes these, but its source has kernels only for other sizes.
NO_KERNEL = [f"dense {CT} --type fp8 --block-shape 64,64", "dense block-fp8 --block-shape 64,32"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The folder and the messages of each setting."""
    root = tmp_path_factory.mktemp("vllm")
    sources = {name: model_folder(root / name, **model) for name, model in MODELS.items()}
    made = {}
    for number, setting in enumerate([*RUNS, *REJECTED, *NO_KERNEL]):
        model, *options = setting.split()
        out = str(root / f"out{number}")
        if options[-1] == "--calibration":
            weights = read_safetensors(sources[model])
            peaks = {name: {"input_peak": 4.0} for name in weights}
            options.append(write_statistics(root / f"{model}.safetensors", weights, tensors=peaks))
        command = "quantize", sources[model], out, "--layout", *options, "-q"
        made[setting] = out, run(*command).err
    return made


@pytest.fixture(scope="module")
def verdicts(written):
    if not (installed := os.environ.get("QTOOL_VLLM")):
        pytest.skip("set QTOOL_VLLM to a folder with vLLM in it")
    command = [sys.executable, "-m", "tests.layouts.writers.vllm_probe"]
    command += [folder for folder, _ in written.values()]
    environment = os.environ | {"PYTHONPATH": installed, "VLLM_NO_USAGE_STATS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout.splitlines()[-1])
    return {setting: found[folder] for setting, (folder, _) in written.items()}


def test_only_what_vllm_does_not_run_gets_the_warning(written):
    reasons = REJECTED | dict.fromkeys(NO_KERNEL, "--block-shape 128,128")
    for setting, (_, messages) in written.items():
        assert ("vLLM will not run" in messages) == (setting in reasons), setting
        assert reasons.get(setting, "") in messages, setting


def test_vllm_chooses_a_scheme_for_every_layer(verdicts):
    chosen = {setting: verdicts[setting] for setting in RUNS}
    assert chosen == {setting: {"schemes": names.split()} for setting, names in RUNS.items()}


def test_vllm_rejects_what_qtool_warns_of(verdicts):
    assert [setting for setting in REJECTED if "error" not in verdicts[setting]] == []


@pytest.mark.parametrize("model", ["dense", "experts", "falcon"])
def test_a_budget_chooses_only_what_vllm_runs(tmp_path, model):
    source, out = model_folder(tmp_path / "in", **MODELS[model]), tmp_path / "out"
    outcome = run("quantize", source, out, "--layout", CT, "--max-bits", 7, "--json")
    assert "vLLM" not in outcome.out + outcome.err
    types = {entry["type"] for entry in outcome.json["tensors"]} - {"bfloat16"}
    assert types == ({"int4"} if model == "falcon" else {"int4", "int8"})
