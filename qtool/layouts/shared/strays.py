"""Settings for modules that the checkpoint does not have, which may be meant for others."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from qtool.errors import listing
from qtool.layouts.inventory import Decoded, Inventory
from qtool.layouts.shared.modules import Module
from qtool.schemes.scaled import Scaled
from qtool.schemes.settings import is_pattern


def unmatched(inventory: Inventory, keys: Iterable[str]) -> list[str]:
    """The names and globs that no module answers to, in the shards at hand or in the index."""
    keys, modules = list(keys), set()
    for name in (*inventory.origin, *inventory.absent) if keys else ():
        while name and name not in modules:
            modules.add(name)
            name = name.rpartition(".")[0]
    return [
        key
        for key in keys
        if key not in modules
        and not (is_pattern(key) and any(fnmatchcase(module, key) for module in modules))
    ]


def warn(inventory: Inventory, keys: list[str], source: str) -> None:
    """For settings that cannot change a value, since each layer's own tensors say what it is."""
    if keys:
        message = f"{_matching_nothing(keys, source)}; no value depends on that"
        inventory.report("unmatched_setting", "warning", message)


def vouched_for(module: Module, decoded: Decoded, keys: list[str], source: str) -> Decoded:
    """Refuse a layer that these settings may be meant for, unless `--params` vouches for it."""
    assert isinstance(decoded.data, Scaled)
    size = decoded.data.block_shape[-1]
    if keys and module.facts().group_size != size:
        reason = (
            f"{_matching_nothing(keys, source)}, and may mean this one; correct or remove that "
            "key, or if the general settings are right, take their group size and"
        )
        raise module.lacks(reason, "*", group_size=size)
    return decoded


def _matching_nothing(keys: list[str], source: str) -> str:
    return f"{source} has settings for {listing(keys)}, which matches no module"
