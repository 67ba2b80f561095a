"""The text that comes with qtool, for calibrating a model that is given none and writes none.

It is model-written: short passages of prose, code, mathematics and chat, mostly in English, in an
order that makes any part of it varied. A line `%%` ends a passage. In a conversation, a line such
as `@user` starts each turn.
"""

import re
from importlib.resources import files
from typing import Any

from qtool.runtimes.text import Text

_TURN = re.compile(r"^@(system|user|assistant)\n", re.MULTILINE)

Conversation = list[dict[str, str]]


def bundled_text(tokenizer: Any) -> Text:
    """With its conversations in the model's chat template, if it has one."""
    parts = []
    for passage in _passages():
        if turns := _turns(passage):
            plain = "\n".join(f"{turn['role'].title()}: {turn['content']}" for turn in turns)
            passage = in_chat_template(tokenizer, turns) or plain
        parts.append(passage)
    return Text("the text that comes with qtool", "\n\n".join(parts))


def chat_openings(tokenizer: Any) -> list[str]:
    """Each conversation up to the start of its first answer. Without a template there are none."""
    openings = []
    for turns in filter(None, map(_turns, _passages())):
        first_answer = [turn["role"] for turn in turns].index("assistant")
        openings.append(in_chat_template(tokenizer, turns[:first_answer]))
    return [opening for opening in openings if opening]


def in_chat_template(tokenizer: Any, turns: Conversation) -> str:
    """Empty if there is no template, or if it refuses. transformers renders it in a sandbox."""
    wants_answer = turns[-1]["role"] == "user"
    try:
        text = tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=wants_answer
        )
    except Exception:  # each template refuses in its own way
        return ""
    return str(text)


def _passages() -> list[str]:
    text = (files("qtool.runtimes.tasks") / "bundled_text.txt").read_text(encoding="utf-8")
    return text.strip().split("\n%%\n")


def _turns(passage: str) -> Conversation:
    """None for a passage that is no conversation."""
    _, *parts = _TURN.split(passage)
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": role, "content": content.strip()} for role, content in pairs]
