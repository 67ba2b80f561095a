"""Telling a whole file from one that a crash has damaged, at a small part of the cost of a CRC."""

from pathlib import Path
from typing import Any

import numpy as np


class Checksum:
    """The sum of a file's little-endian 64-bit words, however its bytes are cut into parts."""

    size = total = 0

    def update(self, data: Any) -> None:
        part = np.frombuffer(data, np.uint8)
        head = min(-self.size % 8, part.size)
        end = part.size - (part.size - head) % 8
        total = self.total + (int.from_bytes(part[:head], "little") << 8 * (self.size % 8))
        total += int(part[head:end].view("<u8").sum()) + int.from_bytes(part[end:], "little")
        self.size, self.total = self.size + part.size, total % 2**64


def checksum_of(path: Path) -> list[int]:
    checksum = Checksum()
    with path.open("rb") as file:
        while data := file.read(1 << 20):
            checksum.update(data)
    return [checksum.size, checksum.total]
