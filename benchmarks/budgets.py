"""Calibrated quantization beside llama.cpp's: KL at the model's output, time and memory.

    python -m benchmarks.budgets FOLDER [--model ID] [--mixes A,B] [--chart FILE] [PART ...]

KL is llama-perplexity's, on prose and on source code. qtool calibrates as it does by default, and
llama-imatrix on `calibration.txt`, which lies in `text/` beside the conformance corpus. Everything
made or measured is kept in FOLDER, and not made again: delete `qtool*` there after a change.
All the parts together take a few hours of one core on the default model.
"""

import argparse
import json
import os
from pathlib import Path

from benchmarks import budget_chart
from benchmarks.calibrated_files import KINDS, Bench
from tests.support.hub import download


def row(title, ours, theirs):
    cells = (f"{a:.4f} / {b:.4f} = **{a / b:.2f}**" for a, b in zip(ours, theirs, strict=True))
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def same_size(bench, mix):
    size = bench.theirs(mix).stat().st_size
    kls = bench.kl(bench.to_size(size))
    row(f"The size of their {mix}, {size / 1e6:,.0f} MB", kls, bench.kl(bench.theirs(mix)))
    row("Its `predicted_kl`, against the measured", [bench.plan(size)["predicted_kl"]] * 2, kls)


def tuned(bench, mix):
    theirs = bench.theirs(mix)
    ours = bench.to_size(theirs.stat().st_size, tune=True)
    row(f"The size of their {mix}, with `--tune`", bench.kl(ours), bench.kl(theirs))


def same_mix(bench, mix):
    ours = bench.ours(f"{mix}.gguf", "--type", mix)
    row(f"`--type {mix}`", bench.kl(ours), bench.kl(bench.theirs(mix)))


def their_imatrix(bench, mix):
    ours = bench.ours(f"{mix}-imatrix.gguf", "--type", mix, calibration=bench.imatrix())
    row(f"`--type {mix}`, with their imatrix", bench.kl(ours), bench.kl(bench.theirs(mix)))


def cost(bench, mix):
    paths = bench.ours(f"{mix}.gguf", "--type", mix), bench.theirs(mix)
    cells = (f"{seconds:.0f} s, {peak:,.0f} MB" for seconds, peak in map(bench.cost, paths))
    print(f"| CPU time and memory of `--type {mix}`: qtool, llama-quantize | {' | '.join(cells)} |")


def int4(bench):
    """Loaders of compressed-tensors take no codes for GPT-2's layers."""
    is_gpt2 = json.loads((bench.model / "config.json").read_text())["model_type"] == "gpt2"
    layout = "qtool" if is_gpt2 else "compressed-tensors"
    options = "--layout", layout, "--type", "int4"
    plain = bench.made("qtool-plain", lambda p: bench.qtool("quantize", bench.model, p, *options))
    kls = bench.kl_in_transformers(bench.ours("int4", *options), plain)
    row(f"`--layout {layout} --type int4`, against uncalibrated", *kls)


def chart(bench, mixes, title):
    def point(path):
        return path.stat().st_size, bench.kl(path)

    theirs = {mix: point(bench.theirs(mix)) for mix in mixes}
    sizes = [size for size, _ in theirs.values()]
    ours = [point(bench.to_size(size)) for size in sizes]
    tuned = [point(bench.to_size(size, tune=True)) for size in sizes]
    return budget_chart.draw(title, KINDS, ours, tuned, theirs)


FOR_EACH_MIX = {part.__name__: part for part in (same_size, tuned, same_mix, their_imatrix, cost)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="one for each model")
    parts = [*FOR_EACH_MIX, "int4"]
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="or a folder"
    )
    parser.add_argument("--mixes", default="IQ2_XXS,IQ2_M,IQ3_XXS,Q4_K_M", help="llama-quantize's")
    parser.add_argument("--windows", type=int, default=6, help="of 512 tokens, for each text")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--chart", type=Path, help="draw size against KL as an SVG")
    options = parser.parse_intermixed_args()
    model = Path(options.model) if Path(options.model).is_dir() else download(options.model)
    bench = Bench(options.folder.resolve(), model.resolve(), options.threads, options.windows)
    mixes = options.mixes.split(",")
    print("| | qtool / peer, prose | qtool / peer, code |\n|---|---|---|")
    for name in options.parts or parts:
        if name == "int4":
            int4(bench)
            continue
        for mix in mixes:
            FOR_EACH_MIX[name](bench, mix)
    if options.chart:
        options.chart.write_text(chart(bench, mixes, Path(options.model).name))


if __name__ == "__main__":
    main()
