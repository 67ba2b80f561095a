"""What llama.cpp does with a token, or a model, because of its name (see `llama-vocab.cpp`)."""

import re
from collections.abc import Collection

#: These stop a text in every llama.cpp from b9222 on.
_STOPS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<end_of_utterance>"),
    *("</s>", "<eos>", "<turn|>", "<|tool_response>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]"),
    "<\uff5cend▁of▁sentence\uff5c>",
)
#: These do so only in newer ones.
_NEWER_STOPS = ("<|eot|>", "[e~[", "<|ifm|im_end|>")
#: Tokens of fill-in-the-middle prompts. One of each group stops a text, and chance picks which.
_INFILL_STOPS = (
    ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    ("<|file_sep|>",),
)
INFILL_NAMES = frozenset(name for group in _INFILL_STOPS for name in group)
STOP_NAMES = frozenset((*_STOPS, *_NEWER_STOPS, *INFILL_NAMES))

#: Gemma 4's special tokens that llama.cpp's chat parser must find in the generated text.
GEMMA4_PARSED = frozenset(
    (
        *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
        *("<|tool_response>", "<tool_response|>", '<|"|>'),
    )
)

#: With this in `general.name`, every added token swallows the white space after it.
PHI3_NAME = re.compile("phi-?3", re.IGNORECASE)
#: These tokens are the exceptions.
PHI3_KEEPING_SPACES = frozenset(("<unk>", "<s>", "<|endoftext|>"))
#: Under such a name llama.cpp does not load a vocabulary that lacks one of these.
PHI3_NEEDED = PHI3_KEEPING_SPACES | {"</s>"}


def stops_by_name(present: Collection[str], surely: bool = False) -> set[str]:
    """Which of the names that are `present` may stop a text, or `surely` do so in every build."""
    found = {name for name in (_STOPS if surely else STOP_NAMES) if name in present}
    for group in _INFILL_STOPS:
        if len(candidates := [name for name in group if name in present]) == 1:
            found.update(candidates)
    return found - never_stopping(present)


def never_stopping(present: Collection[str]) -> set[str]:
    """The names that do not stop a text beside certain others, even if a key says so."""
    found = set()
    has_call = "<|call|>" in present or "<|calls|>" in present
    if has_call and ("<|return|>" in present or "<|flush|>" in present):
        found.add("<|end|>")  # in gpt-oss it ends a message, and not the turn
    if "<|tool_response>" in present:
        found.add("</s>")  # in Gemma 4 it is an HTML tag
    return found.intersection(present)
