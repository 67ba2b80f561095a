"""Writing `compare`'s HTML report for small tensors, and reading it without a browser."""

import json
import re
from html.parser import HTMLParser

import numpy as np

from tests.support.helpers import run, write_safetensors

RNG = np.random.default_rng(4)


class Page(HTMLParser):
    """The elements of a report, each with its attributes and its own first text."""

    def __init__(self, path):
        super().__init__()
        self.elements = []
        self.feed(path.read_text("utf-8"))
        self.data = json.loads(self.find("script", id="data")[0]["text"])

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, **dict(attributes)})

    def handle_data(self, text):
        if self.elements:
            self.elements[-1].setdefault("text", text)

    def find(self, tag, **attributes):
        return [e for e in self.elements if e.items() >= {"tag": tag, **attributes}.items()]


def write_report(folder, a, b, status=0, *options):
    sides = [write_safetensors(folder / f"{n}.safetensors", t) for n, t in (("a", a), ("b", b))]
    result = run(
        "compare", *sides, "--html", folder / "r.html", "--json", *options, status=status
    ).json
    return folder / "r.html", result


def noisy(tensors):
    return {n: (t + RNG.normal(0, 0.01, t.shape)).astype(t.dtype) for n, t in tensors.items()}


def layers(count, shape=(8, 16)):
    names = [f"layers.{n}.{kind}.weight" for n in range(count) for kind in ("up", "down")]
    return {name: RNG.normal(0, 1, shape).astype(np.float32) for name in ("embed", *names)}


def text_of(path):
    return " ".join(re.sub(r"<[^>]*>", "", path.read_text("utf-8")).split())
