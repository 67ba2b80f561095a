"""GGUF mixes without calibration: qtool's KL beside llama-quantize's, by llama-perplexity.

    python -m benchmarks.mixes FOLDER [--model ID] [MIX ...]

Both start from the same float file. The texts are those of `budgets`, and so is the use of FOLDER:
delete `qtool*` there after a change. The exit status is 1 if qtool is worse on average, or more
than 10% worse anywhere.
"""

import argparse
import os
import statistics
import sys
from pathlib import Path

from benchmarks.budgets import row
from benchmarks.calibrated_files import Bench
from tests.support.hub import download

MIXES = "Q4_K_M", "Q2_K", "Q3_K_M", "Q4_0", "Q4_1", "IQ4_NL", "IQ4_XS", "Q5_K_M", "Q6_K", "Q8_0"
AVERAGE, WORST = 1, 1.1


def ratios(bench, mix):
    source, threads = bench.floats(), bench.threads
    commands = {
        "qtool": lambda path: bench.qtool("quantize", source, path, "--type", mix),
        "llama": lambda path: ["llama-quantize", source, path, mix, threads],
    }
    ours, theirs = (
        bench.kl(bench.made(f"{maker}-{mix}-plain.gguf", command))
        for maker, command in commands.items()
    )
    row(mix, ours, theirs)
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="one for each model")
    parser.add_argument("mixes", nargs="*", help=f"by default {', '.join(MIXES)}")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--windows", type=int, default=4, help="of 512 tokens, for each text")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_intermixed_args()
    model = Path(options.model) if Path(options.model).is_dir() else download(options.model)
    bench = Bench(options.folder.resolve(), model.resolve(), options.threads, options.windows)
    print("| Mix | qtool / peer, prose | qtool / peer, code |\n|---|---|---|")
    found = [ratio for mix in options.mixes or MIXES for ratio in ratios(bench, mix)]
    print(f"\nThe mean ratio is {statistics.mean(found):.2f}, and the worst {max(found):.2f}.")
    return statistics.mean(found) > AVERAGE or max(found) > WORST


if __name__ == "__main__":
    sys.exit(main())
