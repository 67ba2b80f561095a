"""`hf://`, and links to huggingface.co. A revision is resolved once, to its commit."""

import re
from collections.abc import Mapping
from urllib.parse import quote, unquote, urlsplit

from huggingface_hub import constants, get_token

from qtool.errors import QtoolError
from qtool.storage.location import Entry, Url, shown
from qtool.storage.remote.store import Children, finish
from qtool.storage.remote.web import Web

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


class Repository(Web):
    is_immutable = True
    login = (
        "the repository is gated, private or misspelt: accept its terms on its page if it has any, "
        "and log in with `hf auth login` or set HF_TOKEN"
    )

    def __init__(self, repo: str, revision: str, commit: str = "") -> None:
        at = "" if revision == "main" else f"@{quote(revision, safe='')}"
        super().__init__(f"hf://{repo}{at}")
        self.name = repo.rpartition("/")[2]
        self._repo, self._revision, self._commit = repo, revision, commit
        is_model = not repo.startswith(("datasets/", "spaces/"))
        self._api = f"{constants.ENDPOINT}/api/{'models/' * is_model}{repo}"
        token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def __reduce__(self) -> tuple[object, ...]:
        return Repository, (self._repo, self._revision, self._commit)

    def credentials(self) -> dict[str, str]:
        return self._headers

    def patience(self) -> float:
        return max(super().patience(), constants.HF_HUB_DOWNLOAD_TIMEOUT)

    def address(self, key: str) -> str:
        return f"{constants.ENDPOINT}/{self._repo}/resolve/{self._commit}/{quote(key)}"

    def version(self, headers: Mapping[str, str]) -> str:
        return self._commit

    def why_absent(self, key: str) -> str:
        if self._commit:
            return "the repository has no such file or folder (404); check the name and revision"
        return "no such repository or revision (404); check the name, or log in if it is private"

    def entry(self, key: str) -> Entry | None:
        """Listing gives each file's size, and is not rationed as downloads are."""
        if key:
            self.folder(key.rpartition("/")[0])
        return self._entries.get(key)

    def folder(self, key: str) -> Children | None:
        if constants.HF_HUB_OFFLINE:
            raise QtoolError("io", "HF_HUB_OFFLINE is set; unset it, or name a folder", self.root)
        if not self._commit:
            address = f"{self._api}/revision/{quote(self._revision, safe='')}"
            about = finish(self.json("", address))[0]
            if not isinstance(about, dict) or not re.fullmatch(r"\w+", str(about.get("sha", ""))):
                raise QtoolError("io", "the hub did not name the revision's commit", self.root)
            self._commit = about["sha"]
        return super().folder(key)

    async def children(self, key: str) -> Children | None:
        found: Children = {}, set()
        address = f"{self._api}/tree/{self._commit}/{quote(key, safe='')}".rstrip("/")
        try:
            while address.startswith(f"{constants.ENDPOINT}/"):
                page, address = await self.json(key, address)
                for item in page:
                    folder, _, name = item["path"].rpartition("/")
                    if folder == key and item["type"] == "file":
                        found[0][name] = Entry(int(item["size"]), self._commit)
                    elif folder == key:
                        found[1].add(name)
        except QtoolError as error:
            if error.code != "not_found":
                raise
        except (KeyError, TypeError, ValueError, AttributeError):
            raise QtoolError("io", "the hub's list of files is malformed", self.root) from None
        if address.startswith("http") and not address.startswith(f"{constants.ENDPOINT}/"):
            raise QtoolError("io", "the hub's list of files goes on at another host", self.root)
        return found if any(found) or not key else None
