"""Pools of HTTP connections, from urllib3: direct or through a proxy, and with TLS or without."""

import base64
import http.client
import ssl
from collections.abc import Mapping
from functools import cache
from typing import Any

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection
from yarl import URL

#: urllib3 rewrites the escapes in a URL, but a signature covers it as it was written. So a
#: request's path and query get past it among the headers, under this name.
TARGET = ":target"
_IDLE_CONNECTIONS = 64


class Connection(HTTPConnection):
    #: The latest answer. urllib3's wrapper of it cannot fill a buffer without a second copy.
    answer: http.client.HTTPResponse

    def request(  # type: ignore[override]
        self, method: str, url: str, headers: Mapping[str, str], **options: Any
    ) -> None:
        others = dict(headers)
        super().request(method, others.pop(TARGET), headers=others, **options)

    def response_class(self, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        self.answer = http.client.HTTPResponse(*arguments, **options)
        return self.answer


class _SecureConnection(Connection, HTTPSConnection):
    pass


def basic_authorization(user: str, password: str, header: str = "Authorization") -> dict[str, str]:
    return {header: f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"}


def login_in(url: URL, header: str = "Authorization") -> dict[str, str]:
    """The header for the user and password that a URL holds, if it holds either."""
    user, password = url.user or "", url.password or ""
    return basic_authorization(user, password, header) if user or password else {}


@cache
def _trusted_certificates() -> ssl.SSLContext:
    return ssl.create_default_context()


def new_pool(origin: URL, proxy: URL | None) -> urllib3.HTTPConnectionPool:
    """A pool of `Connection`s for the requests to one server."""
    options: dict[str, Any] = {"maxsize": _IDLE_CONNECTIONS}
    if origin.scheme == "https":
        options["ssl_context"] = _trusted_certificates()
    if proxy:
        headers = login_in(proxy, "Proxy-Authorization")
        manager: urllib3.PoolManager = urllib3.ProxyManager(
            str(proxy.origin()), proxy_headers=headers, **options
        )
    else:
        manager = urllib3.PoolManager(**options)
    pool = manager.connection_from_url(str(origin))
    kind: Any = _SecureConnection if pool.scheme == "https" else Connection
    pool.ConnectionCls = kind
    return pool
