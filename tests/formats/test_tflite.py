import functools
import sys

import numpy as np
import pytest

from tests.support.container_files import decoded, integers, listed, normal
from tests.support.helpers import assert_same, peak_megabytes, refused, run

pytest.importorskip("tflite")

from samples.tflite_builder import Operator, Subgraph, Tensor, build

CODES = integers(-127, 127, (2, 3, 4), np.int8)
SCALES = np.float32([0.5, 0.1, 0.03])


@pytest.fixture
def write(tmp_path):
    def write(*subgraphs, **options):
        graphs = [each if isinstance(each, Subgraph) else Subgraph(each) for each in subgraphs]
        (tmp_path / "model.tflite").write_bytes(build(*graphs, **options))
        return tmp_path / "model.tflite"

    return write


def constant(name, array, scale=(), zero_point=(), axis=0, **more):
    type = array.dtype.name.upper()
    return Tensor(name, type, array.shape, array.tobytes(), scale, zero_point, axis, **more)


@pytest.mark.parametrize("outside", [False, True])
def test_constants(write, backend, small_pieces, outside):
    unsigned, wide = CODES.view(np.uint8), np.int64([1 << 40, -7, 0])
    half = normal(2, 2).astype(np.float16)
    tensors = [
        constant("channels", CODES, SCALES, [0, 1, -2], axis=1),
        constant("legacy", unsigned, 0.25, 130),
        constant("", wide, SCALES, [0, 0, 0], axis=3),
        constant("half", half),
        constant("shape", np.int32([1, -1])),
        Tensor("odd", "INT4", (3, 1), bytes([0xF8, 0x07]), SCALES, [0, 0, 0]),
        Tensor("even", "INT4", (1, 4), bytes([0x21, 0xED]), 2.0),
    ]
    expected = {
        "channels": (CODES - np.float32([[0], [1], [-2]])) * SCALES[:, None],
        "legacy": (unsigned - np.float32(130)) / 4,
        "tensor_2": wide.astype(np.float32) * SCALES,
        "half": half.astype(np.float32),
        "odd": (np.float32([-8, -1, 7]) * SCALES)[:, None],
        "even": np.float32([[2, 4, -6, -4]]),
    }
    actual = decoded(write(tensors, outside=outside))
    assert sorted(actual) == sorted(expected)
    for name, values in expected.items():
        assert_same(actual[name], values)


def test_repeated_names_are_numbered_and_shared_weights_are_listed_once(write):
    first, second = constant("w", CODES, 0.5), constant("w", -CODES, 0.5)
    path = write([first, second, constant("w_scale", normal(2))], [first, constant("w", CODES, 2)])
    assert list(listed(path)) == ["w", "w#2", "w_scale", "w#3"]
    actual = decoded(path)
    for name, factor in (("w", 0.5), ("w#2", -0.5), ("w#3", 2)):
        np.testing.assert_array_equal(actual[name], CODES * np.float32(factor))
    assert_same(actual["w_scale"], normal(2))


def test_two_bit_and_unsigned_four_bit_codes_run_across_rows(write):
    tensors = [
        Tensor("two", "INT2", (2, 3), bytes([0b11_10_01_00, 0b01_10]), SCALES, [0, 1, 0], axis=1),
        Tensor("four", "UINT4", (3, 1), bytes([0xF0, 0x09]), 0.5, 8),
    ]
    actual = decoded(write(tensors))
    assert_same(actual["two"], np.float32([[0, 0, -2], [-1, -3, 1]]) * SCALES)
    assert_same(actual["four"], np.float32([[-4], [3.5], [0.5]]))


def in_blocks(name, codes, *fields):
    """`fields` are the tensors of its scales and zero points, and the size of its blocks."""

    def details(builder):
        builder.StartObject(len(fields))
        for slot, value in enumerate(fields):
            builder.PrependInt32Slot(slot, value, 0)
        return builder.EndObject()

    return constant(name, codes, more_quantization={"DetailsType": 2, "Details": details})


@pytest.mark.parametrize("zero_points", [-1, 0, 3], ids=["none", "left out", "stored"])
def test_blocks_run_along_the_last_axis(write, small_pieces, zero_points):
    codes, zeros = integers(-8, 7, (4, 128), np.int8), integers(-2, 2, (4, 4), np.int8)
    scales = normal(4, 4).astype(np.float16)
    tensors = [computed("x"), in_blocks("w", codes, 2, zero_points, 32), constant("s", scales)]
    actual = decoded(write([*tensors, constant("z", zeros)], [*tensors, constant("z", zeros)]))
    offset = np.repeat(zeros, 32, 1) * (zero_points == 3)
    assert list(actual) == ["w"]
    assert_same(actual["w"], np.float32(codes - offset) * np.repeat(scales, 32, 1))


@pytest.mark.parametrize(
    ("fields", "words"),
    [((9, -1, 2), "no stored scales"), ((1, -1, 4), "needs [2, 3, 1]"), ((1, -1, 0), "do not fit")],
)
def test_blocks_that_their_scales_do_not_fit_are_refused(write, fields, words):
    path = write([in_blocks("w", CODES, *fields), constant("s", normal(2, 3, 2))])
    assert words in refused("dequantize", path, path.with_suffix(".npz"))


@pytest.mark.parametrize("op", ["FULLY_CONNECTED", "AcmeMatMul"])
def test_codes_with_no_scale_that_an_operator_multiplies_by_are_refused(write, op):
    tensors = [computed("x"), constant("w", CODES), computed("y")]
    path = write(Subgraph(tensors, [Operator(op, [0, 1], [2])]))
    assert f"the operator {op} reads" in refused("dequantize", path, path.with_suffix(".npz"))


def test_a_compiled_model_gets_a_note_and_no_warning(write):
    tensors = [constant("flash", integers(0, 255, (999,), np.uint8)), computed("y", 0.5, 0)]
    path = write(Subgraph(tensors, [Operator("ethos-u", [0], [1])]))
    findings = run("check", path, "--json").json["findings"]
    assert [(each["code"], each["severity"]) for each in findings] == [("compiled", "note")]


def test_masks_and_zero_states_are_healthy_and_zero_weights_are_not(write):
    mask = np.tri(32, dtype=np.int8)
    tensors = [
        constant("plain", mask),
        constant("fitted", mask * np.int8(-1) ^ np.int8(-128), 1 / 255, -128),
        constant("unit", mask, 1.0, 0),
        constant("zeros", np.zeros((1, 8), np.float32)),
        constant("kernel", np.zeros((8, 8), np.float32)),
        computed("y"),
    ]
    operators = [Operator("MUL", [at, 5], [5]) for at in range(3)]
    path = write(Subgraph(tensors, [*operators, Operator("FULLY_CONNECTED", [3, 4], [5])]))
    result = run("check", path, "--json").json
    assert not result["findings"]
    assert [tensor["name"] for tensor in result["tensors"] if tensor["findings"]] == ["kernel"]


def computed(name, scale=(), zero_point=()):
    return Tensor(name, "INT8" if scale else "FLOAT32", (1, 4), b"", scale, zero_point)


def codes_like(path, name):
    np.save(path.parent / "x.npy", np.float32([[0.25, -0.25, 1.25, 100]]))
    out = path.parent / "x.raw"
    run("quantize", path.parent / "x.npy", out, "--like", f"{path}::{name}")
    return np.fromfile(out, np.int8).tolist()


def test_activations_come_inputs_first_and_serve_like(write):
    tensors = [computed("logits", 0.25, -3), computed("hidden", 1.0, 0), computed("image", 0.5, 1)]
    path = write(Subgraph([*tensors, computed("float")], inputs=[2], outputs=[0]))
    activations = listed(path, "activations")
    assert list(activations) == ["image", "logits", "hidden"]
    facts = {"name": "image", "type": "int8", "shape": [1, 4], "scale": 0.5, "zero_point": 1}
    assert activations["image"] == facts
    assert codes_like(path, "image") == codes_like(path, "input") == [2, 0, 4, 127]  # ties away
    assert codes_like(path, "output") == [-2, -4, 2, 127]


def test_check_reports_an_activation_whose_scale_is_not_finite(write):
    path = write([constant("w", CODES, 0.5, 0), computed("hidden", np.inf, 0)])
    [finding] = run("check", path, "--json", status=1).json["findings"]
    assert finding["code"] == "bad_scale"
    assert finding["message"] == "activation 'hidden': its scale is not finite"


def test_input_means_the_codes_that_a_float_input_becomes(write):
    tensors = [computed("x"), computed("y"), computed("last", 0.25, -3), computed("first", 0.5, 1)]
    operators = [Operator("QUANTIZE", [0], [3]), Operator("DEQUANTIZE", [2], [1])]
    path = write(Subgraph(tensors, operators, [0], [1]))
    assert (codes_like(path, "input")[0], codes_like(path, "output")[0]) == (2, -2)


def test_a_real_name_wins_over_the_word_and_two_inputs_need_names(write):
    tensors = [computed("a", 0.5, 1), computed("b", 0.5, 2), computed("output", 0.5, 3)]
    path = write(Subgraph(tensors, inputs=[0, 1], outputs=[1]))
    assert codes_like(path, "output")[0] == 4
    like = ("--like", f"{path}::input")
    assert "'a', 'b'" in refused("quantize", path.parent / "x.npy", path.parent / "y.raw", *like)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"more_quantization": {"DetailsType": 2}}, "blockwise quantization"),
        ({"more": {"Sparsity": lambda builder: builder.table("SparsityParameters")}}, "sparse"),
        ({"more": {"Type": 99}}, "type 99"),
        ({"scale": SCALES}, "needs [2, 1, 1]"),
        ({"scale": SCALES, "axis": 5}, "axis 5"),
        ({"scale": 1.0, "zero_point": 300}, "zero point 300"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_decoded_is_listed_and_refused_by_name(write, changes, words):
    path = write([constant("w", CODES, **changes)])
    assert words in listed(path)["w"]["findings"][0]["message"]
    assert words in refused("dequantize", path, path.with_suffix(".npz"))


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (Tensor("w", "INT8", (5, 5), CODES.tobytes(), 1.0), "takes 25 bytes, but it has 24"),
        (Tensor("w", "INT8", (-1, 4), CODES.tobytes(), 1.0), "not a shape"),
        (Tensor("w", "INT8", (2,), more={"Buffer": 9}), "buffer 9"),
    ],
    ids=["size", "shape", "buffer"],
)
def test_an_inconsistent_model_is_refused(write, tensor, words):
    assert words in refused("inspect", write([tensor]))


def test_tables_that_share_their_bytes_cannot_multiply_the_work(write):
    shared = {"Name": functools.cache(lambda builder: builder.CreateString("n" * 10_000))}
    tensors = [Tensor("", "INT8", (1,), more=shared)] * 50
    assert "far more than" in refused("inspect", write(tensors))


def test_what_is_left_out_is_mentioned(write):
    tensors = [constant("blob", np.zeros(1000, np.uint8)), computed("bad", float("nan"))]
    path = write(Subgraph(tensors, [Operator("ethos-u", [0], [1])]))
    notes = " ".join(note["message"] for note in run("inspect", path, "--json").json["notes"])
    assert all(words in notes for words in ("'blob'", "'ethos-u'", "activation 'bad'"))


def test_a_missing_package_gives_the_install_command(write, monkeypatch):
    path = write([constant("w", CODES, 0.5)])
    monkeypatch.setitem(sys.modules, "tflite", None)
    assert "pip install" in refused("inspect", path)


@pytest.mark.slow
def test_the_file_is_not_loaded(write):
    layers = [np.full((512, 512), n, np.int32) for n in range(300)]
    path = write([constant(f"w{n}", layer, 0.5) for n, layer in enumerate(layers)])
    assert peak_megabytes("dequantize", path, "-") < 200
