"""Giving several staged objects their names, all together or not at all, in a store with no rename.

Loaders start from one file of a set, its entry: the first part of a GGUF file, or a folder's
config. The entry leaves first and arrives last, so a mixture of old and new never loads:

1. Objects that will be overwritten are copied to backups.
2. A journal says what is about to happen.
3. The old entry is deleted, and the other new objects are copied into place.
4. The new entry is copied into place, and with that the set is committed.

Until then the journal is enough to put everything back, in this run or in the next.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote

from qtool.errors import QtoolError, listing
from qtool.jsontext import parse_object
from qtool.storage.location import RemoteStat, Url
from qtool.storage.remote.bucket import NO_VERSION, bucket_of
from qtool.storage.remote.lease import Lease
from qtool.storage.remote.loop import each

_JOURNAL = "journal"


class StagedObject(NamedTuple):
    key: str
    size: int


class Journal(NamedTuple):
    """Names are relative to the folder that the set is placed in."""

    entry: str
    new_sizes: dict[str, int]
    old_sizes: dict[str, int]  # of the objects that are overwritten
    old_versions: dict[str, str]


class Placement:
    """Places sets in the folder `home`, and keeps its journal and backups in `scratch`."""

    def __init__(self, home: Url, scratch: Url, lease: Lease) -> None:
        self._bucket = bucket_of(home)
        self._home, self._scratch, self._lease = home, scratch, lease
        self._journal_key = (scratch / _JOURNAL).key

    async def place(self, staged: Mapping[str, StagedObject], rounds: Sequence[list[str]]) -> None:
        """Copy each round's names side by side. The last round holds only the entry."""
        (entry,) = rounds[-1]
        old = await self._present(staged)
        journal = Journal(
            entry=entry,
            new_sizes={name: each_one.size for name, each_one in staged.items()},
            old_sizes={name: seen.st_size for name, seen in old.items()},
            old_versions={name: seen.version for name, seen in old.items()},
        )

        async def back_up(name: str) -> None:
            await self._copy(self._key(name), self._backup_key(name), old[name].st_size)

        async def copy_into_place(name: str) -> None:
            await self._copy(staged[name].key, self._key(name), staged[name].size)

        is_alone = len(staged) == 1  # then one copy replaces it whole
        if not is_alone:
            await each(back_up, old)
        await self._write(journal)
        if entry in old and not is_alone:
            await self._remove(self._key(entry))
        for names in rounds:
            await each(copy_into_place, names)
            present = await self._present(names)
            sizes = {name: seen.st_size for name, seen in present.items()}
            if wrong := [name for name in names if sizes.get(name) != staged[name].size]:
                message = f"the store reported a copy of {listing(wrong)} that it does not have"
                raise QtoolError("io", message, str(self._home))

    async def settle(self) -> bool:
        """Undo a placement that was left unfinished, if any, and delete its journal and backups.

        True if it turns out to be committed.
        """
        if not (journal := await self.journal()):
            await self.forget()
            return False
        present = await self._present(journal.new_sizes)
        sizes = {name: seen.st_size for name, seen in present.items()}
        entry = present.get(journal.entry)
        is_new = entry is not None and entry.version != journal.old_versions.get(journal.entry)
        if not entry:
            await self._undo(journal, present)
        await self.forget()
        return is_new and sizes == journal.new_sizes

    async def _undo(self, journal: Journal, present: Mapping[str, RemoteStat]) -> None:
        async def put_back(name: str) -> None:
            now = present.get(name)
            if name not in journal.old_sizes:
                if now and now.st_size == journal.new_sizes[name]:  # else it is someone else's
                    await self._remove(self._key(name))
            elif not now or now.version != journal.old_versions[name]:
                await self._copy(self._backup_key(name), self._key(name), journal.old_sizes[name])

        keys = set(map(self._key, journal.new_sizes))
        await self._bucket.abort_uploads(self._home.key, keys)
        await each(put_back, journal.new_sizes.keys() - {journal.entry})
        await put_back(journal.entry)

    async def forget(self) -> None:
        """Delete the journal, and only then the backups that it refers to."""
        names, _ = await self._bucket.list_objects(self._scratch.key)
        if _JOURNAL in names:
            await self._remove(self._journal_key)
        backups = [(self._scratch / name).key for name in names if name.endswith(".old")]
        await each(self._remove, backups)

    async def journal(self) -> Journal | None:
        if (text := await self._bucket.read_small(self._journal_key)) is None:
            return None
        label = self._bucket.label(self._journal_key)
        try:
            return Journal(**parse_object(text, label))
        except TypeError:
            message = "it is no journal of this version of qtool"
            raise QtoolError("damaged", message, label) from None

    async def _write(self, journal: Journal) -> None:
        await self._lease.confirm()
        text = json.dumps(journal._asdict()).encode()
        is_written = await self._bucket.put(self._journal_key, text, NO_VERSION)
        if not is_written and await self.journal() != journal:  # the first answer may be lost
            raise QtoolError("busy", "another qtool is writing this destination", str(self._home))

    async def _present(self, names: Iterable[str]) -> dict[str, RemoteStat]:
        """Those of the names that exist now."""
        urls = {name: self._home / name for name in names}
        folders = list({url.parent.key for url in urls.values()})
        listings = await each(self._bucket.list_objects, folders)
        objects = {folder: found for folder, (found, _) in zip(folders, listings, strict=True)}
        return {
            name: seen
            for name, url in urls.items()
            if (seen := objects[url.parent.key].get(url.name))
        }

    def _key(self, name: str) -> str:
        return (self._home / name).key

    def _backup_key(self, name: str) -> str:
        return (self._scratch / f"{quote(name, safe='')}.old").key

    async def _copy(self, origin: str, key: str, size: int) -> None:
        await self._lease.confirm()
        await self._bucket.copy(origin, key, size)

    async def _remove(self, key: str) -> None:
        await self._lease.confirm()
        await self._bucket.remove(key)
