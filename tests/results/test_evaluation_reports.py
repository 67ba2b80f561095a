"""The table for a model card, and the chart."""

from types import SimpleNamespace
from xml.etree import ElementTree

from qtool.results.model_card import markdown_table
from qtool.results.records import Record
from qtool.results.size_chart import size_chart


def candidate(source, megabytes, kl, findings=()):
    size = {"bytes": megabytes * 10**6, "bits_per_value": megabytes / 25}
    return Record(source=source, runtime="llama.cpp", kl=kl, findings=list(findings), **size)


RESULT = SimpleNamespace(
    summary=Record(tokens=1024, context=512, scored=510, bytes=4 * 10**8, bits_per_value=16),
    candidates=[
        candidate("/home/me/small_one.gguf", 50, 0.3),
        candidate("a|<b>&\x01.gguf", 120, 0.5),
        candidate("best.gguf", 100, 0.02),
        candidate("nan.gguf", 70, None),
        candidate("odd.gguf", 60, 0.0, [Record(code="stop_tokens", severity="error")]),
    ],
)


def test_the_table_is_in_order_of_size_and_names_stay_text():
    rows = [line.split(" | ")[:4] for line in markdown_table(RESULT, "my/model/").splitlines()[2:8]]
    assert rows == [
        ["| model (reference)", "400.0 MB", "16.00", "-"],
        ["| a&#124;&#60;b&#62;&#38;&#1;.gguf", "120.0 MB", "4.80", "0.5000"],
        ["| best.gguf", "100.0 MB", "4.00", "0.0200"],
        ["| nan.gguf", "70.0 MB", "2.80", "-"],
        ["| odd.gguf (differs in stop tokens)", "60.0 MB", "2.40", "0.0000"],
        ["| small_one.gguf", "50.0 MB", "2.00", "0.3000"],
    ]


def test_the_chart_joins_the_sound_files_that_no_other_beats():
    svg = ElementTree.fromstring(size_chart(RESULT, "model"))
    places = {
        circle[0].text.partition(":")[0]: (float(circle.get("cx")), float(circle.get("cy")))
        for circle in svg.findall("{*}circle")
    }
    assert places.keys() == {"small_one.gguf", "a|<b>&?.gguf", "best.gguf", "odd.gguf"}
    small, best = places["small_one.gguf"], places["best.gguf"]
    assert small[0] < best[0] and small[1] < best[1]  # y runs downwards
    assert svg.find("{*}polyline").get("points") == "{},{} {},{}".format(*small, *best)
