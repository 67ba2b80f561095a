"""The command line. Only this layer knows click, rich and exit codes."""

import gc
import os
import signal

from qtool.heap import share_one_heap


def main() -> None:
    """The `qtool` program."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback, even amid the imports
    # qtool does no linear algebra, and OpenBLAS starts a thread per CPU as soon as it is loaded.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # With this, torch asks Linux for huge pages, which spares its large tensors most page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # What a command builds, from modules to tensors, lives to its end: collecting finds nothing.
    gc.set_threshold(2_000_000)
    share_one_heap()
    from qtool.cli.app import run_program

    run_program()
