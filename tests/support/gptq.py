"""GPTQ in plain NumPy, and the moments of a real model's inputs that it needs."""

import inspect
import json

import numpy as np

from tests.support.plain_quantization import quantized
from tests.support.scalar_arithmetic import spread

_BLOCK = 128


def compensated(w, moments, bits, group=64, by_size=False, damping=0.01):
    """Each column's rounding error is pushed into the columns after it.

    `by_size` rounds the columns with the largest inputs first, as activation order does.
    """
    order = np.argsort(-np.diag(moments)) if by_size else np.arange(w.shape[1])
    damped = moments[order][:, order] + damping * np.diag(moments).mean() * np.eye(len(order))
    upper = np.linalg.cholesky(np.linalg.inv(damped)).T
    q = quantized(w, bits, (1, group), signed=False)
    scale, zero = (spread(p, w.shape, q.block).T for p in (q.scale, q.zero_point))
    columns, errors = w.T[order].astype(np.float64), np.zeros(w.T.shape)
    for at, j in enumerate(order):
        start = at - at % _BLOCK
        if at == start:
            columns[at : at + _BLOCK] -= upper[:at, at : at + _BLOCK].T @ errors[:at]
        column = columns[at] - upper[start:at, at] @ errors[start:at]
        q.codes[:, j] = (np.rint(column / scale[j]) + zero[j]).clip(0, 2**bits - 1)
        errors[at] = (column - (q.codes[:, j] - zero[j]) * scale[j]) / upper[at, at]
    return q


def layer_inputs(model, wanted, tokens=1024):
    """For each linear layer whose name is `wanted`: its weight as [outputs, inputs], and inputs."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    found = {}

    def keep(name, module, arguments):
        weight = module.weight if isinstance(module, torch.nn.Linear) else module.weight.T
        found[name] = weight.numpy(force=True), arguments[0][0].numpy(force=True)

    for name, module in network.base_model.named_modules():
        if wanted(name) and getattr(module, "weight", np.zeros(0)).ndim == 2:
            module.register_forward_pre_hook(lambda *given, name=name: keep(name, *given))
    text = inspect.getsource(json) + inspect.getsource(inspect)  # prose and code, always at hand
    ids = AutoTokenizer.from_pretrained(model)(text[: 8 * tokens], return_tensors="pt").input_ids
    with torch.no_grad():
        network.base_model(ids[:, :tokens])
    return found
