"""qtool beside its peers: python -m benchmarks [--size 4GiB] [--only GLOB] [--chart FILE]

Contenders take turns on the same data and threads, and each figure is a median. Files are timed
as whole processes with a warm page cache. Peers that are not installed are left out.
"""

import argparse
import compileall
import os
import statistics
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks import at_scale, chart, from_gguf, in_memory, on_disk, planning, remote, to_gguf
from benchmarks.data import Data
from tests.support.helpers import ROOT

ROWS = on_disk.ROWS | from_gguf.ROWS | to_gguf.ROWS | at_scale.ROWS | planning.ROWS
ROWS |= remote.ROWS | in_memory.ROWS

#: A peer this many times slower than qtool is run once: the ratio is clear, and the wait is long.
CLEARLY_SLOWER = 8


def race(contenders, repeats):
    """Each contender's median time, median ratio of qtool's time to its own, and peak memory."""
    runs = {label: [] for label in contenders}
    for turn in range(repeats):
        # A job is slowed by what the one before it wrote, so every other turn goes backwards.
        for label, measure in list(contenders.items())[:: -1 if turn % 2 else 1]:
            if not runs[label] or runs[label][0][0] < max(5, CLEARLY_SLOWER * runs["qtool"][0][0]):
                runs[label].append(measure())
    return {
        label: {
            "seconds": statistics.median(seconds for seconds, _ in own),
            "ratio": statistics.median(
                q[0] / p[0] for q, p in zip(runs["qtool"], own, strict=False)
            ),
            "megabytes": max(peak for _, peak in own),
        }
        for label, own in runs.items()
    }


def row(name, target, results):
    ours, *peers = results.items()

    def cost(result):
        memory = f", {result['megabytes']:,.0f} MB" if result["megabytes"] else ""
        return f"{result['seconds']:.3g} s{memory}"

    against = "; ".join(f"**{r['ratio']:.2f}** of {label} ({cost(r)})" for label, r in peers)
    return f"| {name} | {cost(ours[1])} | {against} | {target or ''} |"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--size", default="4GiB", help="of the model as 16-bit floats, in MiB or GiB"
    )
    parser.add_argument("--only", action="append", help="a glob of rows to run; repeatable")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-scripts", action="store_true", help="skip the slow Python peers")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--folder", type=Path, help="keep the generated data here, and reuse it")
    parser.add_argument("--chart", type=Path, help="draw the rows timed against cp as an SVG")
    options = parser.parse_args(arguments)
    size = int(float(options.size[:-3]) * {"MiB": 1 << 20, "GiB": 1 << 30}[options.size[-3:]])
    compileall.compile_dir(ROOT / "qtool", quiet=1)  # as installing it does
    everything = {}
    print("| Work | qtool | Its time, as a share of a peer's | Target |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        data = Data(options.folder or Path(scratch), size, options.threads)
        for name, (target, prepare) in ROWS.items():
            wanted = any(fnmatchcase(name, glob) for glob in options.only or ["*"])
            if wanted and (contenders := prepare(data)):
                if options.no_scripts:
                    contenders = {k: v for k, v in contenders.items() if not k.endswith("script")}
                fast = name in in_memory.ROWS or "tiny job" in name
                everything[name] = race(contenders, options.repeats * (5 if fast else 1))
                print(row(name, target, everything[name]), flush=True)
    if options.chart:
        options.chart.write_text(chart.draw(everything))
    return everything


if __name__ == "__main__":
    main()
