"""Small tokenizers of each family's kind, saved as that family publishes them.

They are made in plain Python, so the default tests can use them. Their merges cross the places
where pre-tokenizers cut, so a wrong pre-tokenizer gives wrong token ids.
"""

import base64
import copy
import json
import re
import struct
from collections import Counter
from functools import cache
from itertools import pairwise
from typing import NamedTuple

#: A model-written text, from which the tokens are learnt.
TEXT = """The tide came in, and then the tide went out. "It's late," they'll say; THEY'LL say it's
the weather, and we've 1234567 reasons (or 12345, or 2024) to think they're right!!

    def getValue(self, theItem):
        return self.theItem[12] + 3.14159  # https://example.org/the/thing...

        if (x) {
            return `a`;
        }
In the naïve café the other thing is that 你好，世界 and こんにちは and привет мир are greetings.
One, two, three, four: there is nothing in the world that the reader has not seen then or since.
"""  # noqa: RUF001
#: Text on which tokenizers go wrong. It is in NFC, and has no space at either end.
AWKWARD = (
    "Hello  world's   end,\tthey'LL say THEY'LL\n\n\n  1234567 + 6.7e-8 = ½?!!\r\n naïve café "
    "你好，世界 こんにちは привет 🦙 getValue(theItem)...\n\n"  # noqa: RUF001
    "    if (x) {\n        return `a`;\n    }\nhttps://example.org/the/thing  then"
)

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTES = [chr(b if b in _PRINTABLE else 256 + _OTHERS.index(b)) for b in range(256)]

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2 = LLAMA3.replace("{1,3}", "")
QWEN35 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = GPT4O.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "").replace("{1,3}", "")
DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
NFC = {"type": "NFC"}
DIGITS = {"type": "Digits", "individual_digits": True}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
SPACES_TO_MARKS = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def sequence(*steps):
    return {"type": "Sequence", "pretokenizers": list(steps)}


def split_by(*patterns, behavior="Isolated"):
    """A byte-level pre-tokenizer that cuts by regular expressions."""
    split = {"type": "Split", "behavior": behavior, "invert": behavior == "Removed"}
    steps = [split | {"pattern": {"Regex": pattern}} for pattern in patterns]
    return sequence(*steps, BYTE_LEVEL | {"use_regex": False})


def metaspace(scheme, split=False):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def added(number, content, special=True, **flags):
    unset = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": number, "content": content, "special": special} | unset | flags


def around(before, after, numbers):
    """A post-processor that puts these tokens around a text."""

    def template(name, type):
        def special(texts):
            return [{"SpecialToken": {"id": text, "type_id": type}} for text in texts]

        return [*special(before), {"Sequence": {"id": name, "type_id": type}}, *special(after)]

    return {
        "type": "TemplateProcessing",
        "single": template("A", 0),
        "pair": template("A", 0) + template("B", 1),
        "special_tokens": {
            text: {"id": text, "ids": [numbers[text]], "tokens": [text]}
            for text in (*before, *after)
        },
    }


class Kind(NamedTuple):
    model: str  # "bytes", "llama", "gemma", "wordpiece" or "unigram"
    roles: dict  # as in tokenizer_config.json, without "_token"
    turn: tuple = ()  # the tokens that open and close a turn of a chat
    pre_tokenizer: dict | None = None
    normalizer: dict | None = None
    ignore_merges: bool = False
    adds: tuple = ()  # the roles of the tokens that go before and after a text
    tokenizer_class: str = "PreTrainedTokenizerFast"
    more: tuple = ()  # further special tokens
    more_stops: tuple = ()


def _bytes(pre_tokenizer, bos="<|endoftext|>", eos="<|im_end|>", pad="<|endoftext|>", **more):
    roles = {"bos": bos, "eos": eos, "pad": pad}
    return Kind("bytes", roles, more.pop("turn", ("<|im_start|>", eos)), pre_tokenizer, **more)


_LLAMA = {"unk": "<unk>", "bos": "<s>", "eos": "</s>", "pad": "<unk>"}
_GEMMA = {"pad": "<pad>", "eos": "<eos>", "bos": "<bos>", "unk": "<unk>", "mask": "<mask>"}
_BERT = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
_ROBERTA = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>", "mask": "<mask>"}
_ROBERTA |= {"cls": "<s>", "sep": "</s>"}
_WHOLE_WITH_BOS = {"ignore_merges": True, "adds": ("bos",)}

KINDS = {
    "gpt2": _bytes(BYTE_LEVEL, eos="<|endoftext|>"),
    "neox": _bytes(BYTE_LEVEL, eos="<|endoftext|>", pad="<|padding|>", normalizer=NFC),
    "smollm": _bytes(sequence(DIGITS, BYTE_LEVEL)),
    "llama3": _bytes(
        split_by(LLAMA3), "<|begin_of_text|>", "<|eot_id|>", "<|pad|>", **_WHOLE_WITH_BOS
    ),
    "olmo2": _bytes(split_by(LLAMA3, behavior="Removed"), eos="<|endoftext|>", pad="<|pad|>"),
    "granite": _bytes(
        split_by(LLAMA3, behavior="Removed"), "<|end_of_text|>", "<|end_of_text|>", "<|pad|>"
    ),
    "lfm2": _bytes(split_by(LLAMA3), "<|startoftext|>", pad="<|pad|>", adds=("bos",)),
    "qwen2": _bytes(split_by(QWEN2), normalizer=NFC, more_stops=("<|endoftext|>",)),
    "qwen35": _bytes(split_by(QWEN35), normalizer=NFC, more_stops=("<|endoftext|>",)),
    "tekken": _bytes(split_by(TEKKEN), "<s>", "</s>", "<pad>", **_WHOLE_WITH_BOS),
    "nemotron": _bytes(split_by(TEKKEN), "<s>", pad="<unk>", ignore_merges=True),
    "gpt-oss": _bytes(
        split_by(GPT4O),
        "<|startoftext|>",
        "<|return|>",
        turn=("<|start|>", "<|return|>"),
        ignore_merges=True,
        more=("<|end|>", "<|message|>", "<|channel|>"),
        more_stops=("<|endoftext|>", "<|call|>"),
    ),
    "minimax": _bytes(
        split_by(GPT4O, behavior="Removed"), "]~!b[", "[e~[", "]!p~[", normalizer=NFC
    ),
    "deepseek": _bytes(
        split_by(*DEEPSEEK3),
        "<\uff5cbegin▁of▁sentence\uff5c>",
        "<\uff5cend▁of▁sentence\uff5c>",
        "<\uff5c▁pad▁\uff5c>",
        normalizer={"type": "Sequence", "normalizers": []},
        adds=("bos",),
    ),
    "glm": _bytes(
        split_by(LLAMA3),
        "[gMASK]",
        "<|endoftext|>",
        turn=("<|assistant|>", "<|user|>"),
        ignore_merges=True,
        more_stops=("<|user|>", "<|observation|>"),
    ),
    "modernbert": Kind("bytes", _BERT, (), BYTE_LEVEL, NFC, adds=("cls", "sep")),
    "roberta": Kind("bytes", _ROBERTA, (), BYTE_LEVEL, adds=("bos", "eos")),
    "llama2": Kind(
        "llama", _LLAMA, ("<s>", "</s>"), adds=("bos",), tokenizer_class="LlamaTokenizer"
    ),
    "phi3": Kind(
        "llama",
        _LLAMA | {"eos": "<|endoftext|>", "pad": "<|endoftext|>"},
        ("<|user|>", "<|end|>"),
        tokenizer_class="LlamaTokenizer",
    ),
    "gemma": Kind(
        "gemma",
        _GEMMA,
        ("<start_of_turn>", "<end_of_turn>"),
        adds=("bos",),
        tokenizer_class="GemmaTokenizer",
    ),
    "gemma4": Kind(
        "gemma",
        _GEMMA,
        ("<|turn>", "<turn|>"),
        adds=("bos",),
        tokenizer_class="GemmaTokenizer",
        more_stops=("<|tool_response>",),
    ),
    "bert": Kind("wordpiece", _BERT, adds=("cls", "sep"), tokenizer_class="BertTokenizer"),
    "xlm-roberta": Kind(
        "unigram", _ROBERTA, adds=("bos", "eos"), tokenizer_class="XLMRobertaTokenizer"
    ),
}


class SavedTokenizer(NamedTuple):
    size: int
    config: dict  # bos_token_id, eos_token_id and pad_token_id, for config.json
    numbers: dict  # of the added tokens, by their texts


def save_tokenizer(folder, kind, size=512, special=()):
    """Write a tokenizer of `size` tokens, from 300 to 512. `special` are more special tokens."""
    files = tokenizer_documents(kind, size, special)
    save_documents(folder, files)
    numbers = {token["content"]: token["id"] for token in files["tokenizer.json"]["added_tokens"]}
    roles = KINDS[kind].roles
    texts = {"bos": roles.get("cls"), "eos": roles.get("sep")} | roles
    config = {f"{role}_token_id": numbers[texts[role]] for role in ("bos", "eos", "pad")}
    return SavedTokenizer(size, config, numbers)


def save_documents(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        if isinstance(content, dict):
            content = json.dumps(content, ensure_ascii=False, indent=1)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def tokenizer_documents(name, size=512, special=()):
    """The tokenizer's files by name, with JSON not yet serialized, so that a test can alter it."""
    kind = KINDS[name]
    stops = [kind.roles.get("eos"), *kind.turn[1:], *kind.more_stops]
    first = ["<unk>", "<s>", "</s>"] if kind.model == "llama" else []
    specials = [*first, *kind.roles.values(), *kind.turn, *kind.more_stops, *kind.more, *special]
    specials = list(dict.fromkeys(specials))
    files = _BUILDERS[kind.model](kind, specials, size)
    document = files["tokenizer.json"] = {"version": "1.0"} | files["tokenizer.json"]
    numbers = {token["content"]: token["id"] for token in document["added_tokens"]}
    for token in document["added_tokens"]:
        token["rstrip"] = name == "phi3" and token["content"] in ("</s>", *kind.turn, *special)
        token["lstrip"] = (
            name != "bert" and not kind.turn and token["content"] == kind.roles["mask"]
        )
    adds = [kind.roles[role] for role in kind.adds]
    document["post_processor"] = around(adds[:1], adds[1:], numbers) if adds else BYTE_LEVEL
    if kind.model == "llama" and not adds:
        document["post_processor"] = around((), (), numbers)
    config = {f"{role}_token": text for role, text in kind.roles.items()}
    config["tokenizer_class"] = kind.tokenizer_class
    config["clean_up_tokenization_spaces"] = kind.model in ("wordpiece", "unigram")
    config["extra_special_tokens"] = [text for text in specials if text not in kind.roles.values()]
    config["added_tokens_decoder"] = {
        str(token["id"]): {key: value for key, value in token.items() if key != "id"}
        for token in document["added_tokens"]
    }
    files["tokenizer_config.json"] = config
    if kind.turn:
        files["chat_template.jinja"] = _chat_template(*kind.turn, starts_with_bos=bool(adds))
        files["generation_config.json"] = {
            "eos_token_id": [numbers[t] for t in dict.fromkeys(stops)]
        }
    if name == "gemma4":
        del files["tokenizer.model"]
    return copy.deepcopy(files)


def _chat_template(opening, closing, starts_with_bos):
    return (
        ("{{ bos_token }}" if starts_with_bos else "")
        + "{% for message in messages %}"
        + f"{{{{ '{opening}' + message.role + '\\n' + message.content + '{closing}\\n' }}}}"
        + "{% endfor %}"
        + f"{{% if add_generation_prompt %}}{{{{ '{opening}assistant\\n' }}}}{{% endif %}}"
    )


@cache
def learn_merges(words):
    """Byte-pair encoding: the commonest pair is joined, until every word is one token."""
    counts, merges, made = Counter(map(tuple, words)), [], set()
    while True:
        pairs = Counter()
        for word, count in counts.items():
            for pair in pairwise(word):
                pairs[pair] += count
        best = max((p for p in pairs if "".join(p) not in made), key=pairs.get, default=None)
        if best is None:
            return merges
        merges.append(best)
        made.add("".join(best))
        counts = Counter({_joined(word, best): count for word, count in counts.items()})


def _joined(word, pair):
    if pair[0] not in word:
        return word
    joined = []
    for symbol in word:
        if joined and (joined[-1], symbol) == pair:
            joined[-1] += symbol
        else:
            joined.append(symbol)
    return tuple(joined)


def _numbered(tokens, size):
    assert len(tokens) == size, f"the text yields only {len(tokens)} tokens"
    return {text: number for number, text in enumerate(tokens)}


def _byte_level(kind, specials, size):
    words = re.findall(r" ?\S+\n*|\s+(?!\S)|\s", TEXT)
    spelled = tuple("".join(BYTES[byte] for byte in word.encode()) for word in words)
    count = size - len(specials)
    merges = learn_merges(spelled)[: count - 256]
    model = {"type": "BPE", "ignore_merges": kind.ignore_merges, "merges": merges}
    model["vocab"] = _numbered([*BYTES, *map("".join, merges)], count)
    document = {"added_tokens": [added(n, text) for n, text in enumerate(specials, count)]}
    document |= {"normalizer": kind.normalizer, "pre_tokenizer": kind.pre_tokenizer}
    return {"tokenizer.json": document | {"decoder": BYTE_LEVEL, "model": model}}


def _pieces(text, count):
    """The commonest characters and the tokens made of them, as SentencePiece spells them."""
    text = text.replace(" ", "▁")
    letters = [c for c, _ in Counter(text.replace("\n", "")).most_common(min(count // 2, 72))]
    known = re.escape("".join(letters).replace("▁", ""))
    words = tuple(re.findall(rf"▁+(?![{known}])|▁?[{known}]+", text))
    return [*map("".join, learn_merges(words)[: count - len(letters)]), *letters]


def _sentencepiece(kind, specials, size):
    is_gemma = kind.model == "gemma"
    whole = ["\n"] if is_gemma else []
    first = [*specials, *whole, *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces = _pieces(TEXT, size - len(first))
    numbers = _numbered(first + pieces, size)
    splits = ((piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece)))
    model = {"type": "BPE", "unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    model |= {"vocab": numbers, "merges": [s for s in splits if set(s) <= numbers.keys()]}
    decoders = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders += [] if is_gemma else [{"type": "Strip", "content": " ", "start": 1, "stop": 0}]
    at_spaces = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}
    document = {
        "added_tokens": [added(numbers[t], t, special=t in specials) for t in specials + whole],
        "normalizer": SPACES_TO_MARKS if is_gemma else None,
        "pre_tokenizer": at_spaces | {"invert": False} if is_gemma else metaspace("first"),
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": model,
    }
    types = [2 if text == "<unk>" else 3 for text in specials] + [4] * len(whole) + [6] * 256
    listed = [(text, 0, type) for text, type in zip(first, types, strict=True)]
    listed += [(text, -rank, 1) for rank, text in enumerate(pieces)]
    proto = sentencepiece_model(listed, space_prefix=not is_gemma)
    return {"tokenizer.json": document, "tokenizer.model": proto}


def sentencepiece_model(pieces, space_prefix=True, model_type=2):
    """A `tokenizer.model` of (text, score, type). Type 1 of model is Unigram, and 2 is BPE."""

    def field(number, data):
        assert len(data) < 128
        return bytes([number << 3 | 2, len(data)]) + data

    encoded = (
        field(1, field(1, text.encode()) + struct.pack("<BfBB", 0x15, score, 0x18, type))
        for text, score, type in pieces
    )
    trainer = bytes([0x18, model_type, 0x98, 0x02, 1])  # with byte_fallback
    normalizer = field(1, b"identity") + bytes([0x18, space_prefix, 0x20, 0])
    return b"".join(encoded) + field(2, trainer) + field(3, normalizer)


def _wordpiece(kind, specials, size):
    letters = sorted(set(re.sub(r"[^!-~]", "", TEXT.lower())))
    tokens = [*specials, *letters, *(f"##{c}" for c in letters if c.isalnum()), "你", "好"]
    for piece in map("".join, learn_merges(tuple(re.findall("[a-z0-9]+", TEXT.lower())))):
        tokens += [piece, f"##{piece}"]
    tokens += [f"[unused{n}]" for n in range(size)]
    normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
    model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    document = {
        "added_tokens": [added(number, text) for number, text in enumerate(specials)],
        "normalizer": normalizer | {"strip_accents": None, "lowercase": True},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": model | {"max_input_chars_per_word": 100, "vocab": _numbered(tokens[:size], size)},
    }
    return {"tokenizer.json": document}


def _charsmap():
    """SentencePiece's compiled normalizer, a trie that turns tabs and line ends into spaces."""
    units = [256 << 10] + [0] * 1023
    for byte in b"\t\n\r":
        node, leaf = 256 ^ byte, 512 + byte
        units[node] = (node ^ leaf) << 10 | 1 << 8 | byte
        units[leaf] = 1 << 31
    return struct.pack("<1025I", 4 * len(units), *units) + b" \0"


def _unigram(kind, specials, size):
    pieces = _pieces(" ".join(TEXT.split()), size - len(specials))
    pieces += [f"▁word{n}" for n in range(size - len(specials) - len(pieces))]
    scored = [[piece, -3 - (rank + 1) ** 0.37] for rank, piece in enumerate(pieces)]
    charsmap = base64.b64encode(_charsmap()).decode()
    document = {
        "added_tokens": [added(number, text) for number, text in enumerate(specials)],
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": charsmap},
        "pre_tokenizer": sequence({"type": "WhitespaceSplit"}, metaspace("always", split=True)),
        "decoder": metaspace("always", split=True),
        "model": {"type": "Unigram", "unk_id": 3, "vocab": [[t, 0.0] for t in specials] + scored},
    }
    return {"tokenizer.json": document}


_BUILDERS = {
    "bytes": _byte_level,
    "llama": _sentencepiece,
    "gemma": _sentencepiece,
    "wordpiece": _wordpiece,
    "unigram": _unigram,
}
