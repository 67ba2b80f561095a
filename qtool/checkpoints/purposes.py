"""What a file of tensors is for. Not every one in a model's folder holds the model."""

import re
from enum import Enum

from qtool.formats.base import Contents
from qtool.layouts.shared.traces import HEADER_KEY as TRACE_KEY

STATISTICS_KEY = "qtool.statistics"
_LORA_NAME = re.compile(r"base_model\.model\..*\.lora_(embedding_)?A(\.weight)?$")


class Purpose(Enum):
    """The values are what messages call such a file."""

    WEIGHTS = "a model's weights"
    STATISTICS = "calibration statistics"
    IMATRIX = "an imatrix"
    TRACE = "a trace"
    ADAPTER = "an adapter"
    PROJECTOR = "a vision projector"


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
    return Purpose.ADAPTER if any(map(_LORA_NAME.match, contents.arrays)) else Purpose.WEIGHTS
