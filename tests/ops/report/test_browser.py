"""The report in headless Chromium, driven by a script that the test appends to it."""

import json
import os
import shutil
import subprocess
from urllib.parse import unquote

import numpy as np
import pytest

from tests.cli.terminal import HOSTILE_NAMES
from tests.ops.report.test_report import layers, noisy, write_report

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]
DRIVER = """<script>{
const $ = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const names = () => all("#tensors .name").map((cell) => cell.textContent);
const type = (text) => {
  $("#filter").value = text;
  $("#filter").dispatchEvent(new Event("input"));
};
const seen = {};
STEPS
document.body.textContent = "RESULT:" + encodeURIComponent(JSON.stringify(seen)) + ":";
}</script>"""

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="no chromium on PATH")]


def browse(report, steps, *flags):
    """Run `steps` in the page, and return what they put in `seen`."""
    driven = report.with_name("driven.html")
    driven.write_bytes(report.read_bytes() + DRIVER.replace("STEPS", steps).encode())
    profile = f"--user-data-dir={report.with_name('profile')}"
    command = [CHROMIUM, *FLAGS, *flags, profile, "--dump-dom", driven.as_uri()]
    page = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    return json.loads(unquote(page.split("<body>RESULT:")[1].split(":")[0]))


def test_sorting_filtering_and_drawing(tmp_path):
    a = layers(12)
    b = noisy(a) | {"layers.3.up.weight": -a["layers.3.up.weight"]}
    del b["layers.7.down.weight"]
    report, result = write_report(tmp_path, a, b, status=1)
    seen = browse(
        report,
        """
        seen.first = names().slice(0, 2);
        $("[data-key=rmse] button").click(); seen.rmse = names();
        $("[data-key=rmse] button").click(); seen.reversed = names();
        $("[data-key=name] button").click(); type("UP layers.1"); seen.filtered = names();
        type(""); $("#only-failed").click(); seen.failed = names(); $("#only-failed").click();
        $("[data-code=missing]").click(); seen.missing = names();
        $("#overview td[title^='layers.10.down']").click(); seen.cell = names();
        $("#narrowed").click(); seen.count = $("#count").textContent;
        seen.drawn = all(".cards canvas").map((canvas) =>
          canvas.getContext("2d").getImageData(0, 0, 16, 8).data.some(Boolean));
        """,
    )
    measured = [entry for entry in result["tensors"] if entry["rmse"] is not None]
    by_rmse = [entry["name"] for entry in sorted(measured, key=lambda entry: entry["rmse"])]
    assert seen == {
        "first": ["layers.7.down.weight", "layers.3.up.weight"],
        "rmse": [*by_rmse[::-1], "layers.7.down.weight"],
        "reversed": [*by_rmse, "layers.7.down.weight"],
        "filtered": [f"layers.{n}.up.weight" for n in (1, 10, 11)],
        "failed": ["layers.3.up.weight", "layers.7.down.weight"],
        "missing": ["layers.7.down.weight"],
        "cell": ["layers.10.down.weight"],
        "count": "Showing 25 of 25",
        "drawn": [True] * 5,
    }


@pytest.mark.parametrize(("scheme", "is_light"), [(0, False), (1, True)])
def test_names_stay_text_in_light_and_dark(tmp_path, scheme, is_light):
    a = dict.fromkeys(HOSTILE_NAMES, np.ones(4, np.float32))
    seen = browse(
        write_report(tmp_path, a, dict.fromkeys(a, np.zeros(4, np.float32)), status=1)[0],
        """
        seen.names = names(); seen.images = all("img").length;
        seen.light = getComputedStyle(document.body).backgroundColor.match(/[0-9]+/)[0] > 128;
        """,
        f"--blink-settings=preferredColorScheme={scheme}",
    )
    assert seen == {"names": HOSTILE_NAMES, "images": 0, "light": is_light}


def test_fifty_thousand_tensors_make_a_small_document(tmp_path):
    names = [f"layers.{n}.experts.{e}.weight" for n in range(100) for e in range(500)]
    a = dict.fromkeys(names, np.ones(2, np.float32))
    seen = browse(
        write_report(tmp_path, a, a)[0],
        """
        seen.small = all("*").length < 5000;
        $("#more").click(); seen.count = $("#count").textContent;
        $("[data-key=name] button").click(); type("99.experts.499"); seen.found = names();
        """,
    )
    assert seen == {"small": True, "count": "Showing 200 of 50,000", "found": names[-1:]}
