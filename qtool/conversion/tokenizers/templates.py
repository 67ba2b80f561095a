"""What a chat template makes of a few plain conversations."""

import json
import re
import subprocess
import sys
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from qtool.conversion.tokenizers.description import TokenizerDescription
from qtool.jsontext import Json

#: For a machine so busy, or a system so limited, that the sandbox's own limits do not end it.
_SECONDS = 30
ANSWER, _FOLLOW_UP = "It is Paris.", "And of Spain?"
_SYSTEM = {"role": "system", "content": "Answer in one sentence."}
_QUESTION = {"role": "user", "content": "What is the capital of France?"}
_EXCHANGE = [_QUESTION, {"role": "assistant", "content": ANSWER}]
_LONGER = [*_EXCHANGE, {"role": "user", "content": _FOLLOW_UP}]
_CONVERSATIONS = ([_QUESTION], _EXCHANGE, _LONGER, [_SYSTEM, *_LONGER])


class Rendering(NamedTuple):
    #: One for each conversation; None where the template turns it down.
    texts: tuple[str | None, ...] = ()
    syntax_error: str | None = None

    @property
    def is_over_limits(self) -> bool:
        return not self.texts and not self.syntax_error

    def turn_endings(self) -> list[str]:
        """What comes after the assistant's answer, and before the user's next words."""
        answered = (text for text in self.texts if text and ANSWER in text)
        return [text.partition(ANSWER)[2].partition(_FOLLOW_UP)[0] for text in answered]


def variables_used(description: TokenizerDescription) -> dict[str, str]:
    """The special tokens that the usual template mentions. An empty one counts as absent."""
    mentioned = set(re.findall(r"\b\w+_token\b", description.templates["default"]))
    variables = description.template_variables.items()
    return {name: text for name, text in variables if name in mentioned and text}


def render(description: TokenizerDescription) -> Rendering:
    """The usual template's text for each conversation."""
    empty = {"bos_token": "", "eos_token": ""} if description.is_gguf else {}
    source = description.templates["default"]
    variables: Json = {name: text for name, text in empty.items() if name in source}
    variables |= {"tools": None, "documents": None, **variables_used(description)}
    contexts = [
        variables | {"messages": messages, "add_generation_prompt": messages[-1]["role"] == "user"}
        for messages in _CONVERSATIONS
    ]
    return _run_sandbox(json.dumps([source, contexts], sort_keys=True))


@lru_cache(maxsize=8)
def _run_sandbox(request: str) -> Rendering:
    command = [sys.executable, "-P", str(Path(__file__).with_name("sandbox.py"))]
    try:
        done = subprocess.run(
            command, input=request.encode(), capture_output=True, timeout=_SECONDS, check=True
        )
    except subprocess.SubprocessError:
        return Rendering()
    answer = json.loads(done.stdout)
    return Rendering(tuple(answer.get("texts", ())), answer.get("syntax_error"))
