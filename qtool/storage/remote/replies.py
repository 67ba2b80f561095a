"""What a server's answer to a request for a file says, whichever client received it."""

import re
import zlib
from collections.abc import AsyncIterator, Mapping
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from qtool.errors import QtoolError
from qtool.storage.remote.faults import TransientFault

_GZIP_FORMAT = 16 + zlib.MAX_WBITS
_DECOMPRESSED_AT_ONCE = 1 << 20

Body = AsyncIterator[bytes | memoryview]


class Reply(NamedTuple):
    """A successful answer to a request for a file, or for a range of one."""

    body: Body
    start: int  # the offset in the file at which the body begins
    size: int | None  # of the whole file, if the server tells
    version: str
    is_range: bool
    #: Whether the file is stored compressed. Sizes and ranges then count the compressed bytes,
    #: so its content can only be read from the start.
    is_compressed: bool
    #: The seconds since the file was written, by the server's clock; 0 if it does not tell.
    age: float


def range_header(span: range) -> str:
    return f"bytes={span.start}-{span.stop - 1}"


def parse_reply(headers: Mapping[str, str], body: Body, version: str) -> Reply:
    """The names of the headers must be found in lower case."""
    start, size = 0, None
    if is_range := "content-range" in headers:
        span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", headers["content-range"].strip())
        if not span:
            message = "the server does not say how long the file is; download it first"
            raise QtoolError("io", message)
        start, size = int(span[1]), int(span[2])
    elif headers.get("content-length", "").isdigit():
        size = int(headers["content-length"])
    # `aws-chunked` tells how an object was uploaded, and some servers repeat it.
    encodings = set(re.findall(r"[\w-]+", headers.get("content-encoding", "").lower()))
    if is_encoded := bool(encodings := encodings - {"identity", "aws-chunked", "utf-8"}):
        if not encodings <= {"gzip", "x-gzip"}:
            message = "the server sends the file in an encoding other than gzip; download it first"
            raise QtoolError("io", message)
        body = _decompressed(body)
    # Google Cloud Storage decompresses such a file itself, and ignores the range.
    is_compressed = is_encoded or headers.get("x-goog-stored-content-encoding") == "gzip"
    return Reply(
        body=body,
        start=start,
        size=None if is_compressed else size,
        version=version,
        is_range=is_range,
        is_compressed=is_compressed,
        age=_age(headers),
    )


def _age(headers: Mapping[str, str]) -> float:
    try:
        now, written = (parsedate_to_datetime(headers[name]) for name in ("date", "last-modified"))
        return max(0, (now - written).total_seconds())
    except (KeyError, TypeError, ValueError):
        return 0


async def _decompressed(body: Body) -> Body:
    """The content of a gzip stream of one or more members, in pieces of bounded size."""
    member = zlib.decompressobj(_GZIP_FORMAT)
    try:
        async for data in body:
            while data:
                if member.eof:
                    member = zlib.decompressobj(_GZIP_FORMAT)
                yield member.decompress(data, _DECOMPRESSED_AT_ONCE)
                data = member.unused_data if member.eof else member.unconsumed_tail
    except zlib.error:
        raise TransientFault("the file is marked as gzip-encoded, and does not decode") from None
    if not member.eof:
        raise TransientFault("the gzip-encoded file is cut off")
