"""From what the user named to a location, and from that to a file that can be read.

The modules of `remote` are imported only here and only for a URL, since they load slowly.
"""

import os
from pathlib import Path

from qtool.errors import QtoolError
from qtool.extras import optional_package
from qtool.storage.datafile import DataFile, LocalFile
from qtool.storage.location import Location, Url, is_url, shown

#: By scheme, the module of `remote` whose `parse(text)` gives a `Url`.
SCHEMES = {"hf": "hub", "https": "site", "http": "site", "s3": "s3", "gs": "gcs"}
_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")


def locate(name: "str | os.PathLike[str] | Url") -> Location:
    """The path or URL that the user named.

    A name found inside a file must never come here, or the file could lead anywhere. Join such a
    name to its folder with `/`.
    """
    if isinstance(name, Url):
        return name
    return _parse_url(str(name)) if is_url(name) else Path(name)


def open_data_file(path: Location) -> DataFile:
    if isinstance(path, Path):
        return LocalFile(path)
    from qtool.storage.remote.file import RemoteFile

    return RemoteFile(path, path.stat())


def _parse_url(text: str) -> Url:
    scheme, _, rest = text.partition("://")
    if (scheme := scheme.lower()) not in SCHEMES:
        known = ", ".join(f"{name}://" for name in SCHEMES)
        raise QtoolError("usage", f"qtool knows no {scheme}:// URLs, only {known}", shown(text))
    is_hub_link = SCHEMES[scheme] == "site" and rest.partition("/")[0].lower() in _HUB_HOSTS
    name = "hub" if is_hub_link else SCHEMES[scheme]
    module = optional_package(f"qtool.storage.remote.{name}", "remote", "a URL")
    try:
        url: Url = module.parse(f"{scheme}://{rest}")
    except ValueError:  # The URL is not quoted, as there is no telling which part of it is secret.
        message = f"a {scheme}:// URL has no valid host or bucket"
        if "@" in rest and name == "site":
            message += "; in a password, write /, ? and # as %2F, %3F and %23"
        elif "@" in rest:
            message += "; credentials go in the environment, and not in the URL"
        raise QtoolError("usage", message) from None
    return url
