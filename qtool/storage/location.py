"""Where a file or folder is: a `Path`, or a `Url` with the same few methods."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple, Protocol

from qtool.errors import QtoolError

_SCHEME = r"[a-zA-Z][a-zA-Z0-9+]+://"
#: `USER:PASSWORD@`, where the password may hold any character. A port or `::NAME` is no password.
_WEB_PASSWORD = r"[^/?#\[:]*:(?!:|\d*(?:[/?#]|::|$)).*@|[^/?#]*@"
_OTHER_PASSWORD = r"[^/:]*:(?!:).*@"


class RemoteStat(NamedTuple):
    """What a store said of a file when it was first asked."""

    st_size: int  # named as in `os.stat_result`
    version: str  # its ETag, generation or commit
    #: Whether it is stored with gzip as its content encoding. The size is that of the content.
    is_compressed: bool = False
    #: The digest that the store publishes, if it does.
    sha256: str = ""


class UrlStore(Protocol):
    """What a `Url` needs of its host, bucket or repository. `remote.store.Store` explains each."""

    root: str
    name: str

    def stat(self, key: str) -> RemoteStat | None: ...
    def is_folder(self, key: str) -> bool: ...
    def is_listed(self, key: str) -> bool: ...
    def names(self, key: str, pattern: str) -> list[str]: ...
    def absence(self, key: str) -> QtoolError: ...
    def open(self, key: str, seen: RemoteStat) -> IO[bytes]: ...


@dataclass(frozen=True)
class Url:
    """A name in a remote store. As text it has no credentials, so it cannot be opened from that.

    All that derive from one call of `locate` see each file as it was when first asked about.
    """

    store: UrlStore
    key: str  # from the store's root, with no slash at either end

    def __str__(self) -> str:
        return f"{self.store.root}/{self.key}" if self.key else self.store.root

    __repr__ = __str__

    def __lt__(self, other: "Url") -> bool:
        return self.key < other.key

    def __truediv__(self, name: str | PurePosixPath) -> "Url":
        parts = PurePosixPath(name).parts
        if ".." in parts or str(name).startswith("/"):
            raise QtoolError("outside_folder", f"'{name}' lies outside this folder", str(self))
        return Url(self.store, "/".join(filter(None, (self.key, *parts))))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2] or self.store.name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def stem(self) -> str:
        return self.name.removesuffix(self.suffix)

    @property
    def parent(self) -> "Url":
        return Url(self.store, self.key.rpartition("/")[0])

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def absolute(self) -> "Url":
        return self

    resolve = absolute

    def is_symlink(self) -> bool:
        return False

    def is_file(self) -> bool:
        return self.store.stat(self.key) is not None

    def is_dir(self) -> bool:
        return self.store.is_folder(self.key)

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def stat(self) -> RemoteStat:
        if seen := self.store.stat(self.key):
            return seen
        raise self.store.absence(self.key)

    def iterdir(self) -> Iterator["Url"]:
        return self.glob("*")

    def glob(self, pattern: str) -> Iterator["Url"]:
        first, _, rest = pattern.partition("/")
        for name in self.store.names(self.key, first):
            if not fnmatchcase(name, first):
                continue
            if not rest:
                yield self / name
            elif (self / name).is_dir():
                yield from (self / name).glob(rest)

    def open(self, mode: str = "rb") -> IO[bytes]:
        assert mode == "rb"
        return self.store.open(self.key, self.stat())

    def read_bytes(self) -> bytes:
        with self.open() as stream:
            return stream.read()


Location = Path | Url


def is_url(text: object) -> bool:
    return isinstance(text, Url) or (isinstance(text, str) and bool(re.match(_SCHEME, text)))


def shown(name: "str | os.PathLike[str] | Url") -> str:
    """What the user named, fit to print: a URL loses its password and query, and keeps `::NAME`."""
    text = str(name) if isinstance(name, Url) else os.fspath(name)
    if not is_url(text):
        return text
    scheme, _, rest = text.partition("://")
    # In the URLs of the hub and of buckets, `?` and `#` are part of a name, and there is no port.
    is_web = scheme.lower() not in ("hf", "s3", "gs")
    if password := re.match(_WEB_PASSWORD if is_web else _OTHER_PASSWORD, rest, re.DOTALL):
        rest = rest[password.end() :]
    url, tensor = split_url(f"{scheme}://{rest}")
    if is_web:
        url = re.split("[?#]", url)[0]
    return url if tensor is None else f"{url}::{tensor}"


def without_secrets(message: str, arguments: Sequence[str]) -> str:
    """A message that may quote any of a command's arguments, with their URLs as `shown`."""
    for argument in sorted(arguments, key=len, reverse=True):
        if scheme := re.search(_SCHEME, argument):  # also within `--option=URL`
            url = argument[scheme.start() :]
            for quoted in (url, repr(url)[1:-1]):
                message = message.replace(quoted, shown(url))
    return message


def split_url(text: str) -> tuple[str, str | None]:
    """`URL::NAME` as its two parts. An IPv6 address has colons of its own."""
    address = re.match(r"[^/]*//[^/]*?\[[0-9a-fA-F:.]*\]", text)
    cut = text.find("::", address.end() if address else 0)
    return (text, None) if cut < 0 else (text[:cut], text[cut + 2 :])


def relative(path: Location | str, folder: Location) -> str:
    """The name within a folder of a file, or of its label."""
    if isinstance(folder, Url):
        return str(path).removeprefix(f"{folder}/")
    return Path(str(path)).relative_to(folder).as_posix()


def walk(folder: Location) -> Iterator[tuple[Location, list[str], list[str]]]:
    """As `os.walk`: each folder, its folders, which the caller may prune, and its files."""
    if isinstance(folder, Path):
        yield from ((Path(root), folders, files) for root, folders, files in os.walk(folder))
        return
    paths = list(folder.iterdir())
    folders = [path.name for path in paths if path.is_dir()]
    yield folder, folders, [path.name for path in paths if not path.is_dir()]
    for name in folders:
        yield from walk(folder / name)
