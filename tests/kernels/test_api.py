import os
import subprocess
import sys

import numpy as np
import pytest

from qtool import kernels
from qtool.kernels import Binary, Blocking, Piece, Scaling

CODES = Piece(np.zeros((2, 6), np.int8), "int8")
GROUPS = Scaling(Blocking((1, 2), (0, 0)), np.ones((2, 3), np.float32))

MISTAKES = {
    "carried as": lambda: kernels.decode(CODES._replace(dtype="uint8")),
    "complex64": lambda: kernels.decode(Piece(np.zeros(1, np.complex64), "complex64")),
    "int8": lambda: kernels.decode(CODES, "int8"),
    "wrap": lambda: kernels.decode(CODES, overflow="wrap"),
    "out must be": lambda: kernels.decode(CODES, out=np.empty((6, 2), np.float32).T),
    "256 entries": lambda: kernels.decode(CODES._replace(table=np.zeros(257, np.float32))),
    "modulo": lambda: kernels.decode(Binary("modulo", CODES, CODES)),
    "different shapes": lambda: kernels.error_sums(CODES, Piece(CODES.data.T, "int8")),
    "tolerances": lambda: kernels.error_sums(CODES, CODES, -1),
    "parameters of shape": lambda: kernels.encode(
        CODES, "int4", GROUPS._replace(scale=GROUPS.scale.T)
    ),
    "bias": lambda: kernels.encode(CODES, "int4", GROUPS._replace(bias=GROUPS.scale)),
    "outside its block": lambda: kernels.ranges(CODES, Blocking((1, 2), (0, 2))),
    "rank": lambda: kernels.ranges(CODES, Blocking((2,), (0,))),
    "cannot hold": lambda: kernels.unpack(CODES.data, 3, 17),
    "high_first": lambda: kernels.unpack(CODES.data, 2, 4, high_first=True),
    "cannot transpose": lambda: kernels.transpose(np.zeros(4)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_bad_arguments_are_refused(backend, message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()


def test_empty_pieces(backend):
    empty = Piece(np.zeros((2, 0), np.int8), "int8")
    assert kernels.decode(empty)[0].shape == (2, 0)
    assert kernels.encode(empty, "int4", GROUPS).data.shape == (2, 0)
    assert kernels.ranges(empty, Blocking((1, 0), (0, 0))).low.shape == (2, 0)
    assert kernels.error_sums(empty, empty).worst == -1


def test_out_is_filled_and_its_surroundings_are_not(backend):
    for count in [*range(70), 511, 512, 513]:
        room = np.full(count + 80, -1, np.float16)
        out = room[40 : 40 + count]
        assert kernels.decode(Piece(np.ones(count, np.int8), "int8"), "float16", out=out)[0] is out
        assert room.tolist() == [-1] * 40 + [1] * count + [-1] * 40


def test_numpy_integers_may_describe_blocks(backend):
    blocking = Blocking((np.int64(1), np.int32(4)), (np.intp(0), 0))
    assert kernels.ranges(CODES, blocking).high.shape == (2, 2)


WITHOUT_C = "import sys; sys.modules['qtool.kernels._native'] = None; "


@pytest.mark.parametrize(
    ("setting", "prelude", "expected"),
    [
        ("NumPy", "", "numpy\n"),
        ("", "", kernels.available()[-1]),
        ("", WITHOUT_C, "numpy\n"),
        ("native", WITHOUT_C, "ValueError: the native backend was not built"),
        ("cuda", "", "ValueError: unknown backend 'cuda'"),
    ],
)
def test_the_environment_chooses_the_backend(setting, prelude, expected):
    code = prelude + "from qtool import kernels; print(kernels.describe())"
    environment = {**os.environ, "QTOOL_BACKEND": setting}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert expected in done.stdout + done.stderr
