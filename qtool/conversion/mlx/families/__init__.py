"""The models that both qtool and mlx-lm know, by the `model_type` of the language model.

Every row is run in mlx-lm by tests/architectures/test_mlx.py.
"""

from qtool.conversion.mlx.families import deepseek, gemma, gpt, hybrids, llama, qwen

FAMILIES = {
    model_type: family
    for module in (llama, qwen, gemma, gpt, deepseek, hybrids)
    for model_type, family in module.FAMILIES.items()
}
