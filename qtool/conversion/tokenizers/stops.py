"""Which of a model's stop tokens go into GGUF's three keys for them."""

import numpy as np
from numpy.typing import NDArray

from qtool.conversion.tokenizers.description import UNUSED, TokenizerDescription
from qtool.conversion.tokenizers.keys import STOP_KEYS
from qtool.errors import Finding


def stop_keys(
    source: TokenizerDescription, types: NDArray[np.int32], *, eos: int | None
) -> tuple[dict[str, int], list[Finding]]:
    """The keys go first to the tokens that llama.cpp does not know by name.

    `types` has the GGUF type of each row's token, and `eos` is the tokenizer's own stop token.
    """
    rows, findings = len(types), []
    for number in source.stops:
        if number >= rows:
            message = f"the stop token {source.named(number)} is beyond the embedding's rows"
            findings.append(Finding("stop_tokens", "note", f"{message}, so it is left out"))
    stops = [number for number in source.stops if number < rows]
    if not stops:
        stops = _harmless_stops(source, types)[:1]
        findings.append(_no_stop_token(has_stand_in=bool(stops)))

    by_name = source.stops_by_name(surely=True)
    unknown = [number for number in stops if number not in by_name]
    # A template's `eos_token` is the first key's, so that stays the tokenizer's if it can.
    first = [eos] if eos is not None and eos in stops else stops[:1]
    if len(unknown) >= len(STOP_KEYS) and first[0] in by_name:
        first = []
    keyed = list(dict.fromkeys(first + unknown))
    keys = dict(zip(STOP_KEYS, keyed, strict=False))
    # The last key is the one with no other use: llama.cpp ends an interrupted turn with EOT.
    free = reversed(STOP_KEYS[len(keyed) :])
    keys.update(zip(free, (number for number in stops if number not in keyed), strict=False))
    return keys, findings


def _harmless_stops(source: TokenizerDescription, types: NDArray[np.int32]) -> list[int]:
    """Without a key llama.cpp would stop at token 11, which is mostly a comma."""
    by_name = [number for number in sorted(source.stops_by_name()) if number < len(types)]
    unused: list[int] = np.flatnonzero(types == UNUSED).tolist()
    return by_name + unused


def _no_stop_token(*, has_stand_in: bool) -> Finding:
    message = "the model's files name no stop token (eos_token_id)"
    if has_stand_in:
        return Finding("stop_tokens", "note", f"{message}, so only special tokens stop the file")
    message += ", and llama.cpp would stop at an ordinary one; name one in config.json"
    return Finding("stop_tokens", "error", message)
