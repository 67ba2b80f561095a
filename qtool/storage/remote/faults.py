"""Which failures of a request are tried again, for how long, and what the user is told of the rest.

No text of a library's or a server's reaches a message, since it may quote a signed URL.
"""

import asyncio
import os
import re
import ssl
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import TypeVar

from qtool.errors import QtoolError

Value = TypeVar("Value")

ATTEMPTS = 6
SILENCES = 3  # of those attempts, how many may time out
FIRST_PAUSE = 0.25  # it doubles each time
#: The seconds for which a server may put one request off. The hub's limits last for 300.
LONGEST_WAIT = 330
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


def timeout() -> float:
    """The seconds of silence after which an attempt is given up."""
    text = os.environ.get("QTOOL_TIMEOUT") or "15"
    with suppress(ValueError):
        if 0 < float(text) < 1e6:
            return float(text)
    raise QtoolError("usage", f"QTOOL_TIMEOUT must be a number of seconds, not '{text}'")


class TransientFault(Exception):
    """A fault that another attempt may not meet. Its text is ours, so it can be shown."""


class StatusError(Exception):
    """An answer other than success. `reason` is a service's short name for it, if it has one."""

    def __init__(self, status: int, headers: Mapping[str, str], reason: str = "") -> None:
        self.status = status
        self.reason = reason if reason.isalnum() and len(reason) < 40 else ""
        #: The seconds that the server asks to be left alone.
        self.wait = _retry_after(headers.get("retry-after", ""))
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            self.wait = max(self.wait, _rate_limit_reset(headers.get("ratelimit", "")))

    def __str__(self) -> str:
        phrase = next((status.phrase for status in HTTPStatus if status == self.status), "")
        return f"the server answered {self.status} {self.reason or phrase}".rstrip()


class RequestRefused(QtoolError):
    """A `StatusError` that trying again will not mend, explained for the user."""

    status = 0


def _retry_after(text: str) -> float:
    with suppress(ValueError):
        if text.isdigit():
            return int(text)
        return parsedate_to_datetime(text).timestamp() - time.time()
    return 0


def _rate_limit_reset(text: str) -> int:
    """The seconds until each quota that is used up is renewed.

    The header lists quotas as `"resolvers";r=0;t=55`, with the requests remaining and the time.
    """
    quotas = [dict(re.findall(r"\b([rt])\s*=\s*(\d{1,9})", quota)) for quota in text.split(",")]
    used_up = [quota for quota in quotas if quota.get("r") == "0"] or quotas
    return max(int(quota.get("t", 0)) for quota in used_up)


async def retrying(attempt: Callable[[], Awaitable[Value]], label: str) -> Value:
    """The result of the first attempt that succeeds. A lasting `StatusError` is raised as it is."""
    attempts = silences = 0
    waited = 0.0
    while True:
        pause = FIRST_PAUSE * 2**attempts
        try:
            return await attempt()
        except StatusError as error:
            if error.status not in _TRANSIENT_STATUSES:
                raise
            reason = str(error)
            pause = max(pause, error.wait)
            waited += error.wait
            if waited > LONGEST_WAIT:
                message = f"{reason} and asks for a wait of {error.wait:.0f} s; try again then"
                raise QtoolError("io", message, label) from None
        except TransientFault as fault:
            reason = str(fault)
        except TimeoutError:
            reason = "the server did not answer in time (see QTOOL_TIMEOUT)"
            silences += 1
        except ssl.SSLCertVerificationError:
            message = "its certificate is not trusted; name a bundle that has it in SSL_CERT_FILE"
            raise QtoolError("io", message, label) from None
        except OSError as error:
            reason = f"the connection failed ({type(error).__name__})"
        attempts += 1
        if attempts == ATTEMPTS or silences == SILENCES:
            raise QtoolError("io", f"{reason}; gave up after {attempts} attempts", label)
        await asyncio.sleep(pause)
