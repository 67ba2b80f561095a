"""Scratch space for what a run makes at every layer, so that its memory ignores the depth."""

from typing import NamedTuple

import torch

from qtool.arrays import Stored
from qtool.kernels.operands import Data
from qtool.storage.spool import Spool


class SavedTensor(NamedTuple):
    data: Stored  # its bytes
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def load(self) -> torch.Tensor:
        return torch.tensor(self.data.load(), device=self.device).view(self.dtype).view(self.shape)


class Scratch:
    """One temporary file. It is freed when this object and all that it returned are."""

    def __init__(self) -> None:
        self._spool = Spool(0, on_disk=True)

    def keep(self, data: Data, dtype: str | None = None) -> Stored:
        """`dtype` is needed for one that NumPy lacks."""
        offset = self._spool.size
        self._spool.write(offset, data)
        self._spool.size += data.nbytes
        return Stored(self._spool, offset, data.shape, dtype or data.dtype.name)

    def save(self, tensor: torch.Tensor, over: SavedTensor | None = None) -> SavedTensor:
        """`over` is an earlier tensor of the same shape and dtype, whose place this one takes."""
        data = tensor.detach().contiguous().view(-1).view(torch.uint8).cpu().numpy()
        if over:
            self._spool.write(over.data.offset, data)
            return over
        return SavedTensor(self.keep(data), tensor.shape, tensor.dtype, tensor.device)
