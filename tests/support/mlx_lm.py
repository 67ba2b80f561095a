"""Running a folder in mlx-lm, on MLX's CPU back end."""

import re

import numpy as np
import pytest

from tests.support.judging import PROSE, findings_in

TYPES = [*(f"uint{bits}" for bits in (2, 3, 4, 5, 6, 8)), "int4", "mxfp4", "mxfp8", "nvfp4"]


def loaded(folder):
    """The model in float32, which rounds no activations. Every weight must have its place."""
    mx, utils = pytest.importorskip("mlx.core"), pytest.importorskip("mlx_lm.utils")
    mx.disable_compile()  # which would call a C++ compiler for each fused kernel
    model, _ = utils.load_model(folder)
    model.set_dtype(mx.float32)
    return model


def logits(folder, ids):
    model = loaded(folder)
    return np.array(model(pytest.importorskip("mlx.core").array([ids]))[0])


def prose_ids(reference, tokens):
    """So many tokens, or enough for transformers to take a rope's long factors as mlx-lm does."""
    rope = getattr(reference.model.config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        tokens = rope["original_max_position_embeddings"] + 1
    return reference.tokenizer.encode(PROSE[: 10 * tokens])[:tokens]


def exact_tokens(result, usual):
    """For how many tokens the command that wrote a folder says that mlx-lm is exact."""
    found = (re.search(r"exact for (\d+) tokens", each["message"]) for each in findings_in(result))
    return next((int(each[1]) for each in found if each), usual)


def generated(folder, prompt, tokens):
    """The ids that mlx-lm generates, with the tokenizer and the dtype that users get."""
    package = pytest.importorskip("mlx_lm")
    pytest.importorskip("mlx.core").disable_compile()
    model, tokenizer = package.load(str(folder))
    steps = package.stream_generate(model, tokenizer, prompt, max_tokens=tokens)
    return [step.token for step in steps]
