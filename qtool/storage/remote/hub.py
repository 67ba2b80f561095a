"""`hf://`, and links to huggingface.co. A revision is resolved once, to its commit."""

import asyncio
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from huggingface_hub import constants, get_token
from yarl import URL

from qtool.errors import QtoolError
from qtool.storage.location import RemoteStat, Url, shown
from qtool.storage.remote.faults import StatusError
from qtool.storage.remote.loop import finish
from qtool.storage.remote.replies import Reply
from qtool.storage.remote.store import HEAD_BYTES, FolderContents
from qtool.storage.remote.web import MAX_REDIRECTS, REDIRECTS, WebStore, redirect_target

_REPOSITORY = r"(?:models/)?(?P<repo>(?:datasets/|spaces/)?[\w.-]+(?:/[\w.-]+)?)"
_REVISION = r"(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)"
_URL = re.compile(rf"{_REPOSITORY}(?:@{_REVISION})?(?P<path>/.*)?")
_LINK = re.compile(
    rf"{_REPOSITORY}(?:/(?:tree|blob|resolve|raw|commit)/{_REVISION}(?P<path>/.*)?)?"
)


def parse(text: str) -> Url:
    is_link = not text.startswith("hf:")
    rest = urlsplit(text).path if is_link else text.removeprefix("hf://")
    if not (match := (_LINK if is_link else _URL).fullmatch(rest.strip("/"))):
        raise QtoolError("usage", "a model on the hub is hf://ORG/NAME[@REV][/PATH]", shown(text))
    path = (match["path"] or "").lstrip("/")
    store = Repository(match["repo"], unquote(match["revision"] or "main"))
    return Url(store, "") / (unquote(path) if is_link else path)


class Repository(WebStore):
    is_immutable = True
    login_advice = (
        "the repository is gated, private or misspelt: accept its terms on its page if it has any, "
        "and log in with `hf auth login` or set HF_TOKEN"
    )

    def __init__(self, repo: str, revision: str, commit: str = "") -> None:
        at_revision = "" if revision == "main" else f"@{quote(revision, safe='')}"
        super().__init__(f"hf://{repo}{at_revision}", constants.ENDPOINT)
        self.name = repo.rpartition("/")[2]
        self._repo, self._revision, self._commit = repo, revision, commit
        kind = "" if repo.startswith(("datasets/", "spaces/")) else "models/"
        self._api = f"{constants.ENDPOINT}/api/{kind}{repo}"
        self._token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
        self._resolving: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def __reduce__(self) -> tuple[object, ...]:
        return Repository, (self._repo, self._revision, self._commit)

    def credentials(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._token}"} if self._token else {}

    def timeout(self) -> float:
        return max(super().timeout(), constants.HF_HUB_DOWNLOAD_TIMEOUT)

    def address(self, key: str) -> str:
        return f"{constants.ENDPOINT}/{self._repo}/resolve/{self._commit}/{quote(key)}"

    def version(self, headers: Mapping[str, str]) -> str:
        return self._commit

    def why_absent(self, key: str) -> str:
        if self._commit:
            return "the repository has no such file or folder (404); check the name and revision"
        return "no such repository or revision (404); check the name, or log in if it is private"

    # Downloading

    @asynccontextmanager
    async def get(self, key: str, span: range | None) -> AsyncIterator[Reply]:
        """A small file is asked for whole, which saves resolving its address first."""
        seen = self._stats.get(key)
        is_small = seen and seen.st_size <= HEAD_BYTES
        async with super().get(key, None if is_small else span) as reply:
            yield reply

    async def download_url(self, key: str) -> URL:
        """Resolve a file's address once, and without a range.

        Given a range, the hub may sign its redirect for that range alone. It also limits how many
        addresses are resolved, and not how much is then downloaded.
        """
        async with self._resolving[key]:
            if key not in self._redirects:
                try:
                    self._redirects[key] = await self._resolve(key, "HEAD")
                except StatusError as error:
                    if error.status not in (405, 501):  # a mirror that knows only GET
                        raise
                    self._redirects[key] = await self._resolve(key, "GET")
            return self._redirects[key]

    async def _resolve(self, key: str, method: str) -> URL:
        url = URL(self.address(key), encoded=True)
        for _ in range(MAX_REDIRECTS):
            async with self.send(method, url, accepted=(200, *REDIRECTS)) as response:
                if response.status == 200:
                    break
                url = redirect_target(response)
            if not self.is_own(url):
                break
        return url

    def remember_redirect(self, key: str, url: URL) -> None:
        """Only an address from `download_url` is known to serve every range."""

    # Listing

    def stat(self, key: str) -> RemoteStat | None:
        """The folder's listing tells each file's size, so no file is asked about by itself."""
        if key:
            self.folder(key.rpartition("/")[0])
        return self._stats.get(key)

    def folder(self, key: str) -> FolderContents | None:
        if constants.HF_HUB_OFFLINE:
            raise QtoolError("io", "HF_HUB_OFFLINE is set; unset it, or name a folder", self.root)
        if not self._commit:
            address = f"{self._api}/revision/{quote(self._revision, safe='')}"
            about = finish(self.get_json("", address)).document
            if not isinstance(about, dict) or not re.fullmatch(r"\w+", str(about.get("sha", ""))):
                raise QtoolError("io", "the hub did not name the revision's commit", self.root)
            self._commit = about["sha"]
        return super().folder(key)

    async def list_folder(self, key: str) -> FolderContents | None:
        contents = FolderContents()
        address = f"{self._api}/tree/{self._commit}/{quote(key, safe='')}".rstrip("/")
        while address:
            if not address.startswith(f"{constants.ENDPOINT}/"):
                raise QtoolError("io", "the hub's list of files goes on at another host", self.root)
            try:
                items, address = await self.get_json(key, address)
            except QtoolError as error:
                if error.code == "not_found" and not (contents.files or contents.folders):
                    break
                raise
            try:
                for item in items:
                    folder, _, name = item["path"].rpartition("/")
                    if folder == key and item["type"] == "file":
                        size = int(item["size"])
                        contents.files[name] = RemoteStat(size, self._commit, sha256=_sha256(item))
                    elif folder == key:
                        contents.folders.add(name)
            except (KeyError, TypeError, ValueError, AttributeError):
                raise QtoolError("io", "the hub's list of files is malformed", self.root) from None
        return contents if contents.files or contents.folders or not key else None


def _sha256(item: Mapping[str, Any]) -> str:
    """Large files have one. The hub masks it for those who may not download the file."""
    digest = str((item.get("lfs") or {}).get("oid", ""))
    return digest if re.fullmatch("[0-9a-f]{64}", digest) else ""
