"""When transformers must be told to decode the weights as it loads them.

Otherwise it does so at the model's first call. That is too late for an architecture whose set-up
asks a packed layer for its `weight`, and for `generate`, which runs any encoder before that call.
"""

import re
from collections.abc import Mapping

from qtool.errors import QtoolError
from qtool.layouts.producers.compressed_tensors.description import PACKED, WrittenScheme
from qtool.layouts.writer import Model
from qtool.models import model_types
from qtool.models.roles import is_expert

#: How the encoders of a multimodal model, and their configs, are named.
_ENCODER_NAME = re.compile(r"vision|visual|image|audio|speech|projector|connector")


class TransformersLoader:
    """How transformers will treat one model."""

    def __init__(self, model: Model) -> None:
        self.trips_over_packed = model_types.touches_weights(model.config)
        self._is_seq2seq = model.config.get("is_encoder_decoder") is True or any(
            ".EncDecAttention." in name or ".encoder_attn." in name for name in model.tensors
        )
        self._is_multimodal = any(
            k.endswith("_config") and _ENCODER_NAME.search(k) for k in model.config
        )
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
        return too_late and not _is_mixed(schemes)

    def trouble(self, schemes: Mapping[str, WrittenScheme]) -> str | None:
        """Why transformers may fail on this mix of schemes. One that always fails is refused."""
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
        if self._is_multimodal and any(map(_ENCODER_NAME.search, schemes)):
            return (
                "transformers will fail to generate from images or sound until the model has been "
                f"called once; {advice}, or --exclude their encoder and its projector"
            )
        return None

    def _trips(self, schemes: Mapping[str, WrittenScheme]) -> bool:
        return self.trips_over_packed and any(PACKED in s.format for s in schemes.values())


def _is_mixed(schemes: Mapping[str, WrittenScheme]) -> bool:
    return len({scheme for layer, scheme in schemes.items() if not is_expert(layer)}) > 1
