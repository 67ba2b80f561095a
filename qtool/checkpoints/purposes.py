"""What a file of tensors is for. Not every one in a model's folder holds the model."""

import re
from enum import Enum

from qtool import formats
from qtool.errors import QtoolError
from qtool.formats.base import Contents
from qtool.layouts.shared.traces import HEADER_KEY as TRACE_KEY
from qtool.storage.datafile import DataFile

STATISTICS_KEY = "qtool.statistics"
_LORA_NAME = re.compile(r"base_model\.model\..*\.lora_(embedding_)?A(\.weight)?$")
_OPTIMIZER_ENDINGS = ("exp_avg", "exp_avg_sq", "momentum_buffer")
#: A longer safetensors header takes too much memory to parse only for its purpose.
_MOST_HEADER_BYTES = 8 << 20


class Purpose(Enum):
    """The values are what messages call such a file."""

    WEIGHTS = "a model's weights"
    STATISTICS = "calibration statistics"
    IMATRIX = "an imatrix"
    TRACE = "a trace"
    ADAPTER = "an adapter"
    PROJECTOR = "a vision projector"
    OPTIMIZER = "an optimizer's state"


def purpose_of(contents: Contents) -> Purpose:
    """By what its header says. Tensors of no stated purpose count as weights."""
    if STATISTICS_KEY in contents.metadata:
        return Purpose.STATISTICS
    if TRACE_KEY in contents.metadata:
        return Purpose.TRACE
    if contents.container == "gguf":
        stated = contents.keys.get("general.type")
        if stated == "imatrix" or "imatrix.datasets" in contents.keys:
            return Purpose.IMATRIX
        if stated == "adapter":
            return Purpose.ADAPTER
        if stated == "mmproj" or contents.keys.get("general.architecture") == "clip":
            return Purpose.PROJECTOR
    if any(map(_LORA_NAME.match, contents.arrays)):
        return Purpose.ADAPTER
    moments = sum(name.endswith(_OPTIMIZER_ENDINGS) for name in contents.arrays)
    # Adam keeps two moments and a step for each weight. A training checkpoint has the weight too.
    return Purpose.OPTIMIZER if 2 * moments > len(contents.arrays) else Purpose.WEIGHTS


def purpose_of_file(file: DataFile) -> Purpose | None:
    """None if there is no telling, as for a bare array or a file that is damaged."""
    try:
        head = file.read(0, 512)
        container = formats.container_of(head)
        if container is None or formats.FORMATS[container].holds_one_array:
            return None
        if container == "safetensors" and int.from_bytes(head[:8], "little") > _MOST_HEADER_BYTES:
            return None
        contents = formats.read_file(file)
    except QtoolError:
        return None
    for other in contents.others:
        other.close()
    return purpose_of(contents)
