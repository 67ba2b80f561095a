"""Plain HTTP requests, on which web servers, the hub and Google Cloud Storage are built.

Redirects are followed here and not by aiohttp, so that each host gets its own proxy and
credentials, and never those of another.
"""

import base64
import io
import json
import netrc
import os
from abc import abstractmethod
from collections.abc import AsyncIterator, Container, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote
from urllib.request import getproxies, proxy_bypass

import aiohttp
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from qtool.errors import QtoolError
from qtool.storage.remote import faults
from qtool.storage.remote.faults import StatusError, TransientFault
from qtool.storage.remote.replies import Reply, parse_reply, range_header
from qtool.storage.remote.store import ABSENT, DENIED, Store

SUCCESSES = (200, 206)
REDIRECTS = (301, 302, 303, 307, 308)
MAX_REDIRECTS = 10
#: What is left unescaped in a URL, since a signature covers it as it was written.
AS_TYPED = "%/:=&?~+!$,;'@()*[]"
_SMALL_BODY_BYTES = 64 << 10
#: The most that is taken from a socket at once.
_READ_BYTES = 1 << 20

Response = aiohttp.ClientResponse


class JsonPage(NamedTuple):
    document: Any
    next_address: str  # from the `Link` header; empty if there is none


@cache
def _filesystem(process_id: int) -> HTTPFileSystem:
    """One for each process, since connections do not survive a fork."""
    # aiohttp stops receiving a body when twice `read_bufsize` of it waits to be read.
    options = {"auto_decompress": False, "read_bufsize": _READ_BYTES // 2}
    return HTTPFileSystem(client_kwargs=options)


def basic_authorization(user: str, password: str) -> dict[str, str]:
    return {"Authorization": f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"}


def redirect_target(response: Response) -> URL:
    try:
        location = quote(response.headers["location"].partition("#")[0], AS_TYPED)
        return response.url.join(URL(location, encoded=True))
    except (KeyError, ValueError):
        raise QtoolError("io", "the server redirects to no valid address") from None


def body_of(response: Response) -> AsyncIterator[bytes]:
    return (data async for data, _ in response.content.iter_chunks())


def _receive_in_large_reads(response: Response) -> None:
    """asyncio reads 256 KiB at a time, and on a fast link its work for each read is the limit.

    It has no option for this, so the transport's attribute is set where there is one.
    """
    transport = response.connection and response.connection.transport
    if transport and hasattr(transport, "max_size"):
        transport.max_size = _READ_BYTES


class WebStore(Store):
    """A store whose files are read by GET requests."""

    def __init__(self, root: str, origin: str, arguments: tuple[object, ...] = ()) -> None:
        super().__init__(root, arguments)
        self._origin = URL(origin).origin()
        #: Where the server last sent a request for each file, which is often a signed URL.
        self._redirects: dict[str, URL] = {}
        self._proxies: dict[URL, str | None] = {}

    @abstractmethod
    def address(self, key: str) -> str:
        """The URL of a file's content."""

    def credentials(self) -> dict[str, str]:
        """Headers for the store's own host. Without any, `~/.netrc` is consulted."""
        return {}

    def version(self, headers: Mapping[str, str]) -> str:
        return headers.get("etag") or headers.get("last-modified") or ""

    def timeout(self) -> float:
        return faults.timeout()

    def is_own(self, url: URL) -> bool:
        """Whether the URL is at the store's host, or at the HTTPS port of the same."""
        own = self._origin
        is_upgrade = (url.scheme, url.host, url.port, own.port) == ("https", own.host, 443, 80)
        return is_upgrade or (url.scheme, url.host, url.port) == (own.scheme, own.host, own.port)

    @cached_property
    def _logins(self) -> Mapping[str, tuple[str, str | None, str | None]]:
        try:
            return netrc.netrc(os.environ.get("NETRC") or Path.home() / ".netrc").hosts
        except (OSError, RuntimeError, ValueError, netrc.NetrcParseError):
            return {}

    def _authorization(self, url: URL) -> dict[str, str]:
        if url.raw_user or url.raw_password:  # a redirect's own, which aiohttp sends
            return {}
        login = self._logins.get(url.host or "")
        if self.is_own(url):
            if headers := self.credentials():
                return headers
            login = login or self._logins.get("default")
        if not login:
            return {}
        user, account, password = login
        return basic_authorization(user or account or "", password or "")

    def _proxy(self, url: URL) -> str | None:
        if (origin := url.origin()) not in self._proxies:
            proxy = getproxies().get(url.scheme)
            if proxy and "://" not in proxy:
                proxy = f"http://{proxy}"
            is_bypassed = proxy and proxy_bypass(f"{url.host}:{url.port}")
            self._proxies[origin] = None if is_bypassed else proxy
        return self._proxies[origin]

    @asynccontextmanager
    async def send(
        self,
        method: str,
        url: URL,
        headers: Mapping[str, str] | None = None,
        *,
        body: bytes | None = None,
        accepted: Container[int] = SUCCESSES,
        patience: int = 1,
    ) -> AsyncIterator[Response]:
        """Make one request. A status that is not `accepted` raises a `StatusError`.

        `patience` multiplies the time for which the server may be silent.
        """
        session = await _filesystem(os.getpid()).set_session()
        seconds = self.timeout()
        limits = aiohttp.ClientTimeout(
            sock_connect=seconds,
            sock_read=seconds * patience,
            total=None if body is None else 8 * seconds * patience,  # no other limit covers sending
        )
        async with session.request(
            method,
            url,
            headers={"Accept-Encoding": "identity", **self._authorization(url), **(headers or {})},
            data=None if body is None else io.BytesIO(body),
            proxy=self._proxy(url),
            timeout=limits,
            allow_redirects=False,
        ) as response:
            length = response.content_length
            if response.status not in SUCCESSES and length and length < _SMALL_BODY_BYTES:
                await response.read()  # so that the connection can be used again
            if response.status not in accepted:
                reason = response.headers.get("x-error-code", "")
                raise StatusError(response.status, response.headers, reason)
            _receive_in_large_reads(response)
            yield response

    @asynccontextmanager
    async def follow(
        self, url: URL, headers: Mapping[str, str] | None = None, *, is_file: bool = False
    ) -> AsyncIterator[Response]:
        """GET a URL, through its redirects. With `is_file`, one to a folder counts as a 404."""
        for _ in range(MAX_REDIRECTS):
            async with self.send("GET", url, headers, accepted=SUCCESSES + REDIRECTS) as response:
                if response.status in SUCCESSES:
                    yield response
                    return
                target = redirect_target(response)
            if target.scheme not in ("http", "https") or not target.host:
                raise QtoolError("io", "the server redirects to no valid address")
            if is_file and target.path.endswith(f"/{url.name}/"):
                raise StatusError(404, {})
            url = target
        raise QtoolError("io", f"the server redirects more than {MAX_REDIRECTS} times")

    async def get_json(self, key: str, address: str) -> JsonPage:
        """An API's answer about a key."""

        async def attempt() -> JsonPage:
            async with self.follow(URL(address, encoded=True)) as response:
                link = response.links.get("next")
                return JsonPage(await json_of(response), str(link["url"]) if link else "")

        return await self.request(key, attempt)

    async def download_url(self, key: str) -> URL:
        """Where to send a request for a range, when no redirect is remembered."""
        return URL(self.address(key), encoded=True)

    def remember_redirect(self, key: str, url: URL) -> None:
        """Note where a request for a range ended, to spare later ones the detour."""
        if not self.is_own(url):
            self._redirects[key] = url

    @asynccontextmanager
    async def get(self, key: str, span: range | None) -> AsyncIterator[Reply]:
        headers = {"Range": range_header(span)} if span else {}
        async with AsyncExitStack() as stack:
            response = None
            if remembered := self._redirects.get(key):
                try:
                    response = await stack.enter_async_context(self.follow(remembered, headers))
                except StatusError as error:
                    if self._redirects.get(key) is remembered:
                        del self._redirects[key]
                    # A signed URL expires, or may be good only for the range that it was made for.
                    if error.status not in DENIED + ABSENT:
                        raise
            if not response:
                url = await self.download_url(key) if span else URL(self.address(key), encoded=True)
                try:
                    response = await stack.enter_async_context(
                        self.follow(url, headers, is_file=True)
                    )
                except StatusError as error:
                    if not self.is_own(url) and error.status in DENIED + ABSENT:
                        raise TransientFault(f"{error} after a redirect") from None
                    raise
                self.remember_redirect(key, response.url)
            yield parse_reply(response.headers, body_of(response), self.version(response.headers))


async def json_of(response: Response) -> Any:
    body = parse_reply(response.headers, body_of(response), version="").body
    try:
        return json.loads(b"".join([data async for data in body]))
    except ValueError:
        raise TransientFault("the server's answer is not JSON") from None
