"""Where Google Cloud Storage is, and the credentials for it.

google-auth is used directly, because gcsfs adds telemetry: it asks the machine's metadata server
which platform this is, even when it is told to use an emulator.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import google.auth
from google.auth.exceptions import DefaultCredentialsError, TransportError
from google.auth.transport.requests import Request

from qtool.errors import QtoolError

ADVICE = (
    "log in with `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"
)
_SCOPE = "https://www.googleapis.com/auth/devstorage.read_write"
_KEY_FILE = "GOOGLE_APPLICATION_CREDENTIALS"


class GoogleLogin:
    """An emulator is sent no credentials, and none are looked for, so nothing else is contacted."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._credentials: Any = None
        self._lock = threading.Lock()
        emulator = os.environ.get("STORAGE_EMULATOR_HOST", "").rstrip("/")
        if emulator not in ("", "default"):
            self.endpoint = emulator if "://" in emulator else f"http://{emulator}"
            return
        domain = os.environ.get("GOOGLE_CLOUD_UNIVERSE_DOMAIN") or "googleapis.com"
        self.endpoint = f"https://storage.{domain}"
        with self._translating_errors():
            self._credentials = _default_credentials(os.getpid(), os.environ.get(_KEY_FILE))

    def headers(self) -> dict[str, str]:
        """What authorizes a request. A token that has expired is renewed first."""
        headers: dict[str, str] = {}
        if self._credentials is not None:
            with self._lock, self._translating_errors():
                if not self._credentials.valid:
                    self._credentials.refresh(Request())
                self._credentials.apply(headers)
        return headers

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """google-auth raises errors of many classes, whose text may quote a secret."""
        try:
            yield
        except Exception as error:
            advice = "Google cannot be reached" if isinstance(error, TransportError) else ADVICE
            message = f"the credentials did not work ({type(error).__name__}); {advice}"
            raise QtoolError("io", message, self._label) from None


@cache
def _default_credentials(process_id: int, key_file: str | None) -> Any:
    """None if the user has none, since a public bucket needs none. The arguments key the cache."""
    try:
        return google.auth.default(scopes=[_SCOPE])[0]
    except DefaultCredentialsError:
        if key_file:  # it was named, so going on without it would hide the mistake
            raise
        return None
