"""Calls a build of the extension with right and with damaged arguments, for sanitizers to watch.

Run as `python -m tests.kernels.fuzz LIBRARY SEEDS`.
"""

import importlib.util
import sys

import numpy as np

from tests.support import kernel_cases

NUMBERS = [0, 1, -1, 2, 8, 255, 1 << 31, 1 << 32, 1 << 55, (1 << 63) - 1, -(1 << 63), 1 << 64]
NAMES = ["", "int32", "int16", "uint8", "float32", "table", "float", "bool", "Q6_K", "decode"]
STRANGERS = [None, 1.5, float("nan"), "add", (), (1, 2, 3), [1], b"bytes", np.zeros((4, 4))[:, ::2]]


def damaged(rng, value):
    """The value with one part of it wrong."""
    if rng.random() < 0.05 or value is None:
        return kernel_cases.pick(rng, STRANGERS)
    if isinstance(value, tuple) and value:
        at = rng.integers(len(value))
        middle = kernel_cases.pick(rng, [(), (value[at],) * 2, *[(damaged(rng, value[at]),)] * 12])
        return *value[:at], *middle, *value[at + 1 :]
    if isinstance(value, np.ndarray):
        size = max(value.nbytes + kernel_cases.pick(rng, [-value.nbytes, -4, -1, 0, 0, 1, 64]), 0)
        noise = kernel_cases.stored(rng, "uint8", (size,))
        return kernel_cases.misplaced(rng, noise) if rng.random() < 0.3 else noise
    if isinstance(value, int):
        return kernel_cases.pick(
            rng, [value - 1, value + 1, value * 2, kernel_cases.pick(rng, NUMBERS)]
        )
    return kernel_cases.pick(
        rng, NAMES if isinstance(value, str) else [0.0, -1.0, 1e300, float("nan")]
    )


def copied(value):
    """Fresh arrays, so that a damaged call cannot spoil the right one's output."""
    if isinstance(value, tuple):
        return tuple(map(copied, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def main(library, seeds):
    spec = importlib.util.spec_from_file_location("qtool.kernels._native", library)
    extension = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    native = importlib.import_module("qtool.kernels.native")
    assert native.run is extension.run
    rng = np.random.default_rng(0)
    outcomes = {"ran": 0, "refused": 0}

    def run(*arguments):
        arguments = int(rng.integers(len(extension.instruction_sets()))), *arguments
        for _ in range(8):
            wrong = damaged(rng, copied(arguments))
            try:
                extension.run(*(wrong if isinstance(wrong, tuple) else [wrong]))
                outcomes["ran"] += 1
            except ValueError:
                outcomes["refused"] += 1
        return extension.run(*arguments)

    native._run = run
    for kernel in kernel_cases.KERNELS:
        kernel_cases.assert_backends_agree(kernel, range(seeds))
    assert all(outcomes.values())
    print(outcomes)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
