"""The file that `llama-perplexity --save-all-logits` writes.

All is little-endian. After the signature come the window's length, the vocabulary's size and the
number of windows, as int32, and then the token ids of every window. Each scored token then has a
record: a scale and a minimum as float32, and a uint16 code for each token of the vocabulary,
padded to an even count. A log-probability is `minimum + scale * code`. Those more than 16 below
the largest are raised to that.
"""

from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from qtool.kernels.operands import Data

_SIGNATURE = b"_logits_"
_HEADER_BYTES = len(_SIGNATURE) + 12


class LogProbabilityFile(NamedTuple):
    windows: Data  # [windows, length]; BOS has not yet replaced the first token of each
    vocabulary: int
    records_offset: int

    def read_records(self, stream: IO[bytes], count: int) -> Data:
        """The next `count` tokens' log-probabilities, `[count, vocabulary]`."""
        dtype = _record_dtype(self.vocabulary)
        records = np.frombuffer(stream.read(count * dtype.itemsize), dtype)
        codes = records["codes"][:, : self.vocabulary]
        values: Data = records["minimum"][:, None] + records["scale"][:, None] * codes
        return values


def _record_dtype(vocabulary: int) -> np.dtype[np.void]:
    codes = ("codes", "<u2", (vocabulary + vocabulary % 2,))
    return np.dtype([("scale", "<f4"), ("minimum", "<f4"), codes])


def window_bytes(length: int, vocabulary: int) -> int:
    """What one window's records take."""
    return (length - 1 - length // 2) * _record_dtype(vocabulary).itemsize


def read_header(path: Path, length: int) -> LogProbabilityFile | None:
    """None unless the file is whole, with windows of this length."""
    if not path.is_file() or path.stat().st_size < _HEADER_BYTES:
        return None
    with path.open("rb") as stream:
        signature = stream.read(len(_SIGNATURE))
        stated_length, vocabulary, count = np.frombuffer(stream.read(12), "<i4").tolist()
        if signature != _SIGNATURE or stated_length != length or min(vocabulary, count) < 1:
            return None
        offset = _HEADER_BYTES + 4 * count * length
        if path.stat().st_size != offset + count * window_bytes(length, vocabulary):
            return None
        windows = np.frombuffer(stream.read(4 * count * length), "<i4").reshape(count, length)
    return LogProbabilityFile(windows, vocabulary, offset)
