"""Finding llama.cpp's programs on `PATH`, running them, and explaining how they failed."""

import re
import shutil
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.errors import QtoolError
from qtool.runtimes.graphs import copy

_POLL_SECONDS = 0.2
_LOG_TAIL_BYTES = 1 << 16
_COMPLAINT = re.compile(r"error|failed|abort|assert|what\(\)|^\S* ?E ", re.IGNORECASE)
_LOG_PREFIX = re.compile(r"^[\d.]+ [A-Z] |\x1b\[[\d;]*m")
#: What a release says of an option, an architecture or a type that came after it.
_TOO_OLD = re.compile(
    r"invalid argument|unknown (argument|option|model architecture|pre-tokenizer)"
    r"|invalid ggml type",
    re.IGNORECASE,
)


def find_program(name: str) -> str:
    if not (path := shutil.which(name)):
        message = f"--runtime llama.cpp needs {name} on PATH; install llama.cpp"
        raise QtoolError("missing_program", f"{message}, or leave the option out")
    return str(Path(path).absolute())


class LlamaCppModel:
    """A GGUF model, on which programs are run. Their files go in `scratch`, an empty folder."""

    def __init__(self, model: Checkpoint, scratch: Path) -> None:
        self.label, self.scratch = model.label, scratch
        self._path = _local_path(model, scratch)

    def text_file(self, text: str) -> Path:
        (path := self.scratch / "prompt.txt").write_bytes(text.encode())
        return path

    def run(
        self, program: str, *arguments: object, while_waiting: Callable[[], None] = lambda: None
    ) -> bytes:
        """Run a program to its end, and return its standard output."""
        command = [find_program(program), "-m", str(self._path), *map(str, arguments)]
        output = self.scratch / "stdout"
        with (
            output.open("wb") as stdout,
            (self.scratch / "stderr").open("wb") as stderr,
            subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, cwd=self.scratch
            ) as process,
        ):
            try:
                while process.poll() is None:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_POLL_SECONDS)
                    while_waiting()
            finally:
                process.kill()  # if the user has interrupted
        if process.returncode:
            raise self.failure(program, _ending(process.returncode))
        return output.read_bytes()

    def failure(self, program: str, what_happened: str) -> QtoolError:
        """The error for the latest run, with the first complaint in the last part of its log."""
        log = (self.scratch / "stderr").read_bytes()[-_LOG_TAIL_BYTES:].decode(errors="replace")
        lines = [line.strip() for line in log.splitlines() if line.strip()]
        telling = [*filter(_TOO_OLD.search, lines), *filter(_COMPLAINT.search, lines)]
        message = f"{program} {what_happened}"
        if said := next(iter(telling or lines[-1:]), ""):
            message += f": {_LOG_PREFIX.sub('', said)[:300]}"
        if _TOO_OLD.search(said):
            message += f"; {find_program(program)} may be too old, so try a newer llama.cpp"
        return QtoolError("runtime", message, self.label)


def _ending(status: int) -> str:
    if status > 0:
        return f"ended with status {status}"
    return f"crashed ({signal.strsignal(-status) or f'signal {-status}'})"


def _local_path(model: Checkpoint, scratch: Path) -> Path:
    """The model's first file. Files from a URL or a pipe are copied, under their names."""
    files = [contents.file for contents in model.files]
    first = min(files, key=lambda file: file.path.name)
    if isinstance(first.path, Path) and first.stat is first.origin:
        return first.path.absolute()
    for file in files:
        copy(file, scratch / "model" / file.path.name)
    return scratch / "model" / first.path.name
