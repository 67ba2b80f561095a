"""What `torch.save` and `torch.jit.save` write, read as data: nothing in it is ever run."""

from typing import NamedTuple

from qtool.arrays import Array
from qtool.errors import QtoolError, blame, place_of
from qtool.formats import dump, zips
from qtool.formats.base import Contents
from qtool.formats.pytorch import names, storages
from qtool.formats.pytorch.pickles import Object, over_limit
from qtool.formats.pytorch.tensors import Builder, Parameters
from qtool.storage.datafile import DataFile

#: Views that repeat a storage may have this many values, and this many more for each byte.
_FREE_VALUES, _VALUES_PER_BYTE = 1 << 30, 256


class Facts(NamedTuple):
    #: Each quantized tensor's parameters, and the names of its arrays, codes first.
    quantized: dict[str, tuple[Parameters, list[str]]]
    #: The size of each storage that belongs to no tensor with a name.
    unlisted: list[int]
    constants: int


def read(file: DataFile) -> Contents:
    if file.read(0, 2) == b"PK":
        saved = storages.read_archive(zips.Archive(file, "PyTorch"))
    else:
        saved = storages.read_old(file)
    search = names.Search(saved.root, dump.stem(file.label))
    if storages.is_frozen(saved) or (saved.constants and not search.found):
        raise QtoolError(
            "unsupported",
            "the weights of this TorchScript model are constants with no names, as freezing "
            "leaves them; save it before torch.jit.freeze, or save its state_dict()",
        )
    if not search.found:
        raise QtoolError("pickle", "this PyTorch pickle holds no tensors that qtool can find")
    builder = Builder(saved)
    arrays: dict[str, Array] = {}
    quantized = {}
    for name, call in search.found.items():
        with blame(place_of(file.label, name)):
            arrays[name], parameters = builder.build(call)
            if parameters:
                parts = _parts(name, parameters)
                if not parts.keys().isdisjoint(search.found):
                    raise QtoolError("ambiguous", "another tensor has the name of its scales")
                quantized[name] = (parameters, [name, *parts])
                arrays |= parts
    if sum(a.size for a in arrays.values()) > (most := _FREE_VALUES + _VALUES_PER_BYTE * file.size):
        raise over_limit(f"{most:,} values, for a file of its size: its views repeat their data")
    calls = (names.rebuilding(value) for value in search.unsaved if isinstance(value, Object))
    buffers = (storages.storage_of(call.arguments[0]) for call in calls if call and call.arguments)
    known = builder.used | {storage.key for storage in buffers if storage}
    unlisted = [data.size for key, data in saved.data.items() if key not in known and data.size]
    facts = Facts(quantized, unlisted, saved.constants)
    contents = Contents("pytorch", file, arrays, {"format": "pt"}, facts)
    contents.is_bare = list(search.found) == [dump.stem(file.label)]
    contents.members = saved.members
    contents.has_scales = bool(quantized)
    return contents


def _parts(name: str, parameters: Parameters) -> dict[str, Array]:
    """The parameters that are tensors in the file, under the names of torch's methods."""
    if parameters.axis is None:
        return {}
    return {
        f"{name}.q_per_channel_scales": parameters.scale,
        f"{name}.q_per_channel_zero_points": parameters.zero_point,
    }
