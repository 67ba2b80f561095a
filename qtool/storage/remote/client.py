"""One HTTP request. It follows no redirect, and tries nothing again.

The event loop only waits for it. Each body is received by a thread, straight into the buffer that
it stays in. On a fast link that costs far less than the loop's work for every read of a socket.
"""

import asyncio
import http.client
import io
import os
import ssl
from collections.abc import AsyncIterator, Iterator, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from functools import cache
from http.cookiejar import CookieJar
from typing import NamedTuple
from urllib.request import Request as CookieRequest

import numpy as np
import urllib3
from urllib3 import exceptions
from yarl import URL

from qtool.errors import QtoolError
from qtool.storage.remote.connections import TARGET, Connection, new_pool
from qtool.storage.remote.faults import TransientFault
from qtool.storage.remote.threads import Threads

#: A body of up to this size is read with its headers, so that its connection can be used again.
_SMALL_BODY_BYTES = 64 << 10
#: A range is received into buffers of this size, and any other body a step at a time.
_RANGE_BYTES = 8 << 20
#: What a failure can lose of a body, and what is still received of one that is given up.
_STEP_BYTES = 4 << 20


class Request(NamedTuple):
    method: str
    url: URL
    headers: Mapping[str, str]
    body: bytes | None
    proxy: URL | None
    #: For how many seconds the server may be silent before the request is sent, and after.
    timeout: urllib3.Timeout


class _Session:
    """The connections, cookies and threads of one process."""

    def __init__(self) -> None:
        self.threads = Threads()
        self._cookies = CookieJar()
        self._pools: dict[tuple[URL, URL | None], urllib3.HTTPConnectionPool] = {}

    def _pool(self, request: Request) -> urllib3.HTTPConnectionPool:
        route = request.url.origin(), request.proxy
        if route not in self._pools:
            self._pools[route] = new_pool(*route)
        return self._pools[route]

    def exchange(self, request: Request, body: io.BytesIO | None) -> "Response":
        """Send the request, and wait for the headers of its answer."""
        url, headers = request.url, {"Accept": "*/*", **request.headers}
        address = f"{url.origin()}{url.raw_path_qs}"
        is_forwarded = request.proxy and url.scheme == "http"
        headers[TARGET] = address if is_forwarded else url.raw_path_qs
        if request.body is not None:
            headers["Content-Length"] = str(len(request.body))
            headers.setdefault("Content-Type", "application/octet-stream")
        if self._cookies:
            self._cookies.add_cookie_header(about := CookieRequest(address))
            headers.update(about.header_items())
        with self.translating_errors():
            raw = self._pool(request).urlopen(
                request.method,
                "/",
                body,
                headers,
                retries=False,
                redirect=False,
                timeout=request.timeout,
                preload_content=False,
            )
            if "set-cookie" in raw.headers:
                self._cookies.extract_cookies(raw, CookieRequest(address))  # type: ignore[arg-type]
            return Response(self, url, raw)

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except exceptions.LocationValueError:
            raise QtoolError("io", "the server's address is not valid") from None
        except (exceptions.NewConnectionError, exceptions.ProxyError):
            raise TransientFault("the server cannot be reached") from None
        except (exceptions.TimeoutError, TimeoutError):
            self._pools = {}  # a router may have forgotten the other idle connections too
            raise TimeoutError from None
        except (exceptions.HTTPError, http.client.HTTPException) as error:
            cause = error.args[-1] if error.args else None
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise cause from None
            name = type(cause if isinstance(cause, Exception) else error).__name__
            raise TransientFault(f"the connection failed ({name})") from None


@cache
def _session(process_id: int) -> _Session:
    """One for each process, since connections and threads do not survive a fork."""
    return _Session()


class Response:
    """An answer whose body may still be on its way."""

    def __init__(self, session: _Session, url: URL, raw: urllib3.BaseHTTPResponse) -> None:
        assert isinstance(raw.connection, Connection)
        self.url: URL = url
        self.status: int = raw.status
        self.headers: Mapping[str, str] = raw.headers
        self._session: _Session = session
        self._raw: urllib3.BaseHTTPResponse = raw
        self._answer: http.client.HTTPResponse = raw.connection.answer
        self._receiving: Future[memoryview] | None = None
        self._failure: Exception | None = None
        self._is_given_up: bool = False
        length = self._answer.length
        is_small = length is not None and length <= _SMALL_BODY_BYTES
        self._start: memoryview | None = self._receive(self._new_buffer()) if is_small else None

    async def body(self) -> AsyncIterator[memoryview]:
        if self._start:
            yield self._start
        while not (self._is_complete or self._failure):
            # This thread allocates, since each that did would keep a heap of such buffers.
            self._receiving = self._session.threads.submit(self._receive, self._new_buffer())
            yield await asyncio.wrap_future(self._receiving)
        if self._failure:
            with self._session.translating_errors():
                raise self._failure

    @property
    def _is_complete(self) -> bool:
        length = self._answer.length  # of what is left
        return not self._failure and (self._answer.isclosed() if length is None else not length)

    def _new_buffer(self) -> memoryview:
        length, is_range = self._answer.length, "content-range" in self.headers
        limit = _RANGE_BYTES if is_range else _STEP_BYTES
        return np.empty(_STEP_BYTES if length is None else min(length, limit), np.uint8).data

    def _receive(self, buffer: memoryview) -> memoryview:
        """As much of the buffer as could be filled. A failure is kept until that has been used."""
        filled = 0
        try:
            while filled < len(buffer) and not (self._is_complete or self._is_given_up):
                count = self._answer.readinto(buffer[filled : filled + _STEP_BYTES])
                if not count and self._answer.length:
                    raise http.client.IncompleteRead(b"")
                filled += count
        except (OSError, http.client.HTTPException) as error:
            self._failure = error.with_traceback(None)  # which would keep the buffer
        return buffer[:filled].toreadonly()

    def close(self) -> None:
        """Give up what is left of the body, as soon as no thread is receiving it."""
        self._is_given_up = True
        receiving, self._receiving = self._receiving, None
        if receiving and not receiving.done():
            receiving.add_done_callback(lambda _: self.close())
            return
        if not self._is_complete:
            self._raw.close()
        self._answer.close()
        self._raw.release_conn()


@asynccontextmanager
async def send(request: Request) -> AsyncIterator[Response]:
    session = _session(os.getpid())
    body = None if request.body is None else io.BytesIO(request.body)
    answer = session.threads.submit(session.exchange, request, body)
    try:
        yield await asyncio.wrap_future(answer)
    finally:
        if body:
            body.close()  # which stops an upload that was cancelled
        answer.add_done_callback(_close)


def _close(answer: Future[Response]) -> None:
    if not answer.exception():
        answer.result().close()
