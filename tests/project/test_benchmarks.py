"""The benchmark runs, at a size too small to mean anything, and its peers do the same work."""

from xml.etree import ElementTree

import numpy as np
import pytest

import qtool
from benchmarks import in_memory, scripts
from benchmarks.__main__ import ROWS, main
from benchmarks.data import Data
from tests.support.helpers import read_safetensors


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
    assert in_memory.ROWS.keys() <= results.keys() <= ROWS.keys()
    assert all(result["qtool"]["ratio"] == 1 and len(result) > 1 for result in results.values())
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
