"""The command line. Only this layer knows click, rich and exit codes."""

import os


def main() -> None:
    """The `qtool` program."""
    # qtool does no linear algebra, and OpenBLAS starts a thread per CPU as soon as it is loaded.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from qtool.cli.app import run_program

    run_program()
