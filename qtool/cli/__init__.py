"""The command line. Only this layer knows click, rich and exit codes."""

import os
import signal


def main() -> None:
    """The `qtool` program."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback, even amid the imports
    # qtool does no linear algebra, and OpenBLAS starts a thread per CPU as soon as it is loaded.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from qtool.cli.app import run_program

    run_program()
