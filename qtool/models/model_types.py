"""Architectures that transformers 5.27 does not load from compressed-tensors as it does others.

They were found by building each of its models, and comparing the modules with the names that it
saves. Models that are not listed, later ones too, are taken to keep their layers as stored.
"""

from qtool.errors import QtoolError
from qtool.jsontext import Json
from qtool.models.config import values_of

#: Model types whose layers transformers 5 splits, joins, shares or retypes as it loads them.
_REARRANGED = {
    *("cohere_asr", "ergo", "gte", "hrm_text", "ibert", "inkling2", "inkling2_loop"),
    *("inkling2_loop_text", "inkling2_text", "inkling_mm_model", "jina_embeddings_v3", "kimi_k25"),
    *("lara_mini", "llama4_text", "minimax_m3_vl", "mistral_large4", "molmo2", "molmo3"),
    *("nemo_speechlm", "nemotron_h_omni", "nomic_bert", "ovis2_5", "qianfan_ocr", "step3p7"),
    *("unlimited_ocr", "zamba", "zamba2"),
}
#: Model types whose linear layers it gives other names, so that a config cannot single them out.
_RENAMED = {
    *("axk2", "bailing_hybrid", "cohere_asr_v2", "cosmos3_edge", "cosmos3_omni", "deepseek_v4"),
    *("deit", "dinov2", "dory", "dots3_note", "ernie4_5_vl_moe", "glm5_next", "hy_v4", "hy_v4_vl"),
    *("kimi_linear", "llava_onevision1_5", "minicpm5_moe", "swin", "vit"),
}
#: Model types whose set-up asks a layer for its `weight`, which a packed layer does not have.
_TOUCH_WEIGHTS = {
    *("blt", "dinov2", "falcon", "falcon_mamba", "gpt_bigcode", "kosmos-2", "longt5", "mamba"),
    *("mamba2", "modernbert", "modernbert-decoder", "mt5", "nanochat", "neomme", "phi4_multimodal"),
    *("pix2struct", "pop2piano", "recurrent_gemma", "rwkv", "seamless_m4t", "seamless_m4t_v2"),
    *("siglip_vision_model", "siglip2_vision_model", "speecht5", "switch_transformers", "t5"),
    *("udop", "umt5", "wav2vec2", "xlstm"),
}


def touches_weights(config: Json) -> bool:
    return any(str(type) in _TOUCH_WEIGHTS for type in values_of(config, "model_type"))


def require_describable(config: Json, is_uniform: bool) -> None:
    """`is_uniform` says that all linear layers are quantized alike, so none has to be named."""
    for type in map(str, values_of(config, "model_type")):
        if type in _REARRANGED:
            message = f"transformers rearranges the layers of a '{type}' model as it loads them"
            advice = "so would misread compressed-tensors; choose another layout"
        elif type in _RENAMED and not is_uniform:
            message = f"transformers renames the layers of a '{type}' model as it loads them"
            advice = "so in compressed-tensors they must all be quantized, and all alike"
        else:
            continue
        raise QtoolError("unsupported", f"{message}, {advice}")
