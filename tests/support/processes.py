"""Real qtool processes, and ways to make their day bad."""

import ctypes
import os
import subprocess
import sys
import time
import warnings

from qtool.cli import main
from tests.support.helpers import QTOOL, ROOT, needs_posix

#: Generous, for a busy machine: it only tells a hang from an answer.
PATIENCE = 60


def start(*arguments, env=None, **options):
    if "preexec_fn" in options:
        needs_posix("preexec_fn")
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    env = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
    env.pop("PYTHONUNBUFFERED", None)
    return subprocess.Popen([*QTOOL, *map(str, arguments)], env=env, **options)


def finish(process, input=None):
    """The status, the bytes of stdout and the text of stderr."""
    with process:
        try:
            out, err = process.communicate(input, PATIENCE)
        finally:
            process.kill()
    err = (err or b"").decode()
    assert "Traceback" not in err and "Exception ignored" not in err, err
    return process.returncode, out, err


def call(*arguments, input=None, **options):
    if input is not None:
        options["stdin"] = subprocess.PIPE
    return finish(start(*arguments, **options), input)


def limited(kind, amount):
    """A `preexec_fn` that sets a resource limit, such as 'FSIZE'."""
    needs_posix("resource limits")
    import resource

    return lambda: resource.setrlimit(getattr(resource, f"RLIMIT_{kind}"), (amount, amount))


def without_privilege():
    """A `preexec_fn` after which permissions bind root too."""
    if os.geteuid() == 0:
        drop_from_bounding_set, override_permissions = 24, 1
        assert ctypes.CDLL(None).prctl(drop_from_bounding_set, override_permissions, 0, 0, 0) == 0


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def forked(arguments, on_event, log):
    """Run the program in a fork, which needs no start-up, and return its status.

    `on_event(name, arguments)` is called just before each file is opened, renamed, removed and so
    on, so that a fault can strike at an exact point. Output goes to the file `log`.
    """
    needs_posix("fork")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = 99
    try:
        sys.stdout = sys.stderr = open(log, "w")  # noqa: SIM115
        sys.unraisablehook = sys.__unraisablehook__
        sys.argv = ["qtool", *map(str, arguments)]
        sys.addaudithook(on_event)
        main()
    except SystemExit as end:
        status = end.code
    finally:
        os._exit(status)
