"""The benchmark runs, at a size too small to mean anything, and its peers do the same work."""

import shutil
from fnmatch import fnmatchcase
from xml.etree import ElementTree

import numpy as np
import pytest

import qtool
from benchmarks import scripts
from benchmarks.__main__ import ROWS, main, race, row
from benchmarks.data import Data
from benchmarks.on_disk import LLAMA
from tests.support.helpers import read_safetensors


def test_a_row_gives_qtools_time_as_a_share_of_each_peers():
    # Each call gives the seconds and megabytes of the next run.
    ours, theirs = iter([(1, 30), (2, 50), (9, 40)]), iter([(4, 700), (4, 900), (3, 800)])
    results = race({"qtool": ours.__next__, "cp": theirs.__next__}, repeats=3)
    assert results["cp"] == {"seconds": 4, "ratio": 0.5, "megabytes": 900}
    assert (
        row("copy", 1.25, results) == "| copy | 2 s, 50 MB | **0.50** of cp (4 s, 900 MB) | 1.25 |"
    )


@pytest.mark.peers
def test_the_rows_run(tmp_path):
    globs = [
        "dequantize int8",
        "quantize*",
        "dequantize,*",
        "compare*",
        "add*",
        "*tiny*",
        "`qtool*",
    ]
    only = [f"--only={glob}" for glob in globs]
    results = main(["--size=2MiB", "--repeats=1", f"--chart={tmp_path / 'chart.svg'}", *only])
    wanted = {name for name in ROWS if any(fnmatchcase(name, glob) for glob in globs)}
    if not shutil.which(LLAMA):
        wanted -= {name for name in wanted if "groups of 32" in name or "int4" in name}
    assert wanted <= results.keys()
    for name, contenders in results.items():
        assert len(contenders) > 1, f"{name} has no peer"
        for result in contenders.values():
            assert result["seconds"] > 0, name
    assert "dequantize int8" in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()


@pytest.mark.peers
@pytest.mark.parametrize("layout", scripts.DECODERS)
def test_the_scripts_compute_what_qtool_does(layout, tmp_path):
    data = Data(tmp_path, 1 << 18, 1)
    source = data.quantized("int8") if layout == "int8" else data.published(layout)
    scripts.with_torch(layout, source, data.out, 1)
    qtool.files.dequantize(source, tmp_path / "ours.safetensors")
    ours, theirs = read_safetensors(tmp_path / "ours.safetensors"), read_safetensors(data.out)
    assert theirs
    for name, values in theirs.items():
        expected = ours[name + "weight" if name.endswith(".") else name]
        np.testing.assert_array_equal(values.ravel().astype("f4"), expected.ravel().astype("f4"))
