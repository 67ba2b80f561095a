"""Making and judging the files that `benchmarks.budgets` compares, each only once."""

import difflib
import json
import os
import re
import subprocess
from pathlib import Path

from tests.support.helpers import QTOOL, ROOT, measured

CORPUS = Path(os.environ.get("QTOOL_CORPUS") or ROOT.parent / "shared" / "conformance")
TEXTS = CORPUS.parent / "text"
KINDS = ("prose", "code")
#: llama-imatrix reads so many windows of 512 tokens.
IMATRIX_WINDOWS = 8


class Bench:
    def __init__(self, folder, model, threads, windows):
        self.folder, self.model, self.threads, self.windows = folder, model, str(threads), windows
        folder.mkdir(parents=True, exist_ok=True)

    def made(self, name, command):
        """A file, made by `command(path)` under another name until it is whole."""
        path, partial = self.folder / name, self.folder / f"partial-{name}"
        if not path.exists():
            cost = measured(command(partial), cpu_time=True)
            (self.folder / f"{name}.cost.json").write_text(json.dumps(cost))
            partial.rename(path)
        return path

    def cost(self, path):
        """The seconds of CPU time, and the peak megabytes, that making a file took."""
        return json.loads(path.with_name(f"{path.name}.cost.json").read_text())

    def noted(self, name, measure):
        if not (path := self.folder / f"{name}.json").exists():
            path.write_text(json.dumps(measure()))
        return json.loads(path.read_text())

    def qtool(self, *arguments):
        return [*QTOOL, *arguments, "--threads", self.threads]

    def llama(self, program, model, *arguments):
        return [
            f"llama-{program}",
            "-m",
            model,
            "-c",
            "512",
            "-b",
            "512",
            "-t",
            self.threads,
            *arguments,
        ]

    def text(self, kind):
        """The start of the prose, and other code, were used in choosing qtool's constants."""
        path, prose = self.folder / f"{kind}.txt", (TEXTS / "evaluation.txt").read_text()
        whole = prose if kind == "prose" else Path(difflib.__file__).read_text()
        if not path.exists():
            path.write_text(whole[whole.index("\n", len(whole) // 2) + 1 :])
        return path

    def floats(self):
        return self.made("float.gguf", lambda path: self.qtool("convert", self.model, path))

    def imatrix(self):
        options = "-f", TEXTS / "calibration.txt", "--chunks", IMATRIX_WINDOWS, "--no-ppl", "-o"
        return self.made(
            "imatrix.gguf", lambda p: self.llama("imatrix", self.floats(), *options, p)
        )

    def statistics(self):
        return self.made("stats.safetensors", lambda p: self.qtool("calibrate", self.model, p))

    def theirs(self, mix):
        def command(path):
            files = self.imatrix(), self.floats(), path
            return ["llama-quantize", "--imatrix", *files, mix, self.threads]

        return self.made(f"llama-{mix}.gguf", command)

    def ours(self, name, *options, calibration=None):
        def command(path):
            given = "--calibration", calibration or self.statistics()
            return self.qtool("quantize", self.model, path, *given, *options)

        return self.made(f"qtool-{name}", command)

    def plan(self, size):
        """What a budget of so many bytes chooses and predicts."""

        def measure():
            options = "--calibration", self.statistics(), "--max-size", size, "--dry-run", "--json"
            return json.loads(_output(self.qtool("quantize", self.model, "plan.gguf", *options)))

        return self.noted(f"qtool-plan-{size}", measure)

    def to_size(self, size, tune=False):
        rules = self.folder / f"qtool-rules-{size}.json"
        rules.write_text(json.dumps(self.plan(size)["rules"]))
        name = f"{size}{'-tuned' * tune}.gguf"
        return self.ours(name, "--rules", rules, *["--tune"] * tune)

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
            # The closing summary can be lost on a busy machine, so the last window's row is read.
            row = rf"^ *{self.windows}(?: +\S+ ± +\S+){{2}} +(\S+) ±"
            return float(re.search(row, _output(command), re.MULTILINE)[1])

        return self.noted(path.name, lambda: [measure(kind) for kind in KINDS])

    def kl_in_transformers(self, *paths):
        def measure(kind):
            options = "--text", self.text(kind), "--tokens", 512 * self.windows, "--json"
            result = json.loads(_output(self.qtool("evaluate", self.model, *paths, *options)))
            return [candidate["kl"] for candidate in result["candidates"]]

        return zip(*self.noted(paths[0].name, lambda: [measure(k) for k in KINDS]), strict=True)


def _output(command):
    done = subprocess.run(list(map(str, command)), capture_output=True, check=True, cwd=ROOT)
    return done.stdout.decode()
