"""Architectures that transformers 5.27 does not load from compressed-tensors as it does others.

`python -m tests.models.model_types` makes these lists again, by building each of its models.
Models that are not listed, later ones too, are taken to keep their layers as stored.
"""

from qtool.errors import QtoolError
from qtool.jsontext import Json
from qtool.models.config import values_of

#: Model types whose layers transformers 5 splits, joins, shares or retypes as it loads them.
_REARRANGED = """cohere_asr ergo gradium_phonon_tts gte hrm_text ibert inkling2 inkling2_loop
inkling2_loop_text inkling2_text inkling_mm_model jina_embeddings_v3 kimi_k25 lara_mini llama4
llama4_text minimax_m3_vl mistral_large4 molmo2 molmo2_text molmo3 molmo3_text nemo_speechlm
nemotron_h_omni nomic_bert ovis2_5 param2moe pp_doclayout_v3 qianfan_ocr radio sapiens2 sarvam_moe
step3p7 tipsv2 tipsv2_vision_model unlimited_ocr wavtokenizer zamba zamba2"""
#: Model types whose linear layers it gives other names, so that a config cannot single them out.
_RENAMED = """audio-spectrogram-transformer axk2 bailing_hybrid beit cohere_asr cohere_asr_v2
cosmos3_edge cosmos3_omni d_fine deepseek_v4 deit depth_pro dinov2 dinov2_with_registers dory
dots3_note ergo ernie4_5_vl_moe exaone glm5_next glm5_next_text grounding-dino hy_v3 hy_v4 hy_v4_vl
hy_v4_vl_text hyperclovax_vision_v2 ijepa inkling2 inkling2_loop inkling2_loop_text inkling2_text
kimi_linear laguna lfm3 lfm3_vl lfm3_vl_vision liquid_codec llava_onevision1_5
llava_onevision1_5_vision lw_detr mask2former maskformer minicpm5_moe mistral_large4_text
mm-grounding-dino oneformer ovis2_5 pixio pp_doclayout_v4 rf_detr rt_detr rt_detr_v2 segformer
step3p7 swin timesfm2_5 tipsv2_text_model vision-encoder-decoder vision-text-dual-encoder vit
vit_mae vit_msn vivit"""
#: Model types whose set-up asks a layer for its `weight`, which a packed layer does not have.
_TOUCH_WEIGHTS = """align altclip blt bridgetower chinese_clip chinese_clip_vision_model clap
clipseg clvp cohere2_vision cvt d_fine data2vec-audio deepseek_vl deepseek_vl_hybrid deimv2
depth_pro dinov2 dinov2_with_registers dinov3_vit falcon falcon_mamba fastspeech2_conformer
fastspeech2_conformer_with_hifigan gemma3 gpt_bigcode grounding-dino groupvit hiera ijepa kosmos-2
lfm2_vl llava_onevision longt5 lw_detr mamba mamba2 mask2former mgp-str mlcd mlcd_vision_model
mm-grounding-dino modernbert modernbert-decoder modernvbert mt5 nanochat neomme neucodec oneformer
owlv2 owlvit paligemma pe_audio phi4_multimodal pi0 pi05 pix2struct pop2piano pp_doclayout_v4 pvt
pvt_v2 recurrent_gemma rf_detr rt_detr rt_detr_v2 rwkv sam3_lite_text sam3_lite_text_text_model
seamless_m4t seamless_m4t_v2 seggpt shieldgemma2 siglip siglip2 siglip2_vision_model
siglip_vision_model speech-encoder-decoder speecht5 swiftformer swin2sr switch_transformers t5
t5gemma2 timesformer udop ultravbert umt5 unispeech unispeech-sat videoprism videoprism_vision_model
vitdet vjepa2 wav2vec2 wav2vec2-bert wav2vec2-conformer wavlm xclip xcodec xcodec2 xlstm"""


def touches_weights(config: Json) -> bool:
    return any(str(type) in _TOUCH_WEIGHTS.split() for type in values_of(config, "model_type"))


def renames_layers(config: Json) -> bool:
    return any(str(type) in _RENAMED.split() for type in values_of(config, "model_type"))


def require_describable(config: Json, is_uniform: bool) -> None:
    """`is_uniform` says that all linear layers are quantized alike, so none has to be named."""
    for type in map(str, values_of(config, "model_type")):
        if type in _REARRANGED.split():
            message = f"transformers rearranges the layers of a '{type}' model as it loads them"
            advice = "so would misread compressed-tensors; choose another layout"
        elif type in _RENAMED.split() and not is_uniform:
            message = f"transformers renames the layers of a '{type}' model as it loads them"
            advice = "so in compressed-tensors they must all be quantized, and all alike"
        else:
            continue
        raise QtoolError("unsupported", f"{message}, {advice}")
