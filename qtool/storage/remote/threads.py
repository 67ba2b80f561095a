"""Threads for calls that wait on the network."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

Value = TypeVar("Value")
_Inbox = SimpleQueue[tuple[Callable[[], Any], Future[Any]]]


class Threads:
    """As many threads as there are calls under way.

    Unlike those of a `ThreadPoolExecutor`, they do not hold up the program's exit when a server is
    silent.
    """

    def __init__(self) -> None:
        self._idle: list[_Inbox] = []

    def submit(self, function: Callable[..., Value], *arguments: Any) -> Future[Value]:
        """Start the call, which cannot be cancelled. Only one thread may use this method."""
        if self._idle:
            inbox = self._idle.pop()
        else:
            inbox = SimpleQueue()
            threading.Thread(target=self._serve, args=[inbox], daemon=True).start()
        future: Future[Value] = Future()
        future.set_running_or_notify_cancel()
        inbox.put((partial(function, *arguments), future))
        return future

    def _serve(self, inbox: _Inbox) -> None:
        while True:
            self._run(*inbox.get())
            self._idle.append(inbox)

    @staticmethod
    def _run(call: Callable[[], Value], future: Future[Value]) -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
