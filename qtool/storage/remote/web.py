"""Plain HTTP requests, on which web servers, the hub and Google Cloud Storage are built.

Redirects are followed here and not by urllib3, so that each host gets its own proxy and
credentials, and never those of another.
"""

import json
import netrc
import os
import re
from abc import abstractmethod
from collections.abc import AsyncIterator, Container, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote
from urllib.request import getproxies, proxy_bypass

from urllib3 import Timeout
from yarl import URL

from qtool.errors import QtoolError
from qtool.storage.remote import client, faults
from qtool.storage.remote.client import Response
from qtool.storage.remote.connections import basic_authorization, login_in
from qtool.storage.remote.faults import StatusError, TransientFault
from qtool.storage.remote.replies import Reply, parse_reply, range_header
from qtool.storage.remote.store import ABSENT, DENIED, Store

SUCCESSES = (200, 206)
REDIRECTS = (301, 302, 303, 307, 308)
MAX_REDIRECTS = 10
#: What is left unescaped in a URL, since a signature covers it as it was written.
AS_TYPED = "%/:=&?~+!$,;'@()*[]"
_NEXT_LINK = re.compile(r"""<([^>]*)>[^<]*;\s*rel\s*=\s*"?next\b""", re.IGNORECASE)


class JsonPage(NamedTuple):
    document: Any
    next_address: str  # from the `Link` header; empty if there is none


def redirect_target(response: Response) -> URL:
    return _resolved(response, response.headers.get("location", ""))


def _resolved(response: Response, link: str) -> URL:
    """The URL that a header names. Latin-1 gives back the bytes that the server sent."""
    with suppress(ValueError):
        if link:
            escaped = quote(link.partition("#")[0], AS_TYPED, encoding="latin-1")
            return response.url.join(URL(escaped, encoded=True))
    raise QtoolError("io", "the server redirects to no valid address")


def _proxy_for(url: URL) -> URL | None:
    address = getproxies().get(url.scheme)
    if not address or proxy_bypass(f"{url.host}:{url.port}"):
        return None
    with suppress(ValueError):
        proxy = URL(address if "://" in address else f"http://{address}")
        if proxy.scheme in ("http", "https") and proxy.host:
            return proxy
    raise QtoolError("io", f"{url.scheme}_proxy must be an http:// or https:// address")


class WebStore(Store):
    """A store whose files are read by GET requests."""

    def __init__(self, root: str, origin: str, arguments: tuple[object, ...] = ()) -> None:
        super().__init__(root, arguments)
        self._origin = URL(origin).origin()
        #: Where the server last sent a request for each file, which is often a signed URL.
        self._redirects: dict[str, URL] = {}
        self._proxies: dict[URL, URL | None] = {}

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
        if headers := login_in(url):  # a redirect's own
            return headers
        login = self._logins.get(url.host or "")
        if self.is_own(url):
            if headers := self.credentials():
                return headers
            login = login or self._logins.get("default")
        if not login:
            return {}
        user, account, password = login
        return basic_authorization(user or account or "", password or "")

    def _proxy(self, url: URL) -> URL | None:
        if (origin := url.origin()) not in self._proxies:
            self._proxies[origin] = _proxy_for(url)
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
        seconds = self.timeout()
        request = client.Request(
            method=method,
            url=url,
            headers={"Accept-Encoding": "identity", **self._authorization(url), **(headers or {})},
            body=body,
            proxy=self._proxy(url),
            timeout=Timeout(connect=seconds, read=seconds * patience),
        )
        async with client.send(request) as response:
            if response.status not in accepted:
                reason = response.headers.get("x-error-code", "")
                raise StatusError(response.status, response.headers, reason)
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
                link = _NEXT_LINK.search(response.headers.get("link", ""))
                next_address = str(_resolved(response, link[1])) if link else ""
                return JsonPage(await json_of(response), next_address)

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
            yield parse_reply(response.headers, response.body(), self.version(response.headers))


async def json_of(response: Response) -> Any:
    body = parse_reply(response.headers, response.body(), version="").body
    try:
        return json.loads(b"".join([data async for data in body]))
    except ValueError:
        raise TransientFault("the server's answer is not JSON") from None
