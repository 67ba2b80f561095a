"""The architectures that qtool knows. Each family is one module, listed here."""

from qtool.models.architectures import (
    bert,
    gemma,
    gemma4,
    gemma_embedding,
    gpt2,
    gpt_neox,
    granite,
    lfm2,
    lfm3,
    llama,
    mistral3,
    modern_bert,
    muse_glimmer,
    nemotron_h,
    olmo,
    phi3,
    qwen,
    qwen3vl,
    qwen4exp,
    qwen35,
    smollm3,
)
from qtool.models.rules.architecture import Architecture

_TABLE: tuple[type[Architecture], ...] = (
    llama.Llama,
    qwen.Qwen2,
    qwen.Qwen3,
    qwen.Qwen3Moe,
    qwen3vl.Qwen3Vl,
    qwen3vl.Qwen3VlMoe,
    qwen35.Qwen3Next,
    qwen35.Qwen35,
    qwen35.Qwen35Moe,
    qwen4exp.Qwen4Exp,
    gemma.Gemma2,
    gemma_embedding.GemmaEmbedding,  # before Gemma 3, which accepts every config
    gemma.Gemma3,
    gemma4.Gemma4,
    mistral3.Mistral3,
    muse_glimmer.MuseGlimmer,
    phi3.Phi3,
    gpt2.Gpt2,
    gpt_neox.GptNeoX,
    bert.Bert,
    modern_bert.ModernBert,
    granite.Granite,
    granite.GraniteHybrid,
    lfm2.Lfm2,
    lfm2.Lfm2Moe,
    lfm3.Lfm3,
    nemotron_h.NemotronH,
    nemotron_h.NemotronHMoe,
    olmo.Olmo2,
    smollm3.SmolLm3,
)

#: By `general.architecture`.
ARCHITECTURES = {architecture.name: architecture for architecture in _TABLE}
