"""What has to be known about one of mlx-lm's models in order to write a folder for it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from qtool.jsontext import Json
from qtool.models.rules.config import ModelConfig

#: The kinds of rope that most of mlx-lm's models take. Within the stated context, the first two
#: are the same.
UNSCALED = ("default", "dynamic")
SCALED = (*UNSCALED, "linear", "llama3", "yarn", "longrope", "proportional")


def nothing(config: ModelConfig) -> Json:
    return {}


@dataclass(frozen=True, kw_only=True)
class Family:
    # The config.

    #: mlx-lm's `model_type`, if it does not know that of transformers.
    model_type: str = ""
    #: The `model_type` of the multimodal model, if mlx-lm has the language model only inside that.
    wrapper: str = ""
    #: Whether mlx-lm has the language model only by itself.
    is_never_wrapped: bool = False
    #: The entries that mlx-lm needs besides the model's own settings.
    entries: Callable[[ModelConfig], Json] = nothing

    # What mlx-lm can compute.

    #: Settings that mlx-lm does not read, each with the value for which it is right. That may be a
    #: function of the config.
    assumes: Mapping[str, object] = field(default_factory=dict)
    #: Anything else that mlx-lm would compute differently, in words.
    obstacle: Callable[[ModelConfig], str | None] | None = None
    #: What it computes a little differently for the family's own releases, in words.
    habit: Callable[[ModelConfig], str | None] | None = None
    ropes: Collection[str] = SCALED
    #: The kind of rope whose releases meet that habit, and which so is not refused for it.
    rope_of_habit: str = ""
    #: Whether mlx-lm reads `rope_parameters` for each type of layer, and no other spelling.
    has_rope_per_layer_type: bool = False
    #: "listed" follows `layer_types`, and "mixed" does if both kinds are listed. "ignored" is for a
    #: family that is published with a window which mlx-lm does not apply.
    window: Literal["none", "ignored", "mixed", "listed"] = "none"
    #: Whether mlx-lm follows `tie_word_embeddings`, or knows one kind of output head only.
    head: Literal["either", "tied", "own"] = "either"

    # The tensors. Those not named here keep their standard names and their shapes.

    #: Tensors that mlx-lm stacks, splits or transposes just as GGUF does: from GGUF's name within
    #: a layer to mlx-lm's module.
    as_in_gguf: Callable[[ModelConfig], Mapping[str, str]] = nothing
    #: Parts of standard names, each with what mlx-lm has in its place.
    renames: Mapping[str, str] = field(default_factory=dict)
    #: What comes before every name in a multimodal model.
    prefix: str = "language_model."
    #: How the names end of the norms that transformers adds 1 to, and mlx-lm does not.
    shifted_norms: tuple[str, ...] = ()
