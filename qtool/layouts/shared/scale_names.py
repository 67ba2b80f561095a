"""The names that conventions give to scales, zero points and their like."""

import re

#: How the names of scales end, in any layout.
SCALE_ENDINGS = ("scale", "scales", "scale_inv", "scale_weight", "scale_2", "absmax", "SCB")
SCALE_NAME = re.compile(rf"(^|[._/])({'|'.join(SCALE_ENDINGS)})$")
#: Names that only quantization gives. `norm.scale` and `logit_scale` are real parameters.
ONLY_QUANTIZATION = re.compile(
    r"(^|[._/])(weight[._/](global_)?(scales?(_inv|_2)?|zero_point|absmax)|scale_(weight|inv)"
    r"|input_(global_)?scale|scale_input|zero_points?|qzeros|SCB|qscale_weight)$"
)
#: These describe a layer's input or output, so mean nothing once its weight is decoded.
ACTIVATIONS = (
    *(f"{side}_{part}" for side in ("input", "output") for part in ("scale", "zero_point")),
    "input_global_scale",
    "activation_scale",
    "scale_input",
)
#: What a server divides a layer's input by, if its activations have stored scales.
INPUT_SCALES = ("input_scale", "input_global_scale", "activation_scale")
#: These hang on a projection, or on the attention block above it.
CACHES = (
    *(f"{kind}_{part}" for kind in "qkv" for part in ("scale", "zero_point")),
    "kv_scale",
    "prob_scale",
)
#: In some layout, each of these changes the values of the weight beside it.
FACTORS = (
    *(f"weight_{part}" for part in ("scale", "scale_2", "scale_inv", "global_scale", "g_idx")),
    "weight_zero_point",
    "weight_tensor_scale",
    "scale_weight",
    "pre_quant_scale",
    "global_scale",
    "g_idx",
)
