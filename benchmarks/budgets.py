"""Calibrated quantization beside llama.cpp's: KL at the model's output, time and memory.

    python -m benchmarks.budgets FOLDER [--model ID] [--chart FILE] [PART ...]

KL is llama-perplexity's, on prose and on source code. qtool calibrates as it does by default, and
llama-imatrix on `calibration.txt`, which lies in `text/` beside the conformance corpus. Everything
made or measured is kept in FOLDER, and not made again: delete `qtool*` there after a change.
"""

import argparse
import difflib
import json
import os
import re
import subprocess
from pathlib import Path

from benchmarks import budget_chart
from tests.support.helpers import QTOOL, ROOT, measured
from tests.support.hub import download

CORPUS = Path(os.environ.get("QTOOL_CORPUS") or ROOT.parent / "shared" / "conformance")
TEXTS = CORPUS.parent / "text"
KINDS = ("prose", "code")
#: Each target's mixes, and the most that qtool's KL may be as a share of llama-quantize's.
SAME_SIZE, SAME_MIX, THEIR_IMATRIX, OTHER_LAYOUT = 0.5, 0.85, 1.03, 0.6
MIXES = ("IQ4_NL", "Q4_K_M")


class Bench:
    def __init__(self, folder, model, threads, windows):
        self.folder, self.model, self.threads, self.windows = folder, model, str(threads), windows
        folder.mkdir(parents=True, exist_ok=True)

    def made(self, name, command):
        """A file, made by `command(path)` under another name until it is whole."""
        path, partial = self.folder / name, self.folder / f"partial-{name}"
        if not path.exists():
            measured(command(partial))
            partial.rename(path)
        return path

    def noted(self, name, measure):
        if not (path := self.folder / f"{name}.json").exists():
            path.write_text(json.dumps(measure()))
        return json.loads(path.read_text())

    def qtool(self, *arguments):
        return [*QTOOL, *arguments, "--threads", self.threads]

    def llama(self, program, model, *arguments):
        return [f"llama-{program}", "-m", model, "-c", "512", "-t", self.threads, *arguments]

    def text(self, kind):
        """The start of the prose, and other code, were used in choosing qtool's constants."""
        path, prose = self.folder / f"{kind}.txt", (TEXTS / "evaluation.txt").read_text()
        whole = prose if kind == "prose" else Path(difflib.__file__).read_text()
        if not path.exists():
            path.write_text(whole[whole.index("\n", len(whole) // 2) + 1 :])
        return path

    def floats(self):
        return self.made("float.gguf", lambda path: self.qtool("convert", self.model, path))

    def run_imatrix(self, path, *more):
        text = TEXTS / "calibration.txt"
        return self.llama("imatrix", self.floats(), "-f", text, "--no-ppl", "-o", path, *more)

    def imatrix(self):
        return self.made("imatrix.gguf", self.run_imatrix)

    def statistics(self):
        return self.made("stats.safetensors", lambda p: self.qtool("calibrate", self.model, p))

    def run_theirs(self, path, mix):
        return [
            "llama-quantize",
            "--imatrix",
            self.imatrix(),
            self.floats(),
            path,
            mix,
            self.threads,
        ]

    def run_ours(self, path, *options, calibration=None):
        statistics = calibration or self.statistics()
        return self.qtool("quantize", self.model, path, "--calibration", statistics, *options)

    def theirs(self, mix):
        return self.made(f"llama-{mix}.gguf", lambda path: self.run_theirs(path, mix))

    def ours(self, name, *options, **more):
        return self.made(f"qtool-{name}", lambda path: self.run_ours(path, *options, **more))

    def to_size(self, size):
        return self.ours(f"{size}.gguf", "--max-size", size)

    def kl(self, path):
        """On each kind of text."""

        def measure(kind):
            options = "-f", self.text(kind), "--chunks", self.windows, "--kl-divergence-base"
            base = self.made(
                f"{kind}.logits", lambda p: self.llama("perplexity", self.floats(), *options, p)
            )
            command = self.llama(
                "perplexity", path, "--kl-divergence-base", base, "--kl-divergence"
            )
            done = subprocess.run(list(map(str, command)), capture_output=True, check=True)
            return float(re.search(rb"Mean +KLD: +([\d.]+)", done.stdout + done.stderr)[1])

        return self.noted(path.name, lambda: [measure(kind) for kind in KINDS])

    def kl_in_transformers(self, *paths):
        def measure(kind):
            options = "--text", self.text(kind), "--tokens", 512 * self.windows, "--json"
            command = map(str, self.qtool("evaluate", self.model, *paths, *options))
            result = json.loads(
                subprocess.run(list(command), capture_output=True, check=True).stdout
            )
            return [candidate["kl"] for candidate in result["candidates"]]

        return zip(*self.noted(paths[0].name, lambda: [measure(k) for k in KINDS]), strict=True)


def row(title, ours, theirs, target):
    cells = (f"{a:.4f} / {b:.4f} = **{a / b:.2f}**" for a, b in zip(ours, theirs, strict=True))
    met = all(a <= target * b for a, b in zip(ours, theirs, strict=True))
    print(f"| {title} | {' | '.join(cells)} | {target}{'' if met else ', MISSED'} |", flush=True)


def same_size(bench):
    for mix in MIXES:
        size = bench.theirs(mix).stat().st_size
        kls = bench.kl(bench.to_size(size)), bench.kl(bench.theirs(mix))
        row(f"The size of their {mix}, {size / 1e6:.1f} MB", *kls, SAME_SIZE)


def same_mix(bench):
    for mix in MIXES:
        ours = bench.ours(f"{mix}.gguf", "--type", mix)
        row(f"`--type {mix}`", bench.kl(ours), bench.kl(bench.theirs(mix)), SAME_MIX)


def their_imatrix(bench):
    for mix in MIXES:
        ours = bench.ours(f"{mix}-imatrix.gguf", "--type", mix, calibration=bench.imatrix())
        kls = bench.kl(ours), bench.kl(bench.theirs(mix))
        row(f"`--type {mix}`, with their imatrix", *kls, THEIR_IMATRIX)


def other_layout(bench):
    """Loaders of compressed-tensors take no codes for GPT-2's layers."""
    is_gpt2 = json.loads((bench.model / "config.json").read_text())["model_type"] == "gpt2"
    layout = "qtool" if is_gpt2 else "compressed-tensors"
    options = "--layout", layout, "--type", "int4"
    plain = bench.made("qtool-plain", lambda p: bench.qtool("quantize", bench.model, p, *options))
    kls = bench.kl_in_transformers(bench.ours("int4", *options), plain)
    row(f"`--layout {layout} --type int4`, against uncalibrated", *kls, OTHER_LAYOUT)


def race(title, ours, theirs, target):
    (seconds, peak), (other, other_peak) = measured(ours), theirs
    costs = f"{seconds:.1f} s, {peak:,.0f} MB | {other:.1f} s, {other_peak:,.0f} MB"
    print(f"| {title} | {costs} | **{seconds / other:.2f}** of {target} allowed |", flush=True)


def quantize_cost(bench):
    scratch, size = bench.folder / "scratch.gguf", bench.theirs("Q4_K_M").stat().st_size
    theirs = measured(bench.run_theirs(scratch, "Q4_K_M"))
    race("Calibrated Q4_K_M", bench.run_ours(scratch, "--type", "Q4_K_M"), theirs, 1)
    race("A budget of that size", bench.run_ours(scratch, "--max-size", size), theirs, 3)


def calibrate_cost(bench):
    theirs = measured(bench.run_imatrix(bench.folder / "scratch.gguf", "--chunks", bench.windows))
    options = "--text", TEXTS / "calibration.txt", "--tokens", 512 * bench.windows
    ours = bench.qtool("calibrate", bench.model, bench.folder / "scratch.safetensors", *options)
    race(f"`calibrate` on {512 * bench.windows:,} tokens", ours, theirs, 2)


def chart(bench, title):
    def point(path):
        return path.stat().st_size, bench.kl(path)

    theirs = {mix: point(bench.theirs(mix)) for mix in ("Q4_0", *MIXES, "Q5_K_M")}
    sizes = [theirs[mix][0] for mix in (*MIXES, "Q5_K_M")]
    ours = [point(bench.to_size(size)) for size in (sizes[0] * 88 // 100, *sizes)]
    return budget_chart.draw(title, KINDS, ours, theirs)


PARTS = {
    part.__name__: part
    for part in (same_size, same_mix, their_imatrix, other_layout, quantize_cost, calibrate_cost)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="one for each model")
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--windows", type=int, default=8, help="of 512 tokens, for each text")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--chart", type=Path, help="draw size against KL as an SVG")
    options = parser.parse_intermixed_args()
    model = Path(options.model) if Path(options.model).is_dir() else download(options.model)
    bench = Bench(options.folder.resolve(), model.resolve(), options.threads, options.windows)
    print("| | qtool / peer, prose | qtool / peer, code | Target |\n|---|---|---|---|")
    for name in options.parts or PARTS:
        PARTS[name](bench)
    if options.chart:
        options.chart.write_text(chart(bench, Path(options.model).name))


if __name__ == "__main__":
    main()
