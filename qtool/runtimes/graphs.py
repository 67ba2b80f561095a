"""Running a model that is a graph of operators, and keeping what each of them computes.

A runtime works in a process of its own: it prints as it likes, and aborts on some models.
"""

import importlib
import importlib.util
import os
import pickle
import subprocess
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from qtool.arrays import Array
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.errors import QtoolError
from qtool.formats.base import Contents
from qtool.kernels.operands import Data, Shape
from qtool.layouts.shared.traces import Trace
from qtool.schemes.tensor import Activation
from qtool.storage.datafile import DataFile
from qtool.storage.opening import open_data_file

#: For each container, the module here that runs it, and the package that it needs.
_RUNTIMES = {"tflite": ("litert", "ai_edge_litert"), "onnx": ("onnxruntime", "onnxruntime")}
_COPIED_AT_ONCE = 1 << 23
_WORKER = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import work; work(sys.argv[1])"


class Port(NamedTuple):
    """An input of a model. A length that may be any is None, and so is a shape."""

    name: str
    key: str  # what the runtime calls it
    dtype: str
    shape: tuple[int | None, ...] | None
    #: Its parameters if it is codes; if it is floats, those of the codes that it becomes at once.
    codes: Activation | None = None
    alias: str = ""  # another name that it answers to

    def __str__(self) -> str:
        lengths = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        return f"'{self.name}' ({self.dtype} [{', '.join(map(str, lengths))}])"


class Kept(NamedTuple):
    """How a tensor of the trace is made. Text is the key of a value that is computed."""

    key: str
    scale: Array | str | None = None
    zero_point: Array | str | None = None
    axis: int | None = None
    group: int = 0


class Program(NamedTuple):
    ports: list[Port]
    trace: Trace  # with no runtime yet
    kept: dict[str, Kept]  # by name, in the order of execution


class Computed(NamedTuple):
    """A value as a runtime has it. Elements below 8 bits are packed into `data`."""

    key: str
    element: str
    shape: Shape
    data: Data


class GraphJob(NamedTuple):
    runtime: str  # its module
    model: str  # the path of the copy that `stage` made
    feeds: list[Computed]
    keys: list[str]
    threads: int


class ComputedValues(NamedTuple):
    runtime: str  # with its version
    file: DataFile
    values: dict[str, tuple[str, Shape, int, int]]  # element, shape, offset and length, by key


class Runtime(Protocol):
    """What a runtime's module has. Only `version` and `execute` import its package."""

    __name__: str

    def program(self, model: Contents, activations: Mapping[str, Activation]) -> Program: ...

    def stage(self, model: Contents, keys: Sequence[str], folder: Path) -> Path:
        """Copy the model into the folder, made ready to give these values."""

    def version(self) -> str: ...

    def execute(self, job: GraphJob) -> Iterator[Computed]:
        """The values asked for, less any that are not arrays of numbers."""


def runtime_for(model: Checkpoint) -> Runtime:
    if model.container not in _RUNTIMES:
        message = f"it is {model.container}, and only a TFLite or an ONNX model can be run"
        raise QtoolError("usage", message, model.label)
    module, package = _RUNTIMES[model.container]
    if importlib.util.find_spec(package) is None:  # importing it here could print
        raise missing_extra(f"there is no module '{package}'")
    runtime: Runtime = importlib.import_module(f"{__package__}.{module}")
    return runtime


def missing_extra(why: object) -> QtoolError:
    install = "in qtool's source folder run: pip install '.[trace]'"
    return QtoolError("missing_package", f"tracing needs the extra qtool[trace] ({why}); {install}")


def copy(file: DataFile, path: Path, ending: bytes = b"") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as stream:
        for offset in range(0, file.size, _COPIED_AT_ONCE):
            stream.write(file.read(offset, _COPIED_AT_ONCE))
        stream.write(ending)


def run_apart(job: GraphJob, folder: Path) -> ComputedValues:
    """Do the job in another process, which leaves the values in a file in the folder."""
    (folder / "job").write_bytes(pickle.dumps(job))
    command = [sys.executable, "-c", _WORKER, str(folder), *sys.path]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if not (folder / "answer").exists():
        words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        how = f"signal {-done.returncode}" if done.returncode < 0 else f"status {done.returncode}"
        raise QtoolError("runtime", f"the runtime ended with {how} on this model {words}".strip())
    answer = pickle.loads((folder / "answer").read_bytes())
    if isinstance(answer, Exception):
        raise answer
    return ComputedValues(answer[0], open_data_file(folder / "values"), answer[1])


def work(place: str) -> None:
    """The other process."""
    folder = Path(place)
    job: GraphJob = pickle.loads((folder / "job").read_bytes())
    runtime: Runtime = importlib.import_module(job.runtime)
    answer: Any
    try:
        answer = runtime.version(), _save(runtime.execute(job), folder / "values")
    except ImportError as error:
        answer = missing_extra(error)
    except (QtoolError, OSError, MemoryError) as error:
        answer = error
    (folder / "answer.part").write_bytes(pickle.dumps(answer))
    os.replace(folder / "answer.part", folder / "answer")


def _save(values: Iterable[Computed], path: Path) -> dict[str, tuple[str, Shape, int, int]]:
    places = {}
    with path.open("wb") as stream:
        for key, element, shape, data in values:
            places[key] = element, shape, stream.tell(), data.nbytes
            stream.write(data.reshape(-1).view("uint8").data)
    return places


def refusal(runtime: str, words: str, job: GraphJob, is_loaded: bool) -> QtoolError:
    """A runtime's exception, on one line. With the model loaded, the inputs may be at fault."""
    words = textwrap.shorten(words.replace(job.model, "the file"), 300, placeholder=" ...")
    return QtoolError(
        "runtime" if is_loaded else "unsupported", f"{runtime} cannot run it: {words}"
    )
