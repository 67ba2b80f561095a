"""The report in Chromium and in Firefox."""

from functools import cache

import numpy as np
import pytest

from tests.support import browsers
from tests.support.reports import layers, noisy, write_report
from tests.support.terminal import HOSTILE_NAMES

pytestmark = pytest.mark.slow
FLIPPED, GONE, NAN = "layers.3.up.weight", "layers.7.down.weight", "layers.9.down.weight"
LONG = "model.language_model.layers.5.block_sparse_moe.shared_experts.gate_up_proj.weight"


@pytest.fixture(scope="module", params=browsers.NAMES)
def browse(request):
    drivers = []

    @cache
    def driver(dark):
        drivers.append(browsers.launch(request.param, dark))
        return drivers[-1]

    yield lambda path, dark=False, **size: browsers.Tab(driver(dark), path, **size)
    for each in drivers:
        each.quit()


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """A page with failures, a skipped tensor, an exact one and every shade; and its result."""
    a = layers(12) | {LONG: np.ones((4, 4), np.float32)}
    b = {name: w + (noisy({0: w})[0] - w) * 1.1**at for at, (name, w) in enumerate(a.items())}
    b |= {FLIPPED: -a[FLIPPED], "embed": a["embed"], LONG: a[LONG] * 1.001}
    b[NAN][0, 0] = np.nan
    del b[GONE]
    return write_report(tmp_path_factory.mktemp("report"), a, b, 1, "--allow-missing")


def test_sorting_and_filtering(browse, report):
    page = browse(report[0])
    assert page.names[:2] == [NAN, FLIPPED]
    measured = [entry for entry in report[1]["tensors"] if entry["rmse"] is not None]
    by_rmse = [entry["name"] for entry in sorted(measured, key=lambda entry: entry["rmse"])]
    by_rmse.sort(key=lambda name: name == NAN)
    for order in (by_rmse[::-1], by_rmse):
        page.click("[data-key=rmse] button")
        assert page.names == [*order, GONE]
    page.click("[data-key=name] button")
    assert page.filter("UP.w layers.1") == [f"layers.{n}.up.weight" for n in (1, 10, 11)]
    assert page.filter("layers.[12].d*") == ["layers.1.down.weight", "layers.2.down.weight"]
    assert page.filter("*.1?.up.*") == ["layers.10.up.weight", "layers.11.up.weight"]
    assert len(page.filter("")) == 26
    page.click("#only-failed")
    assert page.names == [FLIPPED, NAN]
    page.click("[data-code=missing]")
    assert page.names == [GONE]
    assert "no plots, since it was not compared" in page.find(".opened").text


def test_every_tensor_that_differs_opens_its_plots(browse, report):
    page = browse(report[0])
    page.click(".tensor:nth-child(20) .of-sqnr")
    labels = page.each(".opened svg text")
    assert labels[:6] == ["0", "8", "16", "0", "4", "8"]  # columns, then rows
    assert labels[6:10] == ["-" + labels[8], "0", labels[8], "1"]  # errors, then counts
    page.click(".tensor:nth-child(20) .of-sqnr")
    assert page.each(".opened") == []
    page.each(".tensor", "node.click()")
    is_drawn = "node.getContext('2d').getImageData(0, 0, 4, 4).data.some(Boolean)"
    assert page.each(".opened canvas", is_drawn) == [True] * 24


def test_the_keyboard_goes_through_the_grid_to_a_tensor_and_back(browse, report):
    page = browse(report[0])
    page.press(*["TAB"] * (len(page.each("[data-code]")) + 1))
    page.press("ARROW_DOWN")
    assert page.focused.startswith("down.weight:")
    page.press("ARROW_RIGHT", "ARROW_RIGHT", "ARROW_RIGHT", "ARROW_LEFT")
    assert (cell := page.focused).startswith("layers.1.down.weight:")
    page.press("ENTER")
    assert [page.focused] == page.names == ["layers.1.down.weight"]
    assert len(page.each(".opened figure")) == 2
    page.press("ENTER")
    assert (page.focused, page.each(".opened")) == ("layers.1.down.weight", [])
    page.press("ESCAPE")
    assert (page.focused, len(page.names)) == (cell, 26)


@pytest.mark.parametrize("way", ["back", "reload"])
def test_back_and_reload_keep_all_that_was_chosen(browse, report, way):
    page = browse(report[0])
    page.click("[data-kind='up.weight'] th")
    page.click("[data-key=name] button")
    page.click("[data-key=name] button")
    names = page.filter("layers.1")
    assert names == [f"layers.{n}.up.weight" for n in (11, 10, 1)]
    page.click(".tensor .of-sqnr")
    if way == "back":
        (other := report[0].with_name("other.html")).write_text("<p>Elsewhere")
        page.driver.get(other.as_uri())
        page.driver.back()
    else:
        page.driver.refresh()
    assert (page.names, page.each("#filter", "node.value")) == (names, ["layers.1"])
    assert page.each("[aria-sort=descending]") == ["Tensor"]
    assert page.find("#narrowed").text.startswith("up.weight")
    assert len(page.each(".opened")) == 1


def test_escape_empties_the_box_and_then_leaves_the_choice(browse, report):
    page = browse(report[0])
    page.click("[data-kind='up.weight'] th")
    assert len(page.filter("layers.1")) == 3
    page.press("ESCAPE")
    assert (page.each("#filter", "node.value"), len(page.names)) == ([""], 12)
    page.press("ESCAPE")
    assert len(page.names) == 26


def test_one_nan_is_ringed_and_sorts_as_the_worst(browse, report):
    page = browse(report[0])
    assert len(page.each("[data-rank='0'] circle")) == 1
    for key in ("sqnr", "max", "cosine"):
        page.click(f"[data-key={key}] button")
        assert page.names[:2] == [NAN, FLIPPED]


def test_the_filter_finds_verdicts(browse, report):
    page = browse(report[0])
    assert page.filter("failed") == [NAN, FLIPPED]
    assert page.filter("skipped") == [GONE]
    assert page.filter("exact") == ["embed"]


def test_on_a_phone_the_focused_cell_is_wholly_in_view(browse, report):
    page = browse(report[0], width=390)
    page.press(*["TAB"] * (len(page.each("[data-code]")) + 1), "ARROW_DOWN", "ARROW_RIGHT")
    margins = """
        const box = (node) => node.getBoundingClientRect(), cell = document.activeElement;
        return [box(cell).left - box(cell.parentNode.cells[0]).right,
                box(cell.closest(".scrolls")).right - box(cell).right];"""
    for key in ["ARROW_RIGHT"] * 10 + ["ARROW_LEFT"] * 10:
        page.press(key)
        assert min(page.script(margins)) >= 0


@pytest.mark.parametrize("dark", [False, True])
@pytest.mark.parametrize("width", [390, 1280])
def test_the_page_fits_and_can_be_read(browse, report, width, dark):
    page = browse(report[0], dark, width=width)
    page.each(".tensor", "node.click()")
    background = page.each("body", "getComputedStyle(node).backgroundColor.match(/[0-9]+/)[0]")
    assert (int(background[0]) < 128) == dark
    assert page.each("html", "[innerWidth, node.scrollWidth - node.clientWidth]") == [[width, 0]]
    assert max(page.each("figcaption span", "node.getClientRects().length")) == 1
    contrast, text = page.script(browsers.LEAST_CONTRAST)
    assert contrast >= 4.5, text
    page.script("scrollTo(0, document.body.scrollHeight - 2000)")
    assert page.each("[data-key=name]", "Math.round(node.getBoundingClientRect().top)") == [0]


def test_names_stay_text(browse, tmp_path):
    a = dict.fromkeys(HOSTILE_NAMES, np.ones(4, np.float32))
    page = browse(write_report(tmp_path, a, dict.fromkeys(a, np.zeros(4, np.float32)), 1)[0])
    assert (page.names, page.each("img")) == (HOSTILE_NAMES, [])


@pytest.fixture(scope="module")
def large_report(tmp_path_factory):
    names = [f"layers.{n}.experts.{e}.weight" for n in range(100) for e in range(200)]
    a = dict.fromkeys(names, np.ones(2, np.float32))
    return write_report(tmp_path_factory.mktemp("large"), a, a)[0]


def test_twenty_thousand_tensors_make_a_small_document(browse, large_report):
    page = browse(large_report)
    assert len(page.each("*", "0")) < 5000
    page.click("#more")
    assert page.each("#count") == ["Showing 200 of 20,000"]
    assert page.filter("99.experts.199") == ["layers.99.experts.199.weight"]
