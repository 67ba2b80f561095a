"""A zip member's CRC is checked as its bytes pass, in whatever order they are read."""

import zlib

import numpy as np
import pytest

from qtool.formats.crc import RunningCrc
from tests.support.helpers import refused, run
from tests.support.pytorch_files import save, state_dict, tensor

VALUES = np.arange(1, 4097, dtype=np.float32).reshape(64, 64)


@pytest.mark.parametrize("seed", range(20))
def test_runs_in_any_order_give_zlibs_crc(seed):
    random = np.random.default_rng(seed)
    data = random.integers(0, 256, random.integers(20, 70_000), np.uint8)
    cuts = np.unique([0, data.size, *random.integers(1, data.size, 12)]).tolist()
    running = RunningCrc(data.size)
    for at in random.permutation(len(cuts) - 1):
        assert running.value is None
        start, stop = cuts[at : at + 2]
        running.add(start, data[start:stop])
        for again in (start, max(start - 3, 0), stop - 1):  # these overlap it, and must not count
            running.add(again, data[again : stop + 2])
    assert running.value == zlib.crc32(data)


def with_zeroed_bytes(path):
    row = VALUES[60].tobytes()
    path.write_bytes(path.read_bytes().replace(row, bytes(len(row))))
    return path


@pytest.mark.parametrize("piece", [256, 1 << 20])
def test_zeroed_bytes_in_a_pytorch_zip_are_found(tmp_path, monkeypatch, piece):
    monkeypatch.setattr("qtool.arrays.boxes.PIECE", piece)
    path = save(tmp_path / "model.pt", state_dict({"w": VALUES}))
    run("check", path)
    with_zeroed_bytes(path)
    assert "CRC" in run("check", path, status=1).out
    for command in ("convert", "quantize"):
        assert "CRC" in refused(command, path, tmp_path / "out.safetensors")
    assert not (tmp_path / "out.safetensors").exists()


def test_check_reads_what_no_tensor_covers(tmp_path):
    path = save(tmp_path / "model.pt", {"w": tensor(VALUES, 0, (2, 64), (64, 1))})
    run("check", path)
    assert "CRC" in run("check", with_zeroed_bytes(path), status=1).out
