import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qtool.commands.show import show
from tests.support.helpers import refused, run, write_safetensors
from tests.support.terminal import on_screen

RNG = np.random.default_rng(2)
CODES = RNG.integers(-128, 128, (3, 10, 64), np.int8)
SCALE = RNG.uniform(0.5, 2, (3, 10, 4)).astype(np.float32)
ZERO_POINT = RNG.integers(-9, 9, (3, 10, 4), np.int8)
VALUES = (CODES.astype(np.float32) - ZERO_POINT.repeat(16, -1)) * SCALE.repeat(16, -1)


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    tensors = {"w": CODES, "w_scale": SCALE, "w_zero_point": ZERO_POINT}
    return write_safetensors(tmp_path_factory.mktemp("show") / "w.safetensors", tensors)


def shown(*arguments):
    [entry] = run("show", *arguments, "--json").json["tensors"]
    return entry


def one(tmp_path, array):
    return write_safetensors(tmp_path / "one.safetensors", {"x": array})


def part(length):
    bound = st.none() | st.integers(-length - 3, length + 3)
    steps = st.sampled_from([None, 1, 2, 17, -1, -5])
    return st.integers(-length, length - 1) | st.builds(slice, bound, bound, steps)


def spell(index):
    if isinstance(index, int):
        return str(index)
    return ":".join("" if n is None else str(n) for n in (index.start, index.stop, index.step))


@given(st.tuples(*map(part, CODES.shape)), st.integers(1, 3))
def test_slices_mean_what_they_do_in_numpy(grouped, index, axes):
    index = index[:axes]
    text = ",".join(map(spell, index))
    [entry] = show(grouped, slice=text).tensors
    assert entry.codes == CODES[index].tolist()
    assert entry["values"] == VALUES[index].tolist()
    assert show(grouped, slice=entry.slice).tensors == [entry]
    assert "values" in run("show", grouped, f"--slice={text}").out


def test_parameters_are_those_of_the_blocks_touched(grouped, backend, small_pieces):
    entry = shown(grouped, "--slice", "-1,2:4,14:34")
    assert entry["scale"] == SCALE[-1, 2:4, 0:3].tolist()
    assert entry["zero_point"] == ZERO_POINT[-1, 2:4, 0:3].tolist()
    assert (entry["type"], entry["block_shape"]) == ("int8", [1, 1, 16])
    assert shown(grouped, "--slice", "[..., 3]")["codes"] == CODES[..., 3].tolist()


def test_the_default_is_a_corner_and_the_statistics_are_of_the_whole(grouped, small_pieces):
    entry = shown(grouped)
    assert entry["values"] == VALUES[:1, :4, :6].tolist()
    assert (entry["min"], entry["max"]) == (VALUES.min(), VALUES.max())
    assert entry["histogram"]["counts"] == np.histogram(VALUES.astype(float), 64)[0].tolist()


def test_the_screen_labels_rows_columns_and_blocks(grouped):
    lines = [line.split() for line in on_screen("show", grouped, "--slice", "1,2:4,15:17")]
    assert lines[3:6] == [
        ["codes", "15", "16"],
        ["1,2", *map(str, CODES[1, 2, 15:17])],
        ["1,3", *map(str, CODES[1, 3, 15:17])],
    ]
    assert lines[7] == ["scale", "0:16", "16:32"]
    assert np.float32(lines[8][1:]) == pytest.approx(SCALE[1, 2, :2], rel=1e-6)


def test_wide_slices_continue_below_in_a_terminal(grouped):
    lines = on_screen("show", grouped, "--slice", "0,0")
    assert max(map(len, lines)) <= 80
    start = next(at for at, line in enumerate(lines) if line.startswith("codes"))
    rows = lines[start + 1 : lines.index("", start) : 2]
    assert [int(code) for row in rows for code in row.split()[1:]] == CODES[0, 0].tolist()


@pytest.mark.parametrize(
    ("array", "values", "counts"),
    [
        (np.float32(1.5), 1.5, [1]),
        (np.zeros((0, 3), np.float32), [], None),
        (np.array([True, False, True]), [1, 0, 1], [1, 2]),
        (np.array([-1, 2, 2, 0], np.int16), [-1, 2, 2, 0], [1, 1, 0, 2]),
        (np.array([2**64 - 1], np.uint64), [2**64 - 1], [1]),
        (np.array([np.nan, np.inf, -np.inf], np.float16), [None, "inf", "-inf"], None),
        (np.array([-1.7e308, 1.7e308]), [-1.7e308, 1.7e308], [1, *[0] * 62, 1]),
        (np.array([0.5, np.nan], ml_dtypes.float8_e4m3fn), [0.5, None], [1]),
    ],
)
def test_every_kind_of_plain_tensor(tmp_path, array, values, counts):
    entry = shown(one(tmp_path, array))
    assert (entry["values"], entry["codes"], entry["scale"]) == (values, None, None)
    assert (entry["histogram"] and entry["histogram"]["counts"]) == counts
    assert on_screen("show", one(tmp_path, array))[0] == "x"


def test_complex_values_are_shown_as_their_parts(tmp_path):
    np.save(tmp_path / "z.npy", np.array([1 + 2j, 3 - 4j], np.complex64))
    assert shown(tmp_path / "z.npy")["values"] == [[1, 2], [3, -4]]
    assert ["1", "3", "-4"] in [line.split() for line in on_screen("show", tmp_path / "z.npy")]


def test_small_floats_show_their_bit_patterns(tmp_path):
    codes = np.array([1.0, -448.0], ml_dtypes.float8_e4m3fn)
    path = write_safetensors(tmp_path / "t.safetensors", {"w": codes, "w_scale": np.float32(2)})
    assert (shown(path)["codes"], shown(path)["values"]) == ([0x38, 0xFE], [2, -896])
    assert ["0x38", "0xfe"] in [line.split() for line in on_screen("show", path)]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("0,0,0,0", "more axes than shape [3, 10, 64]"),
        ("3", "index 3 is outside axis 0"),
        ("0,-11", "index -11 is outside axis 1"),
        ("a:b", "cannot have 'a:b'"),
        ("::0", "cannot have '::0'"),
        ("0,,1", "cannot have ''"),
    ],
)
def test_bad_slices_are_refused(grouped, text, complaint):
    assert complaint in refused("show", grouped, "--slice", text)


def test_a_huge_slice_is_refused_with_a_way_out(tmp_path):
    message = refused("show", one(tmp_path, np.zeros((400, 400), np.int8)), "--slice", ":")
    assert "160,000 values" in message and "dequantize" in message


def test_one_of_several_tensors_must_be_named(tmp_path):
    path = write_safetensors(tmp_path / "t.safetensors", {"a": np.ones(1), "b": np.zeros(1)})
    assert f"{path}::a" in refused("show", path)
    assert shown(f"{path}::b")["values"] == shown(path, "--include", "b")["values"] == [0]
