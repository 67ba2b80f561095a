"""A trace's arrays that qtool's own layout leaves are what the model computed, and never codes."""

from dataclasses import replace

from qtool.layouts.pool import Pool
from qtool.layouts.shared.traces import HEADER_KEY
from qtool.schemes.tensor import Tensor


def claim(pool: Pool) -> None:
    for contents in pool.files:
        for name in contents.arrays if HEADER_KEY in contents.metadata else ():
            if name in pool.arrays and pool.params.glob_for(name) is None:
                plain = Tensor.plain(name, pool.arrays.pop(name), contents.file.label)
                pool.tensors.append(replace(plain, is_operand=True))
