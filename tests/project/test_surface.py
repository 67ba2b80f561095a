"""The public names, arguments, flags and JSON keys. Scripts depend on each line of surface.txt.

Nothing may leave that file. To add to it on purpose: python -m tests.project.test_surface
"""

import inspect
import tempfile
from pathlib import Path

import qtool
from qtool.layouts import WRITERS
from qtool.ops.elementwise import OPERATIONS
from qtool.schemes.settings import OUTPUT_KEYS, SOURCE_KEYS
from qtool.schemes.types import PLAIN_TYPES, TYPES
from tests.helpers import SAMPLES, run
from tests.project import reference

PINNED = Path(__file__).with_name("surface.txt")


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
    if isinstance(value, dict) and not path.endswith(".types"):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from key_paths(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from key_paths(inner, f"{path}[]")


def json_keys(folder):
    floats, int8, broken = (SAMPLES / f"{n}.safetensors" for n in ("float", "int8", "broken"))
    out = folder / "out.safetensors"
    for command, *arguments in [
        ("inspect", int8, "--stats"),
        ("inspect", folder / "absent"),
        ("show", f"{int8}::embed.weight"),
        ("dequantize", floats, out),
        ("quantize", floats, out),
        ("elementwise", "add", int8, 1, out),
        ("compare", floats, broken, "--max-steps", 1),
        ("check", SAMPLES / "codes.npy"),
        ("convert", int8, out),
    ]:
        yield from key_paths(
            run(command, *arguments, "--json", status=None).json, f"json {command} "
        )


def surface(folder):
    return sorted({*python_names(), *words(), *json_keys(folder)})


def test_the_surface_is_as_pinned(tmp_path):
    assert surface(tmp_path) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        pinned = PINNED.read_text().splitlines() if PINNED.exists() else []
        PINNED.write_text("\n".join(sorted({*pinned, *surface(Path(scratch))})) + "\n")
