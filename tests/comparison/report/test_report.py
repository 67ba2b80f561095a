import base64
import re

import numpy as np
import pytest

import qtool
from qtool.arrays import InMemory
from qtool.arrays.pipeline import run_tasks
from qtool.comparison.report.error_map import ErrorMap
from tests.support.helpers import refused, write_safetensors
from tests.support.llama_gguf import write_llama_gguf
from tests.support.model_folders import config_of
from tests.support.reports import RNG, Page, layers, noisy, text_of, write_report
from tests.support.terminal import HOSTILE_NAMES, on_screen


def mapped(a, b):
    error = (b.astype(np.float64) - a)[np.isfinite(a) & np.isfinite(b)]
    error_map = ErrorMap(InMemory(a), InMemory(b), float(np.abs(error).max()))
    run_tasks(error_map.tasks())
    plot = error_map.plot()
    levels = np.frombuffer(base64.b64decode(plot["levels"]), np.uint8)
    return plot | {"levels": levels.reshape(-(-plot["matrix"][0] // plot["cell"][0]), -1)}, error


@pytest.mark.parametrize("shape", [(130, 300), (7, 19, 45), (1001,), (200, 1), ()])
def test_the_map_and_histogram_agree_with_numpy(small_pieces, shape):
    a, b = np.asarray(RNG.normal(0, 1, shape), "f4"), np.asarray(RNG.normal(0, 1, shape), "f4")
    heat, error = mapped(a, b)
    largest = np.abs(error).max()
    counts = np.histogram(error, 61, (-largest, largest))[0]
    assert heat["counts"] == counts.tolist()
    matrix, (height, width) = error.reshape(heat["matrix"]), heat["cell"]
    rows, columns = range(0, matrix.shape[0], height), range(0, matrix.shape[1], width)
    cells = [[matrix[r : r + height, c : c + width] for c in columns] for r in rows]
    expected = np.array([[np.sqrt(np.mean(cell**2)) for cell in row] for row in cells])
    assert heat["peak"] == pytest.approx(expected.max())
    assert np.array(heat["levels"]) == pytest.approx(254 * expected / expected.max(), abs=0.51)


def test_only_nan_and_infinity_that_differ_are_marked():
    a = np.float32([[np.nan, np.inf, 1, np.inf, 1]])
    b = np.float32([[np.nan, np.inf, np.nan, -np.inf, 3]])
    with np.errstate(invalid="ignore"):
        assert mapped(a, b)[0]["levels"].tolist() == [[0, 0, 255, 255, 254]]


def test_the_page_holds_the_result_and_refers_to_nothing_else(tmp_path):
    a = layers(5)
    b = noisy(a) | {"layers.3.up.weight": -a["layers.3.up.weight"]}
    path, result = write_report(tmp_path, a, b, status=1)
    page = Page(path)
    assert page.find("title")[0]["text"].startswith("Failed")
    assert [row[0] for row in page.data["rows"]] == list(a)
    sqnr = [entry["sqnr_db"] for entry in result["tensors"]]
    assert [row[4] for row in page.data["rows"]] == pytest.approx(sqnr)
    assert [h["text"] for h in page.find("h3")] == [list(a)[at] for at in np.argsort(sqnr)[:6]]
    [bad] = page.find("td", **{"class": "bad"})
    assert (bad["title"], bad["data-first"]) == ("layers.3.up.weight: -6.0 dB", "3")
    assert not re.search(r"https?:|src=|href=|url\(|@import", path.read_text("utf-8"))


def test_names_add_no_elements(tmp_path):
    def elements(names):
        a = dict.fromkeys(names, np.ones(4, np.float32))
        page = Page(write_report(tmp_path, a, dict.fromkeys(names, np.zeros(4, "f4")), 1)[0])
        assert [row[0] for row in page.data["rows"]] == names
        return [(element["tag"], *sorted(element.keys() - {"text"})) for element in page.elements]

    assert elements(HOSTILE_NAMES) == elements(list("abcde"))


def test_tensors_that_cannot_be_measured(tmp_path):
    both = {"empty": np.zeros((0, 2)), "zero": np.zeros(3), "ids": np.arange(3)}
    a = both | {"gone": np.ones(1), "shape": np.ones(2), "nan": np.ones(1), "flag": np.array(True)}
    b = both | {"new": np.ones(1), "shape": np.ones(3), "nan": [np.nan], "flag": np.array(False)}
    page = Page(write_report(tmp_path, a, b, status=1)[0])
    assert {row[0] for row in page.data["rows"]} == a.keys() | b.keys()
    assert {heading["text"] for heading in page.find("h3")} == {
        "nan",
        "flag",
        "gone",
        "new",
        "shape",
    }
    assert "nan: not finite" in [cell["title"] for cell in page.find("td", **{"class": "bad"})]
    assert Page(write_report(tmp_path, {}, {}, status=1)[0]).data == {"rows": []}


def test_skipped_tensors_are_neither_exact_nor_passed(tmp_path):
    a = layers(2)
    path, _ = write_report(tmp_path, a, dict(list(a.items())[:3]), 0, "--allow-missing")
    assert "Passed 3 tensors 2 skipped" in text_of(path)
    classes = [cell.get("class") for cell in Page(path).find("td", tabindex="-1")]
    assert sorted(classes) == ["exact"] * 3 + ["skipped"] * 2


def test_the_grid_names_the_worst_and_keeps_its_colours_for_the_usual(tmp_path):
    a = {f"layers.{n}.{kind}.weight": np.ones(4) for n in range(20) for kind in ("up", "down")}
    sqnr = {name: 40 + n // 2 / 10 + 2 * (n % 2) for n, name in enumerate(a)}
    sqnr["layers.7.up.weight"] = 10
    b = {name: 1 + np.array([1, -1, 1, -1]) * 10 ** (-db / 20) for name, db in sqnr.items()}
    path, _ = write_report(tmp_path, a, b)
    assert "Worst kind: up.weight (lowest 10.0 dB)" in text_of(path)
    assert "Worst depth: layer 7 (lowest 10.0 dB)" in text_of(path)
    assert all(Page(path).find("td", **{"class": f"shade-{shade}"}) for shade in range(6))


@pytest.mark.parametrize("fault", ["transposed", "shape", "nonfinite"])
def test_one_fault_is_the_worst_kind_and_depth_as_in_the_terminal(tmp_path, fault):
    a = layers(12, (16, 16) if fault == "transposed" else (8, 16))
    b = noisy(a) | {name: noisy(noisy(noisy(a)))[name] for name in a if ".up." in name}
    name = "layers.5.down.weight"
    b[name] = b[name].T.copy()
    if fault == "nonfinite":
        b[name] = a[name].copy()
        b[name][3, 11] = np.nan
    text = text_of(write_report(tmp_path, a, b, 1)[0])
    assert "Worst kind: down.weight (1 failed) Worst depth: layer 5 (1 failed)" in text
    assert f"First to fail: {name} {fault}" in text
    assert ("in 1 of 128 values, at [3, 11]" in text) == (fault == "nonfinite")
    lines = on_screen("compare", tmp_path / "a.safetensors", tmp_path / "b.safetensors", status=1)
    assert lines[0].startswith("kind of layer") and lines[1].startswith("down.weight")


def test_the_first_failure_is_that_of_the_lowest_layer(tmp_path):
    a = dict(sorted(layers(12).items()))
    wrong = {name: -a[name] for name in ("layers.10.up.weight", "layers.7.up.weight")}
    assert "First to fail: layers.7.up" in text_of(write_report(tmp_path, a, a | wrong, 1)[0])


def test_encoder_and_decoder_layers_of_one_number_stay_apart(tmp_path):
    a = {f"model.{s}.{n}": w for s in ("encoder", "decoder") for n, w in layers(3).items()}
    name = "model.decoder.layers.1.up.weight"
    path, _ = write_report(tmp_path, a, noisy(a) | {name: -a[name]}, 1)
    assert "Worst depth: decoder layer 1 (1 failed)" in text_of(path)
    page = Page(path)
    stacks = [(th["text"], th["colspan"]) for th in page.find("th", **{"class": "stack"})]
    assert stacks == [("encoder", "3"), ("decoder", "3")]
    [bad] = page.find("td", **{"class": "bad"})
    assert (bad["data-stack"], bad["data-first"]) == ("decoder", "1")


def test_a_thousand_tensors_all_have_plots_in_a_few_megabytes(tmp_path):
    a = dict.fromkeys(layers(500, (1,)), RNG.normal(0, 1, (32, 48)).astype(np.float32))
    path, _ = write_report(tmp_path, a, dict.fromkeys(a, noisy(a)["embed"]))
    assert all(row[-1] for row in Page(path).data["rows"])
    assert path.stat().st_size < 3e6


def test_with_too_many_tensors_the_worst_have_plots_and_the_page_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("qtool.comparison.report.shortlist._MOST_PLOTS", 4)
    a = layers(5)
    path, result = write_report(tmp_path, a, noisy(a))
    worst = sorted(result["tensors"], key=lambda entry: entry["sqnr_db"])[:4]
    assert {row[0] for row in Page(path).data["rows"] if row[-1]} == {e["name"] for e in worst}
    assert "Of the 11 tensors that differ, the worst 4 have plots" in text_of(path)


def test_the_overview_stays_small_and_keeps_the_failure(tmp_path):
    a = layers(300, (2,)) | {f"solo{n}": np.ones(2, np.float32) for n in range(50)}
    page = Page(write_report(tmp_path, a, a | {"layers.201.up.weight": np.zeros(2)}, 1)[0])
    assert len(page.find("td")) < 2500
    [bad] = page.find("td", **{"class": "bad"})
    assert (bad["data-first"], bad["data-last"]) == ("200", "203")


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("a.safetensors", "same file"), ("absent/r.html", "does not exist"), ("", "name of a file")],
)
def test_bad_destinations_are_refused(tmp_path, name, complaint):
    source = write_safetensors(tmp_path / "a.safetensors", layers(1))
    before = source.read_bytes()
    assert complaint in refused("compare", source, source, "--html", tmp_path / name)
    assert list(tmp_path.iterdir()) == [source] and source.read_bytes() == before


def test_a_source_opened_with_load_is_not_overwritten(tmp_path):
    source = write_safetensors(tmp_path / "a.safetensors", layers(1))
    before = source.read_bytes()
    with qtool.load(source) as tensors, pytest.raises(qtool.QtoolError, match="same file"):
        qtool.compare(tensors, tensors, html=source)
    assert source.read_bytes() == before


@pytest.mark.parametrize("victim", ["b.gguf", "m/config.json"])
def test_the_report_replaces_neither_a_model_nor_a_side_file(tmp_path, victim):
    (tmp_path / "m").mkdir()
    (tmp_path / "m/config.json").write_text("{}")
    source = write_safetensors(tmp_path / "m/model.safetensors", layers(1))
    write_llama_gguf(tmp_path / "b.gguf", {}, config_of("llama"))
    before = (tmp_path / victim).read_bytes()
    refused("compare", "--html", tmp_path / victim, tmp_path / "m", source)
    assert (tmp_path / victim).read_bytes() == before
