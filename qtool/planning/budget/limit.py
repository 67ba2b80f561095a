"""The budget that the user set."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from qtool.checkpoints.writing.destination import parse_size
from qtool.errors import QtoolError
from qtool.schemes.types import type_name

#: More than any output takes for a value, even with a scale and a zero point for each.
_AMPLE_BITS = 1 << 20


class Limit(NamedTuple):
    """Only one of the three limits is set."""

    nbytes: int | None  # of the files, headers too
    bits: float | None  # per value, as `inspect` counts them
    kl: float | None  # predicted, in nats
    types: tuple[str, ...]  # to choose from; none for the layout's own

    @classmethod
    def parse(
        cls,
        max_size: int | str | None,
        max_bits: float | None,
        max_kl: float | None,
        choose_from: str | Iterable[str] | None,
        others: Mapping[str, object],
    ) -> "Limit | None":
        """`others` are the other options, with None for any that was not given."""
        limits = {"--max-size": max_size, "--max-bits": max_bits, "--max-kl": max_kl}
        given = [flag for flag, value in limits.items() if value is not None]
        if not given:
            if choose_from is not None:
                raise QtoolError("usage", "--choose-from needs --max-size, --max-bits or --max-kl")
            return None
        if len(given) > 1:
            raise QtoolError("usage", f"{' and '.join(given)} cannot be combined")
        if fixed := [
            key for key in ("type", "like", "scale", "pure") if others.get(key) is not None
        ]:
            advice = "narrow its choice with --choose-from, or pin tensors with --rules"
            raise QtoolError("usage", f"a budget chooses the types, so omit --{fixed[0]}; {advice}")
        value = limits[given[0]]
        if max_size is None and not (isinstance(value, int | float) and 0 < value < math.inf):
            raise QtoolError("usage", f"{given[0]} takes a number above 0, not {value!r:.60}")
        names = choose_from.split(",") if isinstance(choose_from, str) else choose_from or ()
        types = tuple(dict.fromkeys(type_name(name, option="--choose-from") for name in names))
        nbytes = None if max_size is None else parse_size(max_size, "--max-size")
        return cls(nbytes=nbytes, bits=max_bits, kl=max_kl, types=types)

    def allowed(self, values: int) -> int:
        """The most bytes that a model of so many values may take."""
        return self.nbytes or math.floor(min(self.bits or 0, _AMPLE_BITS) * values / 8)

    @property
    def counts_headers(self) -> bool:
        return self.nbytes is not None

    def refusal(self, least: int, fixed: int, values: int) -> QtoolError:
        """`fixed` of the `least` bytes are in tensors for which there is no choice."""
        if self.nbytes:
            asked = f"--max-size of {self.nbytes:,} bytes"
            advice = f"--max-size {least} ({least / 1e6:,.1f} MB)"
        else:
            asked = f"--max-bits {self.bits:g}"
            advice = f"--max-bits {math.ceil(800 * least / values) / 100:g}"
        message = f"{asked} cannot be met; the least that can is {advice}"
        if 10 * fixed > least:
            message += f", of which {fixed / least:.0%} is in tensors that have no other choice"
        return QtoolError("budget", message)

    def kl_refusal(self, least: float) -> QtoolError:
        step = 10 ** (math.floor(math.log10(least)) - 2)
        advice = f"--max-kl {(least // step + 1) * step:.3g}"
        message = f"--max-kl {self.kl:g} cannot be met; the least that can is {advice}"
        return QtoolError("budget", message)
