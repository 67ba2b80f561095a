"""`http://` and `https://`: a web server, which may or may not list its folders."""

import asyncio
import html
import re
from concurrent.futures import Future
from fnmatch import fnmatchcase
from urllib.parse import quote, unquote, urljoin, urlsplit

from yarl import URL

from qtool.errors import QtoolError, reason_of
from qtool.storage.location import RemoteStat, Url
from qtool.storage.remote.connections import basic_authorization
from qtool.storage.remote.faults import RequestRefused
from qtool.storage.remote.loop import each, finish, start
from qtool.storage.remote.replies import parse_reply
from qtool.storage.remote.store import (
    HEAD_BYTES,
    Chunk,
    FolderContents,
    Pace,
    Sighting,
    is_file_name,
    join,
)
from qtool.storage.remote.web import AS_TYPED, WebStore

#: These are asked for by name, since a folder may have no page, or one that links only some files.
_USUAL_FILES = (
    *("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin"),
    *("model.safetensors.index.json", "diffusion_pytorch_model.safetensors.index.json"),
    *("pytorch_model.bin.index.json", "consolidated.safetensors", "model_index.json"),
    *("adapter_config.json", "adapter_model.safetensors"),
    *("config.json", "generation_config.json", "params.json", "scheduler_config.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("quantize_config.json", "quant_config.json", "hf_quant_config.json", "quanto_qmap.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "added_tokens.json", "spiece.model"),
    *("sentencepiece.bpe.model", "tekken.json", "chat_template.jinja", "chat_template.json"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("README.md", "LICENSE"),
)
_PAGE_BYTES = 4 << 20
_LINK = re.compile(r"""href\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s"'>]+))""", re.IGNORECASE)
_WITHHELD = (
    "a URL's password and query are secrets, and are not sent to workers; "
    "put the password in each worker's ~/.netrc, or leave out --cluster"
)


def parse(text: str) -> Url:
    parts = urlsplit(text)
    if not parts.hostname or parts.port == 0:
        raise ValueError
    userinfo, _, host = parts.netloc.rpartition("@")
    site = Site(
        f"{parts.scheme}://{host}",
        quote(parts.path, AS_TYPED),
        query=quote(parts.query, AS_TYPED),
        userinfo=userinfo,
    )
    return Url(site, site.named_key)


class Site(WebStore):
    """A web server. The query, which may be a signature, goes with every request to it.

    A pickle leaves out the query and the password, and the copy knows that it `lacks_secrets`.
    """

    login_advice = (
        "if the link is signed it may have expired; a password goes in ~/.netrc or the URL"
    )
    has_full_listings = False

    def __init__(
        self,
        origin: str,
        path: str,
        lacks_secrets: bool = False,
        *,
        query: str = "",
        userinfo: str = "",
    ) -> None:
        super().__init__(origin, origin, (origin, path, lacks_secrets or bool(query or userinfo)))
        self._path, self._query, self._userinfo = path, query, userinfo
        self._lacks_secrets = lacks_secrets
        if lacks_secrets:
            self.login_advice = "the worker was refused"
        self.named_key = "/".join(filter(None, unquote(path).split("/")))
        if path.endswith("/"):
            self._stats[self.named_key] = None
        #: Requests that were sent before anything needed their answers, by key.
        self._early_looks: dict[str, Future[Sighting | None]] = {}
        self._early_pages: dict[str, Future[str]] = {}

    def address(self, key: str, ending: str = "") -> str:
        path = self._path if key == self.named_key else f"/{quote(key)}"
        query = f"?{self._query}" if self._query else ""
        return f"{self.root}{path.rstrip('/')}{ending}{query}"

    def credentials(self) -> dict[str, str]:
        user, _, password = self._userinfo.partition(":")
        return basic_authorization(unquote(user), unquote(password)) if self._userinfo else {}

    def why_absent(self, key: str) -> str:
        return "there is no such file (404), nor a folder with a model's usual files; check the URL"

    async def fetch(
        self, key: str, seen: RemoteStat, span: range, pace: Pace | None = None
    ) -> list[Chunk]:
        # Without its query the URL may give another file, which only a version would show.
        if self._lacks_secrets and not seen.version:
            raise QtoolError("io", _WITHHELD, self.label(key))
        try:
            return await super().fetch(key, seen, span, pace)
        except QtoolError as error:
            if self._lacks_secrets and (isinstance(error, RequestRefused) or error.code != "io"):
                message = f"{reason_of(error)}; {_WITHHELD}"
                raise QtoolError("io", message, self.label(key)) from None
            raise

    def _look_around_early(self, folder: str) -> None:
        """Ask at once all that opening a lone file of weights will ask in turn."""
        self._early_pages[folder] = start(self._page(folder))
        for name in _USUAL_FILES:
            if name == "config.json" or name.endswith(".index.json"):
                self._early_looks[join(folder, name)] = start(super().look(join(folder, name)))

    async def look(self, key: str, head_bytes: int = HEAD_BYTES) -> Sighting | None:
        if early := self._early_looks.pop(key, None):
            return await asyncio.wrap_future(early)
        return await super().look(key, head_bytes)

    async def _first_look(self, key: str) -> Sighting | None:
        """A web page is no file: it lists a folder, says "not found", or asks for a login."""
        sighting = await super()._first_look(key)
        if not _is_page(sighting):
            if sighting and key == self.named_key and key.endswith((".safetensors", ".bin")):
                self._look_around_early(key.rpartition("/")[0])
            return sighting
        if key == self.named_key:  # whatever reads it will say that it is a page
            return sighting if is_file_name(key) else None
        if not is_file_name(key) and not key.endswith(".html"):
            return None
        if not self._listing_has(key) and _is_page(await self.answer_for_absent(key)):
            return None
        if key.endswith((".html", ".md")):
            return sighting
        message = "the server sends a web page in place of this file; it may need a login"
        raise QtoolError("io", message, self.label(key))

    async def list_folder(self, key: str) -> FolderContents | None:
        """The links on the folder's page, if it has one."""
        early = self._early_pages.pop(key, None)
        try:
            page = await (asyncio.wrap_future(early) if early else self._page(key))
        except RequestRefused:  # as opposed to a fault, which must not pass for "no listing"
            return None
        base = f"{self.root}/{quote(key)}/" if key else f"{self.root}/"
        contents = FolderContents()
        for link in _LINK.finditer(page):
            target = re.split(r"[?#\[]", html.unescape(link[1] or link[2] or link[3] or ""))[0]
            url = unquote(urljoin(base, target))
            if url.startswith(unquote(base)):
                name, slash, deeper = url.removeprefix(unquote(base)).partition("/")
                if name and not slash:
                    contents.files[name] = None
                elif name and not deeper:
                    contents.folders.add(name)
        # A home page also has links, and is no listing.
        return contents if any(map(is_file_name, contents.files)) else None

    async def _page(self, key: str) -> str:
        async def attempt() -> str:
            page = b""
            async with self.follow(URL(self.address(key, "/"), encoded=True)) as response:
                if response.headers.get("content-type", "").lower().startswith("text/html"):
                    async for data in parse_reply(response.headers, response.body(), "").body:
                        page += data
                        if len(page) >= _PAGE_BYTES:
                            break
            return page.decode(errors="replace")

        return await self.request(key, attempt)

    def is_folder(self, key: str) -> bool:
        parent, _, name = key.rpartition("/")
        if siblings := self._folders.get(parent):
            if not key or name in siblings.folders:
                return True
            if name in siblings.files:
                return False
        return not self.stat(key) and bool(self.names(key, "*"))

    def is_listed(self, key: str) -> bool:
        """A page that lacks a file which was found by name may lack others too."""
        contents = self.folder(key)
        return contents is not None and set(self._found_by_name(key)) <= set(contents.files)

    def names(self, key: str, pattern: str) -> list[str]:
        linked = super().names(key, pattern)
        guesses = [name for name in _USUAL_FILES if fnmatchcase(name, pattern)]
        finish(each(self._remember_stat, [join(key, n) for n in guesses if n not in linked]))
        return sorted({*linked, *self._found_by_name(key)})

    def _found_by_name(self, folder: str) -> list[str]:
        found = [key.rpartition("/") for key, seen in list(self._stats.items()) if seen]
        return [name for parent, _, name in found if parent == folder]


def _is_page(answer: Sighting | int | None) -> bool:
    head = answer.head.lstrip().lower() if isinstance(answer, Sighting) else b""
    return head.startswith((b"<!doctype html", b"<html"))
