"""A lock in a bucket: an object that is made by a conditional write and renewed while it is held.

No two clocks are compared. The lock's age comes from the store, and the rest is watching it.
"""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from qtool.errors import QtoolError
from qtool.storage.remote.bucket import NO_VERSION, Bucket
from qtool.storage.remote.loop import finish, start, uninterrupted
from qtool.storage.remote.store import Sighting

RENEWAL_SECONDS = 5.0
#: A lock that has not been renewed for this long is a dead run's, and may be taken.
LAPSE_SECONDS = 30.0


class Lease:
    """`label` is what messages call the thing that is locked."""

    def __init__(self, bucket: Bucket, key: str, label: str) -> None:
        self._bucket, self._key, self._label = bucket, key, label
        self._token = os.urandom(16).hex().encode()
        self._writes = 0
        self._renewed_at = 0.0
        self._turn = asyncio.Lock()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Take the lock, or fail with the code `busy` if its holder shows a sign of life."""
        renewing = None
        try:
            finish(self._acquire())
            renewing = start(self._keep_renewing())
            yield
        finally:
            if renewing:
                renewing.cancel()
            if self._writes:
                with suppress(QtoolError):  # it then lapses
                    finish(self._release())

    async def confirm(self) -> None:
        """Fail unless the lock is still this run's. Call it before replacing or deleting.

        A run that was suspended, or cut off from the store, may have lost its lock to another.
        """
        # Unlike the monotonic clock, this one runs on while the machine sleeps.
        if abs(time.time() - self._renewed_at) < LAPSE_SECONDS / 3:
            await self._check(renew=False)
            return
        async with self._turn:
            await self._check(renew=True)

    async def _acquire(self) -> None:
        async with self._turn:
            if other := await self._bucket.look(self._key):
                await self._wait_until_lapsed(other)
            await self._write(other.stat.version if other else NO_VERSION)
            if not self._is_ours(await self._bucket.look(self._key)):
                raise self._busy()

    async def _wait_until_lapsed(self, other: Sighting) -> None:
        deadline = time.monotonic() + LAPSE_SECONDS - other.age
        while time.monotonic() < deadline:
            await asyncio.sleep(RENEWAL_SECONDS / 5)
            now = await self._bucket.look(self._key)
            if not now or now.stat != other.stat:
                raise self._busy()

    async def _write(self, if_version: str) -> bool:
        self._writes += 1  # so that the content differs, and with it the ETag
        began, content = time.time(), b"%s %d\n" % (self._token, self._writes)
        if is_written := await uninterrupted(self._bucket.put(self._key, content, if_version)):
            self._renewed_at = began
        return is_written

    async def _check(self, renew: bool) -> None:
        lock = await self._bucket.look(self._key)
        if renew and lock and self._is_ours(lock) and not await self._write(lock.stat.version):
            # Either another run took it, or this write was repeated after its answer was lost.
            lock = await self._bucket.look(self._key)
        if not self._is_ours(lock):
            message = "this run's lock lapsed, and another qtool has taken the destination over"
            raise QtoolError("busy", message, self._label)

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(RENEWAL_SECONDS)
            with suppress(QtoolError):  # `confirm` tells the run, before it matters
                async with self._turn:
                    await self._check(renew=True)

    async def _release(self) -> None:
        async with self._turn:  # a renewal that is under way must not come after the deletion
            pass
        await self.confirm()
        await self._bucket.remove(self._key)

    def _is_ours(self, lock: Sighting | None) -> bool:
        return lock is not None and lock.head.startswith(self._token)

    def _busy(self) -> QtoolError:
        return QtoolError("busy", "another qtool is writing this destination", self._label)
