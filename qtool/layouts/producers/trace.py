"""A trace's arrays that qtool's own layout leaves are what the model computed, and never codes."""

from dataclasses import replace

from qtool.layouts.inventory import Inventory
from qtool.layouts.shared.traces import HEADER_KEY
from qtool.schemes.tensor import Tensor


def claim(inventory: Inventory) -> None:
    for contents in inventory.files:
        for name in contents.arrays if HEADER_KEY in contents.metadata else ():
            if name in inventory.arrays and inventory.params.glob_for(name) is None:
                plain = Tensor.plain(name, inventory.arrays.pop(name), contents.file.label)
                inventory.tensors.append(replace(plain, is_operand=True))
