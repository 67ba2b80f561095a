"""What transformers 5.27 needs in order to load a compressed-tensors model.

It decodes the weights at the model's first call, unless the config tells it to do so while it
loads them. The first call is too late for an architecture whose set-up asks a packed layer for its
`weight`, and for `generate`, which runs any encoder before that call.
"""

import re
from collections.abc import Mapping

from qtool.errors import QtoolError
from qtool.layouts.producers.compressed_tensors.description import PACKED, WrittenScheme
from qtool.layouts.writer import WriteTarget
from qtool.models import model_types
from qtool.models.config import values_of
from qtool.models.roles import is_expert

#: How the encoders of a multimodal model, and their configs, are named.
_ENCODER_NAME = re.compile(r"vision|visual|image|audio|speech|projector|connector")

_SPLIT_CONVOLUTION = "q_conv1d.weight"
#: Float tensors that transformers joins or transposes as it loads them, by model type and by how
#: their names end. It first hands them to its decoder of experts, which loses a tensor that has no
#: scale unless the experts' scheme is FP8.
CONVERTED_FLOATS = {
    "bailing_hybrid": _SPLIT_CONVOLUTION,
    "ernie4_5_vl_moe": "mlp.gate.weight",
    "glm5_next": _SPLIT_CONVOLUTION,
    "glm5_next_text": _SPLIT_CONVOLUTION,
    "kimi_linear": _SPLIT_CONVOLUTION,
    "olmo_hybrid": _SPLIT_CONVOLUTION,
    "qwen4_exp_text": "ngram_embedding.shard_0.weight",
    "qwen4_moe_text": "ngram_embedding.shard_0.weight",
}


class TransformersLoader:
    """How transformers will treat one model."""

    def __init__(self, model: WriteTarget) -> None:
        self.trips_over_packed = model_types.touches_weights(model.config)
        self._dtype = model.dtype
        self._is_seq2seq = model.config.get("is_encoder_decoder") is True or any(
            ".EncDecAttention." in name or ".encoder_attn." in name for name in model.tensors
        )
        self._is_multimodal = any(
            k.endswith("_config") and _ENCODER_NAME.search(k) for k in model.config
        )
        types = map(str, values_of(model.config, "model_type"))
        endings = tuple(CONVERTED_FLOATS[type] for type in types if type in CONVERTED_FLOATS)
        self._converted_float = next((n for n in model.tensors if n.endswith(endings)), None)
        #: Whether a mix of schemes may fail to load. To decode while loading, transformers needs
        #: one scheme for all layers but the experts.
        self.needs_one_scheme = (
            self.trips_over_packed
            or self._is_seq2seq
            or self._is_multimodal
            or model_types.renames_layers(model.config)
        )

    def decodes_at_once(self, schemes: Mapping[str, WrittenScheme]) -> bool:
        """Whether the config must say `dequantize: true`, and can."""
        too_late = self._is_seq2seq or self._is_multimodal or self._trips(schemes)
        return (too_late or self._misdecodes(schemes)) and not _is_mixed(schemes)

    def trouble(self, schemes: Mapping[str, WrittenScheme]) -> str | None:
        """Why transformers may fail on these schemes. A model that never generates is refused."""
        of_experts = [scheme for layer, scheme in schemes.items() if is_expert(layer)]
        if self._converted_float and not all(s.is_fp8 for s in of_experts or schemes.values()):
            return (
                f"transformers loads this architecture's '{self._converted_float}' only beside "
                "FP8 weights; use --activations fp8, or --layout block-fp8"
            )
        if not _is_mixed(schemes):
            return None
        advice = "give all the quantized layers one type"
        if self._is_seq2seq:
            raise QtoolError(
                "unsupported",
                "transformers generates with an encoder and a decoder from compressed-tensors only "
                f"if they have one scheme; {advice}",
            )
        if self._trips(schemes):
            return (
                "for this architecture, transformers may stop at packed layers among others, with "
                f"\"no attribute 'weight'\"; {advice}"
            )
        if self._misdecodes(schemes):
            return f"transformers decodes 4-bit floats in a mix to bfloat16 only; {advice}"
        if self._is_multimodal and any(map(_ENCODER_NAME.search, schemes)):
            return (
                "transformers will fail to generate from images or sound until the model has been "
                f"called once; {advice}, or --exclude their encoder and its projector"
            )
        return None

    def _misdecodes(self, schemes: Mapping[str, WrittenScheme]) -> bool:
        """At the first call, 4-bit floats become bfloat16 whatever the model's dtype."""
        dense = [scheme for layer, scheme in schemes.items() if not is_expert(layer)]
        return self._dtype != "bfloat16" and any((s.type, s.bits) == ("float", 4) for s in dense)

    def _trips(self, schemes: Mapping[str, WrittenScheme]) -> bool:
        return self.trips_over_packed and any(PACKED in s.format for s in schemes.values())


def _is_mixed(schemes: Mapping[str, WrittenScheme]) -> bool:
    return len({scheme for layer, scheme in schemes.items() if not is_expert(layer)}) > 1
