"""`http://` and `https://`."""

import json
import os
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from fnmatch import fnmatchcase
from functools import cache
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit
from urllib.request import getproxies

import aiohttp
from aiohttp.helpers import netrc_from_env
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from qtool.errors import QtoolError
from qtool.storage.location import Entry, Url
from qtool.storage.remote import faults
from qtool.storage.remote.faults import Status
from qtool.storage.remote.store import FILE_ENDINGS, Children, Reply, Store, each, finish, reply

#: What is asked for by name in a folder that the server does not list.
_USUAL_FILES = (
    *("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin"),
    *("model.safetensors.index.json", "diffusion_pytorch_model.safetensors.index.json"),
    *("pytorch_model.bin.index.json", "consolidated.safetensors", "model_index.json"),
    *("config.json", "generation_config.json", "preprocessor_config.json", "params.json"),
    *("quantize_config.json", "quant_config.json", "hf_quant_config.json", "quanto_qmap.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "added_tokens.json", "spiece.model"),
    *("chat_template.jinja", "scheduler_config.json", "README.md"),
)
_PAGE_BYTES = 4 << 20
_AS_TYPED = "%/:=&?~+!$,;'@()*[]"


def parse(text: str) -> Url:
    parts = urlsplit(text)
    if not parts.hostname or parts.port == 0:
        raise ValueError
    path = quote(parts.path, _AS_TYPED)
    store = Site(f"{parts.scheme}://{parts.netloc}", path, quote(parts.query, _AS_TYPED))
    return Url(store, store.named)


@cache
def _filesystem(process: int, trust_env: bool) -> HTTPFileSystem:
    options = {"trust_env": trust_env, "auto_decompress": False, "read_bufsize": 1 << 20}
    return HTTPFileSystem(client_kwargs=options)


class Web(Store):
    """A store that is read by plain GET requests."""

    def __init__(self, root: str, *arguments: object) -> None:
        super().__init__(root, *arguments)
        self._redirects: dict[str, URL] = {}
        # aiohttp looks for these anew at each request, on another thread, which is slow.
        self._trust_env = bool(getproxies() or netrc_from_env())

    def address(self, key: str) -> str:
        raise NotImplementedError

    def credentials(self) -> dict[str, str]:
        """Headers for the store's own host. They do not follow a redirect to another."""
        return {}

    def version(self, headers: Mapping[str, str]) -> str:
        return headers.get("etag") or headers.get("last-modified") or ""

    def patience(self) -> float:
        return faults.timeout()

    @asynccontextmanager
    async def asking(
        self, url: URL, headers: dict[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        session = await _filesystem(os.getpid(), self._trust_env).set_session()
        seconds = self.patience()
        limits = aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds)
        headers = headers | {"Accept-Encoding": "identity"}
        async with session.get(url, headers=headers, timeout=limits) as response:
            if response.status not in (200, 206):
                word = response.headers.get("x-error-code", "")
                if (response.content_length or 1 << 20) < 1 << 16:
                    await response.read()  # so that the connection can be used again
                raise Status(response.status, response.headers, word)
            if response.headers.get("content-encoding", "identity") != "identity":
                message = "the server sends the file compressed, so not by range; download it first"
                raise QtoolError("io", message, self.root)
            yield response

    async def json(self, key: str, address: str) -> tuple[Any, str]:
        """An API's answer about a key, and the address of its next page if a header gives one."""

        async def attempt() -> tuple[Any, str]:
            async with self.asking(URL(address, encoded=True), self.credentials()) as answer:
                try:
                    document = json.loads(await answer.read())
                except ValueError:
                    raise faults.Passing("the server's answer is not JSON") from None
                return document, str(answer.links["next"]["url"]) if "next" in answer.links else ""

        return await self.request(key, attempt)

    @asynccontextmanager
    async def get(self, key: str, start: int, stop: int) -> AsyncIterator[Reply]:
        """A redirect is remembered until it fails, as a signed one does when it expires."""
        own = URL(self.address(key), encoded=True)
        url = self._redirects.get(key, own)
        headers = self.credentials() if url.origin() == own.origin() else {}
        try:
            async with self.asking(url, headers | {"Range": f"bytes={start}-{stop - 1}"}) as answer:
                if answer.history and answer.url.path.endswith("/"):
                    raise Status(404, {})  # a folder
                if answer.history and answer.url.origin() != own.origin():
                    self._redirects[key] = answer.url
                body = (data async for data, _ in answer.content.iter_chunks())
                yield reply(answer.headers, self.version(answer.headers), body)
        except Status as status:
            self._redirects.pop(key, None)
            if url != own and status.number in (400, 401, 403, 404, 410):
                raise faults.Passing(f"{status} after a redirect") from None
            raise


class Site(Web):
    """A web server. The query, which may be a signature, goes with every request to it."""

    login = "if the link is signed it may have expired; a password goes in ~/.netrc or the URL"

    def __init__(self, origin: str, path: str, query: str) -> None:
        super().__init__(re.sub("://.*@", "://", origin), origin, path, query)
        self._origin, self._path, self._query = origin, path, f"?{query}" if query else ""
        self.named = "/".join(filter(None, unquote(path).split("/")))
        if path.endswith("/"):
            self._entries[self.named] = None

    def address(self, key: str, end: str = "") -> str:
        path = self._path if key == self.named else f"/{quote(key)}"
        return f"{self._origin}{path.rstrip('/')}{end}{self._query}"

    async def _first_sight(self, key: str, answer: Reply, count: int) -> Entry | None:
        """A page is a folder's listing, unless its name is a file's."""
        entry = await super()._first_sight(key, answer, count)
        is_page = self.heads[key].lstrip().lower().startswith((b"<!doctype html", b"<html"))
        is_other = key != self.named and not key.endswith((".html", ".md"))
        return None if is_page and (is_other or not key.endswith(FILE_ENDINGS)) else entry

    def why_absent(self, key: str) -> str:
        return "there is no such file (404), nor a folder with a model's usual files; check the URL"

    async def children(self, key: str) -> Children | None:
        """The links on the folder's page, if it has one."""

        async def attempt() -> bytes:
            page = b""
            try:
                async with self.asking(URL(self.address(key, "/"), encoded=True), {}) as answer:
                    while answer.content_type == "text/html" and len(page) < _PAGE_BYTES:
                        if not (data := await answer.content.readany()):
                            break
                        page += data
            except Status as status:
                if status.number in (408, 429) or status.number > 501:
                    raise
            return page

        page = (await self.request(key, attempt)).decode(errors="replace")
        base = f"{self.root}/{quote(key)}/" if key else f"{self.root}/"
        links = (urljoin(base, link) for link in re.findall(r"""href=["']([^"'?#\[]+)""", page))
        names = {unquote(link.removeprefix(base)) for link in links if link.startswith(base)}
        files = {name for name in names if name and "/" not in name}
        folders = {name[:-1] for name in names if name.find("/") == len(name) - 1 > 0}
        # A home page also has links, and is no listing.
        is_listing = any(name.lower().endswith(FILE_ENDINGS) for name in files)
        return (dict.fromkeys(files), folders) if is_listing else None

    def is_folder(self, key: str) -> bool:
        parent, _, name = key.rpartition("/")
        if listed := self._folders.get(parent):
            return name in listed[1] or not key
        return not self.entry(key) and bool(self.names(key, "*"))

    def names(self, key: str, pattern: str) -> list[str]:
        if self.folder(key):
            return super().names(key, pattern)
        usual = [f"{key}/{n}".lstrip("/") for n in _USUAL_FILES if fnmatchcase(n, pattern)]
        finish(each(self._entry, usual))
        known = [name.rpartition("/") for name, entry in self._entries.items() if entry]
        return sorted(name for folder, _, name in known if folder == key)
