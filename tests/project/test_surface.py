"""surface*.txt pin the names, arguments, flags and JSON keys that the manual shows, and no others.

Users' scripts depend on each line, so one that leaves needs an upgrade step in CHANGELOG.md.
To write the files anew: python -m tests.project.test_surface
"""

import inspect
import re
import tempfile
from pathlib import Path

import pytest

import qtool
from qtool.commands.elementwise import OPERATIONS
from qtool.layouts import WRITERS
from qtool.schemes.settings import OUTPUT_KEYS, SOURCE_KEYS
from qtool.schemes.types import PLAIN_TYPES, TYPES
from tests.project import reference
from tests.support import torch_models
from tests.support.calibrated_models import llama, write_statistics
from tests.support.helpers import ROOT, SAMPLES, run


def python_names():
    for module in (qtool, qtool.files):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path
            if inspect.isclass(value):
                yield from (f"{path}.{key}" for key in vars(value) if not key.startswith("_"))
            if callable(value) and value is not qtool.QtoolError:
                for position, p in enumerate(inspect.signature(value).parameters.values()):
                    at = f" at {position}" if p.kind == p.POSITIONAL_OR_KEYWORD else ""
                    if p.kind != p.VAR_KEYWORD:
                        yield f"{path}({p.name}{'' if p.default is p.empty else '='}){at}"


def words():
    for name, command, _ in reference.commands():
        yield from (f"qtool {name} {flag}" for param in command.params for flag in param.opts)
    listed = {
        "type": [*TYPES, *PLAIN_TYPES],
        "operation": OPERATIONS,
        "layout": WRITERS,
        "rules key": OUTPUT_KEYS,
        "params key": SOURCE_KEYS,
    }
    yield from (f"{kind} {word}" for kind, group in listed.items() for word in group)


def key_paths(value, path):
    if isinstance(value, dict) and not path.endswith((".types", ".rules", ".metadata")):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from key_paths(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from key_paths(inner, f"{path}[]")


def json_keys(runs):
    for command, *arguments in runs:
        result = run(command, *arguments, "--json", status=None).json
        yield from key_paths(result, f"json {command} ")


def shown(lines):
    """The lines whose last name stands in the manual's code. A keyword counts if its flag does."""
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    manual = "\n".join(page.read_text("utf-8") for page in pages)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL))

    def names(text):
        return [name.lstrip("-").replace("-", "_") for name in re.findall(r"[\w-]+", text)]

    known = {*names(code), *TYPES}  # the manual gives the integer types as ranges
    return {line for line in lines if names(line.partition(" at ")[0])[-1] in known}


def surface(folder):
    floats, int8, broken = (SAMPLES / f"{n}.safetensors" for n in ("float", "int8", "broken"))
    out, model = folder / "out.safetensors", folder / "model"
    calibrated = "--calibration", write_statistics(folder / "stats.safetensors", llama(model))
    runs = [
        ("inspect", int8, "--stats"),
        ("inspect", folder / "absent"),
        ("show", f"{int8}::embed.weight"),
        ("dequantize", floats, out),
        ("quantize", floats, out),
        ("quantize", model, out, "--max-bits", 6, *calibrated),
        ("compare", model, out, *calibrated),
        ("elementwise", "add", int8, 1, out),
        ("compare", floats, broken, "--max-steps", 1),
        ("check", SAMPLES / "codes.npy"),
        ("convert", int8, out),
    ]
    return shown({*python_names(), *words(), *json_keys(runs)})


def surface_with_runtimes(folder):
    """What only the commands that run a model can show."""
    pytest.importorskip("transformers")
    model, text = torch_models.make(folder / "language"), folder / "text"
    text.write_text(torch_models.PASSAGE, encoding="utf-8")
    device, golden = SAMPLES / "device", folder / "golden.safetensors"
    runs = [
        ("trace", device / "model.tflite", device / "input.npy", golden),
        ("compare", golden, device / "dumps", "--allow-missing"),
        ("evaluate", model, model, "--text", text, "--tokens", 256),
        ("calibrate", model, folder / "measured.safetensors", "--text", text, "--tokens", 256),
    ]
    return shown(json_keys(runs)) - surface(folder)


PINNED = {surface: "surface.txt", surface_with_runtimes: "surface-with-runtimes.txt"}


@pytest.mark.parametrize(
    "find", [surface, pytest.param(surface_with_runtimes, marks=pytest.mark.peers)]
)
def test_the_surface_is_as_pinned(find, tmp_path):
    assert sorted(find(tmp_path)) == Path(__file__).with_name(PINNED[find]).read_text().splitlines()


if __name__ == "__main__":
    for find, name in PINNED.items():
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(__file__).with_name(name)
            lines = find(Path(scratch))
            for gone in sorted(set(path.read_text().splitlines()) - lines):
                print(f"No longer pinned: {gone}")
            path.write_text("\n".join(sorted(lines)) + "\n")
