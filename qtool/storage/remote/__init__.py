"""Files behind URLs. Nothing here is imported by a job that names only paths.

fsspec's back ends supply the connections, credentials and event loop. Their own `cat_file` is not
used, as it returns whatever a server sends for a range, of whichever version of the file.
"""

from qtool.errors import QtoolError
from qtool.extras import optional_package
from qtool.storage.location import Url, shown

#: By scheme, the module here whose `parse(text)` gives a `Url`.
SCHEMES = {"hf": "hub", "https": "web", "http": "web", "s3": "s3", "gs": "gcs"}
_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")


def parse(text: str) -> Url:
    scheme, _, rest = text.partition("://")
    if (scheme := scheme.lower()) not in SCHEMES:
        known = ", ".join(f"{name}://" for name in SCHEMES)
        raise QtoolError("usage", f"qtool knows no {scheme}:// URLs, only {known}", shown(text))
    is_link = SCHEMES[scheme] == "web" and rest.partition("/")[0].lower() in _HUB_HOSTS
    name = "hub" if is_link else SCHEMES[scheme]
    module = optional_package(f"{__name__}.{name}", "remote", "a URL")
    try:
        url: Url = module.parse(f"{scheme}://{rest}")
    except ValueError:  # so there is no telling which part of it is secret
        raise QtoolError("usage", f"a {scheme}:// URL has no valid host or bucket") from None
    return url
