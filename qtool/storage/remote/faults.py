"""Which failures of a request are tried again, for how long, and what the user is told of the rest.

No text of a library's or a server's reaches a message, since it may quote a signed URL.
"""

import asyncio
import os
import ssl
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import TypeVar

import aiohttp

from qtool.errors import QtoolError

T = TypeVar("T")

ATTEMPTS = 6
SILENCES = 3  # of those attempts, how many may time out
FIRST_PAUSE = 0.25  # it doubles each time
LONGEST_WAIT = 120  # for all of a request's `Retry-After`s together
_PASSING = (408, 429, 500, 502, 503, 504)


def timeout() -> float:
    """The seconds of silence after which an attempt is given up."""
    text = os.environ.get("QTOOL_TIMEOUT") or "15"
    with suppress(ValueError):
        if 0 < float(text) < 1e6:
            return float(text)
    raise QtoolError("usage", f"QTOOL_TIMEOUT must be a number of seconds, not '{text}'")


class Passing(Exception):
    """A fault that another attempt may not meet. Its text is ours, so it can be shown."""


class Status(Exception):
    """An answer other than success. `word` is a service's short name for the reason."""

    def __init__(self, number: int, headers: Mapping[str, str], word: str = "") -> None:
        self.number = number
        self.word = word if word.isalnum() and len(word) < 40 else ""
        self.wait = _seconds(headers.get("retry-after", ""))

    def __str__(self) -> str:
        phrase = next((status.phrase for status in HTTPStatus if status == self.number), "")
        return f"the server answered {self.number} {self.word or phrase}".rstrip()


def _seconds(text: str) -> float:
    with suppress(ValueError):
        return (
            int(text) if text.isdigit() else parsedate_to_datetime(text).timestamp() - time.time()
        )
    return 0


async def retrying(attempt: Callable[[], Awaitable[T]], label: str) -> T:
    """The result of the first attempt that succeeds. A `Status` that will not pass is raised."""
    tries = silences = 0
    waited = 0.0
    while True:
        pause = FIRST_PAUSE * 2**tries
        try:
            return await attempt()
        except Status as status:
            if status.number not in _PASSING:
                raise
            reason, pause, waited = str(status), max(pause, status.wait), waited + status.wait
            if waited > LONGEST_WAIT:
                message = f"{reason} and asks for a wait of {status.wait:.0f} s; try again then"
                raise QtoolError("io", message, label) from None
        except Passing as fault:
            reason = str(fault)
        except TimeoutError:
            reason, silences = "the server did not answer in time (see QTOOL_TIMEOUT)", silences + 1
        except ssl.SSLCertVerificationError:
            message = "its certificate is not trusted; name a bundle that has it in SSL_CERT_FILE"
            raise QtoolError("io", message, label) from None
        except aiohttp.ClientConnectorError:
            reason = "the server cannot be reached"
        except (aiohttp.ClientError, OSError) as error:
            reason = f"the connection failed ({type(error).__name__})"
        tries += 1
        if tries == ATTEMPTS or silences == SILENCES:
            raise QtoolError("io", f"{reason}; gave up after {tries} attempts", label)
        await asyncio.sleep(pause)
