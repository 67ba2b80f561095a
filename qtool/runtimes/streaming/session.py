"""The state of torch for the length of one command: its device, threads, warnings and progress."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers

from qtool.arrays.pipeline import Advance
from qtool.errors import QtoolError
from qtool.scheduler import progress


class TorchSession:
    """What all the networks of one command share."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self.device = device
        self.threads = threads
        self._advance: Advance = None
        self._tokens_done = 0.0

    @contextmanager
    def showing_progress(self, tokens: int) -> Iterator[None]:
        """A progress bar for this many tokens through a network."""
        with progress.get()(tokens, False) as self._advance:
            yield
        self._advance = None

    def advance(self, tokens: float) -> None:
        """Count work that is done. One layer's work is a fraction of a token's."""
        before, self._tokens_done = self._tokens_done, self._tokens_done + tokens
        if self._advance:
            self._advance(int(self._tokens_done) - int(before))


@contextmanager
def torch_session(device: str, threads: int) -> Iterator[TorchSession]:
    """Set torch and transformers up for one command, and leave them as they were."""
    session = TorchSession(_usable_device(device), threads)
    old_threads, old_verbosity = torch.get_num_threads(), transformers.logging.get_verbosity()
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield session
    except torch.OutOfMemoryError as error:
        raise QtoolError("memory", f"{device} is out of memory; try --device cpu") from error
    finally:
        torch.set_num_threads(old_threads)
        transformers.logging.set_verbosity(old_verbosity)


def _usable_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except Exception as error:  # each back end has its own way to say that it is absent
        message = f"--device '{name}' cannot be used ({_gist(error)}); try cpu, cuda or cuda:N"
        raise QtoolError("usage", message) from None
    return device


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 takes half the memory and time, except on processors that must emulate it."""
    abilities = torch.cpu.get_capabilities()
    fast = device.type != "cpu" or any(has for name, has in abilities.items() if "bf16" in name)
    return torch.bfloat16 if fast else torch.float32


@contextmanager
def translating_errors(action: str, place: str) -> Iterator[None]:
    """Make a QtoolError of any exception: transformers has no one kind for a bad model."""
    try:
        yield
    except (QtoolError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        message = f"transformers cannot {action}: {_gist(error)}"
        raise QtoolError("unsupported", message, place) from error


def _gist(error: Exception) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__
