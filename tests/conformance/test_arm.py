"""Results of Arm Compute Library and Arm NN, through the Python API and through files."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import qtool
from tests.support.helpers import assert_same, corpus_cases, run

PLAIN = ("float32", "float16", "bfloat16", "bool")
EXCERPT = Path(__file__).parent / "arm"
CASES = corpus_cases("arm") + [
    pytest.param({**case, "root": EXCERPT}, id=f"excerpt-{case['name']}")
    for case in json.loads((EXCERPT / "cases.json").read_text())
]


def arrays_of(case):
    with np.load(case["root"] / case["file"]) as file:
        arrays = {role: file[key] for role, key in case["inputs"].items()}
        mask = file[case["mask"]] if case.get("mask") else True
        return arrays, file[case["expected"]], mask


def options(q):
    """A case's description of a type, as qtool's options."""
    if q["type"] in PLAIN:
        return {"type": q["type"]}
    scale = 1 if q["scale"] is None else q["scale"]
    return {"type": q["type"], "scale": scale, "zero_point": q["zero_point"], "axis": q["axis"]}


def tensor(data, q):
    if q["type"] in PLAIN:
        return data.view({"bfloat16": ml_dtypes.bfloat16}.get(q["type"], q["type"]))
    return qtool.QTensor(data, **options(q))


def through_api(op, p, x):
    if op == "dequantize":
        return qtool.dequantize(tensor(x["x"], p), p["out_dtype"], overflow="inf")
    if op == "quantize":
        source = tensor(x["x"], {"type": p["in_dtype"]})
        return qtool.quantize(source, rounding=p["rounding"], **options(p)).codes
    if op in ("requantize", "convert"):
        source = tensor(x["x"], p["in"])
        if p["out"]["type"] in PLAIN:
            return qtool.dequantize(source, p["out"]["type"], overflow=p["overflow"])
        return qtool.quantize(source, rounding=p["rounding"], **options(p["out"])).codes
    a, b = tensor(x["a"], p["a"]), tensor(x["b"], p["b"])
    if op == "compare":
        return qtool.elementwise(p["operation"], a, b, type="uint8")
    return qtool.elementwise(
        p["operation"], a, b, rounding=p["rounding"], **options(p["out"])
    ).codes


def flags(q):
    given = {key: value for key, value in options(q).items() if value is not None}
    return [f"--{k.replace('_', '-')}={','.join(map(str, np.ravel(v)))}" for k, v in given.items()]


def through_files(op, p, x, folder):
    for role in x.keys() & {"x", "a", "b"}:
        np.save(folder / f"{role}.npy", x[role])
    source, out = folder / "x.npy", folder / "out.raw"
    if op == "dequantize" or (op == "convert" and p["out"]["type"] in PLAIN):
        given, dtype = (p, p["out_dtype"]) if op == "dequantize" else (p["in"], p["out"]["type"])
        overflow = p.get("overflow", "inf")
        casting = ["--dtype", dtype, "--overflow", overflow, "--cast", "all"]
        run("dequantize", source, out, *flags(given), *casting)
    elif op in ("quantize", "requantize", "convert"):
        given, target = ({"type": p["in_dtype"]}, p) if op == "quantize" else (p["in"], p["out"])
        params = {"x": options(given)}
        run(
            "quantize", source, out, "--params", params, "--rounding", p["rounding"], *flags(target)
        )
    else:
        target = ["--type", "uint8"] if op == "compare" else flags(p["out"])
        sides = [folder / "a.npy", folder / "b.npy"]
        params = ["--params-a", {"a": options(p["a"])}, "--params-b", {"b": options(p["b"])}]
        run("elementwise", p["operation"], *sides, out, *params, *target)
    return out.read_bytes()


@pytest.mark.parametrize("case", CASES)
def test_case(case, backend, tmp_path, recwarn):
    arrays, expected, mask = arrays_of(case)
    in_memory = through_api(case["op"], case["params"], arrays)
    if in_memory.dtype == ml_dtypes.bfloat16:
        in_memory = in_memory.view(np.uint16)
    written = through_files(case["op"], case["params"], arrays, tmp_path)
    for actual in (in_memory, np.frombuffer(written, expected.dtype).reshape(expected.shape)):
        assert_same(np.where(mask, actual, actual.dtype.type(0)), expected)
