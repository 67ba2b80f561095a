"""How each container begins. Kept apart so that telling them apart imports none of them."""

import re


def npy(head: bytes) -> bool:
    return head.startswith(b"\x93NUMPY")


def npz(head: bytes) -> bool:
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def safetensors(head: bytes) -> bool:
    """A length, then a JSON object. A wild length passes too if the text is unmistakable."""
    length = int.from_bytes(head[:8], "little")
    opens = re.match(rb'\s*\{\s*(["}]|$)', head[8:])
    return bool(opens) and (2 <= length < 1 << 32 or b'"data_offsets"' in head)


def gguf(head: bytes) -> bool:
    return head.startswith(b"GGUF")


def tflite(head: bytes) -> bool:
    return head[4:8] == b"TFL3"


def onnx(head: bytes) -> bool:
    """There is no magic: only field 1, a small version number, then another of a model's fields."""
    return bool(re.match(rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42\x72]", head))
