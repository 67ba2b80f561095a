"""GPT-2, GPT-NeoX and gpt-oss."""

from qtool.conversion.mlx.families.shared import experts_in, unmixed_layers
from qtool.conversion.mlx.family import SCALED, UNSCALED, Family
from qtool.models.rules.config import ModelConfig


def _gpt_oss_habit(config: ModelConfig) -> str | None:
    is_whole = config.get("rope_parameters.truncate") is False
    return "mlx-lm truncates YaRN's range to whole numbers" if is_whole else None


FAMILIES = {
    "gpt2": Family(
        entries=lambda config: {"n_ctx": config.context},
        assumes={
            "intermediate_size": lambda config: 4 * config.width,
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
        },
        head="tied",
        as_in_gguf=lambda config: {
            "attn_qkv": "attn.c_attn",
            "attn_output": "attn.c_proj",
            "ffn_up": "mlp.c_fc",
            "ffn_down": "mlp.c_proj",
        },
        renames={"transformer.": "model."},
    ),
    "gpt_neox": Family(
        entries=lambda config: {
            "rotary_emb_base": config.number("rope_parameters.rope_theta"),
            "rotary_pct": config.number("rope_parameters.partial_rotary_factor"),
        },
        assumes={"intermediate_size": lambda config: 4 * config.width, "attention_bias": True},
        ropes=UNSCALED,
        head="own",
        renames={"gpt_neox.layers": "model.h", "gpt_neox": "model", "embed_out": "model.embed_out"},
    ),
    "gpt_oss": Family(
        assumes={"attention_bias": True},
        obstacle=unmixed_layers,
        habit=_gpt_oss_habit,
        rope_of_habit="yarn",
        ropes=[kind for kind in SCALED if kind not in ("dynamic", "longrope")],
        window="listed",
        head="own",
        as_in_gguf=experts_in("mlp.experts"),
    ),
}
