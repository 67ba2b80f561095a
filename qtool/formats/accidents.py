"""Files that people take for checkpoints, and what to tell them."""

import re

from qtool.errors import QtoolError
from qtool.jsontext import served_instead
from qtool.storage.datafile import DataFile

_READ = "safetensors, npz, npy, GGUF, ONNX, TFLite and PyTorch files"


def pickle_error() -> QtoolError:
    return QtoolError(
        "pickle",
        "this is a pickle that torch.save did not write. Loading one can run code, so qtool never "
        "does; if you trust it, load it in Python and save its tensors with torch.save, or its "
        "arrays with numpy.savez",
    )


def recognise(file: DataFile, head: bytes) -> QtoolError | None:
    """What a file is instead of a checkpoint, if it is one of the usual mistakes."""
    if not head:
        return QtoolError("empty", "the file is empty (0 bytes); was its download cut short?")
    if stand_in := served_instead(head):
        return stand_in
    if _is_pickle(file, head):
        return pickle_error()
    for magic, packer in ((b"\x1f\x8b\x08", "gzip"), (b"\x28\xb5\x2f\xfd", "zstd")):
        if head.startswith(magic):
            return QtoolError("unsupported", f"this file is compressed with {packer}; unpack it")
    return None


def unknown(head: bytes) -> QtoolError:
    if re.match(rb'\s*\{\s*"', head):
        found = "this is JSON, and no *.index.json"
    elif len(head) < 10:
        found = f"the file has only {len(head)} bytes, so it may be truncated"
    elif not any(head):
        found = "the file begins with only zeros, as a download does that is not finished"
    else:
        found = f"this is no container that qtool knows, or its header is damaged ({head[:12]!r})"
    return QtoolError(
        "unknown_format",
        f"{found}. It reads {_READ}; a headerless dump needs `type` and `shape` in --params",
    )


def _is_pickle(file: DataFile, head: bytes) -> bool:
    """Protocols 2 to 5. The signature is short, so the end must fit too."""
    return bool(re.match(rb"\x80[\x02-\x05]", head)) and file.read(file.size - 1, 1) == b"."
