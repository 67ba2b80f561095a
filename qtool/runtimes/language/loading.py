"""What `evaluate` and `calibrate` share: a language model ready to run, and a text for it."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from qtool.arrays import Cast
from qtool.arrays.filling import materialize
from qtool.arrays.pipeline import Advance
from qtool.arrays.prefetch import prefetch
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.side_input import open_file
from qtool.checkpoints.reading.source import PathName
from qtool.checkpoints.sources import Sources
from qtool.errors import QtoolError, blame, counted
from qtool.extras import optional_package
from qtool.kernels.operands import Data
from qtool.notes import Notes
from qtool.scheduler import progress
from qtool.schemes.tensor import Tensor

if TYPE_CHECKING:
    from qtool.runtimes.language.model import Model

WINDOW = 512
#: More characters than nearly any token has, so that one read of a text is usually enough.
_CHARACTERS_PER_TOKEN = 8


class Language:
    """A causal language model's folder, for the length of a `with` block."""

    def __init__(self, source: Checkpoint, device: str, threads: int, notes: Notes) -> None:
        for package in ("torch", "transformers"):
            optional_package(package, "models", "running a model")
        from qtool.runtimes.language import setup
        from qtool.runtimes.language.model import Context, Model

        self._threads, self._notes = threads, notes
        self._advance: Advance = None
        self._tokens_done = 0.0
        self._tensors = list(source.tensors.values())
        with ExitStack() as stack:
            usable = stack.enter_context(setup.session(device, threads))
            config = setup.config_of(source)
            self._context = Context(config, usable, self._read, self._count)
            self.model = Model(self._context, source.tensors, source.label)
            self.tokenizer = setup.tokenizer_of(source, config)
            self._bos = setup.added_bos(self.tokenizer)
            self._session = stack.pop_all()
        #: The most tokens that the model takes at once, if it says.
        self.longest: int | None = getattr(
            config.get_text_config(), "max_position_embeddings", None
        )

    def __enter__(self) -> "Language":
        return self

    def __exit__(self, *failure: Any) -> None:
        self._session.__exit__(*failure)

    def variant(self, tensors: dict[str, Tensor], label: str) -> "Model":
        """The same network on other weights."""
        self._tensors += tensors.values()
        return type(self.model)(self._context, tensors, label)

    def window(self, tokens: int) -> int:
        return min(WINDOW, tokens, self.longest if self.longest and self.longest > 0 else WINDOW)

    def _read(self, tensor: Tensor) -> Data:
        values = Cast(tensor.data, "float32", "inf", "")
        with blame(tensor.place):
            return materialize(values, self._threads)

    def _count(self, tokens: float) -> None:
        before, self._tokens_done = self._tokens_done, self._tokens_done + tokens
        if self._advance:
            self._advance(int(self._tokens_done) - int(before))

    @contextmanager
    def working(self, tokens: int) -> Iterator[None]:
        """Show the progress of so many tokens through a model.

        Weights are read again for each batch, so those at a URL are first copied to scratch space.
        """
        prefetch((tensor.data for tensor in self._tensors), keep=True)
        with progress.get()(tokens, False) as self._advance:
            yield

    def windows(self, text: "Text", tokens: int, length: int) -> Data:
        """The text's first `tokens`, as whole rows of `length`."""
        wanted, size = tokens // length * length, _CHARACTERS_PER_TOKEN * (tokens + 64)
        while True:
            start = text.start(size)
            found = self.tokenizer.encode(start, add_special_tokens=False)
            # The last tokens of a text that is cut off may not be the whole text's.
            if len(start) < size or len(found) > wanted + 32:
                break
            size *= 4
        found = ([] if self._bos is None else [self._bos]) + found
        has = f"the text has {counted(len(found), 'token')}"
        if len(found) < length:
            message = f"{has}, too short for one window of {length:,}; give a longer one"
            raise QtoolError("short_text", f"{message}, or fewer --tokens", text.label)
        rows = min(wanted, len(found)) // length
        if len(found) < wanted:
            used = f"{rows * length:,} are used in place of {wanted:,}"
            self._notes.add("short_text", "warning", f"{text.label}: {has}, so {used}")
        windows = np.array(found[: rows * length], np.int64).reshape(rows, length)
        if self._bos is not None:
            windows[:, 0] = self._bos
        if windows.max() >= self.model.vocabulary:
            message = f"the tokenizer gives token {windows.max()}, and the model has only"
            raise QtoolError("damaged", f"{message} {self.model.vocabulary}", self.model.label)
        return windows


class Text:
    """A file of UTF-8, of which only the start may be needed. Line ends all become `\\n`."""

    def __init__(self, sources: Sources, path: PathName) -> None:
        self._file = open_file(sources, path, "--text", lambda head: b"\0" not in head)
        self.label = self._file.label
        if not self.start(4096):
            raise QtoolError("short_text", "the text is empty", self.label)

    def start(self, characters: int) -> str:
        data = self._file.read(0, 4 * characters + (1 << 14))
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        try:
            text = io.TextIOWrapper(io.BytesIO(data), encoding).read(characters)
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise QtoolError("usage", "this is not text in UTF-8; convert it first", self.label)
        return text
