"""The architectures that qtool knows. Each family is one module, listed here."""

from qtool.models.architectures import gemma, gpt2, gpt_neox, llama, phi3, qwen, qwen35
from qtool.models.rules.architecture import Architecture

_TABLE: tuple[type[Architecture], ...] = (
    llama.Llama,
    qwen.Qwen2,
    qwen.Qwen3,
    qwen.Qwen3Moe,
    qwen35.Qwen3Next,
    qwen35.Qwen35,
    qwen35.Qwen35Moe,
    gemma.Gemma2,
    gemma.Gemma3,
    phi3.Phi3,
    gpt2.Gpt2,
    gpt_neox.GptNeoX,
)

#: By `general.architecture`.
ARCHITECTURES = {architecture.name: architecture for architecture in _TABLE}
