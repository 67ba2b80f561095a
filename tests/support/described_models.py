"""Tiny whole models, and GGUF files that the gguf package has written anew with one change."""

import gguf
import numpy as np

from qtool import files
from tests.support.model_folders import config_of, edit_json, write_model

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"


def chat_model(folder, kind="llama", **settings):
    write_model(folder, config_of(kind, **{"eos_token_id": 260} | settings))
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


def converted(folder):
    path = folder.with_suffix(".gguf")
    files.quantize(folder, path, type="F32")
    return path


def rewritten(path, keys=(), tensors=lambda tensors: tensors, architecture=None):
    """A copy of a float GGUF file. `keys` are set, or removed by None; `tensors` edits a dict.

    A NumPy number keeps its own type. A new `architecture` renames the old one's keys too.
    """
    reader = gguf.GGUFReader(path)
    old = reader.fields["general.architecture"].contents()
    copy = path.with_name(f"rewritten-{path.name}")
    writer = gguf.GGUFWriter(copy, architecture or old)
    entries = {
        name.replace(f"{old}.", f"{architecture or old}.", name.startswith(f"{old}.")): field
        for name, field in reader.fields.items()
        if not name.startswith("GGUF.") and name != "general.architecture"
    }
    for name, field in entries.items():
        if name not in keys:
            writer.add_key_value(name, field.contents(), *field.types[:2])
    for name, value in dict(keys).items():
        if isinstance(value, np.generic):
            writer.add_key_value(name, value.item(), gguf.GGUFValueType[value.dtype.name.upper()])
        elif type(value) is int:
            writer.add_uint32(name, value)
        elif value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, array in tensors({t.name: np.array(t.data) for t in reader.tensors}).items():
        writer.add_tensor(name, np.ascontiguousarray(array))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return copy


def without(*prefixes):
    return lambda tensors: {n: t for n, t in tensors.items() if not n.startswith(prefixes)}


def with_tensors(changes):
    return lambda tensors: tensors | changes


def alarms(result):
    """The top-level findings that are more than notes, as (severity, code)."""
    return [(f.severity, f.code) for f in result.findings if f.severity != "note"]


def said(result):
    return " ".join(finding.message for finding in result.findings)
