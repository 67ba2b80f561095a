"""Making a case's model with transformers, and saving it as a folder."""

import copy
import json
from math import prod

import numpy as np

from qtool.models.architectures import ARCHITECTURES
from qtool.models.identify import model_of_folder
from qtool.models.identify_tower import tower_of_folder
from tests.architectures.case import Token, changed
from tests.support.helpers import write_safetensors
from tests.support.model_folders import edit_json
from tests.support.tokenizers import save_tokenizer


def build(case, folder):
    import torch
    import transformers

    tokenizer = save_tokenizer(folder, case.tokenizer, special=case.special_tokens)
    entries = with_vocabulary(case.config, tokenizer)
    model_class = getattr(transformers, case.model_class)
    torch.manual_seed(case.seed)
    model = model_class(model_class.config_class(**copy.deepcopy(entries)))
    with torch.no_grad():
        _randomise(model)
        if case.adjust:
            case.adjust(model)
    model.to(getattr(torch, case.dtype)).save_pretrained(folder, **case.saving)
    # Again, since the tokenizer has its own generation_config.json, with the family's stop tokens.
    save_tokenizer(folder, case.tokenizer, special=case.special_tokens)
    if case.verbatim:
        named = {"model_type": model.config.model_type, "architectures": [case.model_class]}
        (folder / "config.json").write_text(json.dumps(named | entries, indent=1))
    if case.vision:
        edit_json(folder / "preprocessor_config.json", **case.vision.preprocessor)
    if case.embedder:
        save_modules(case.embedder, folder, model.config.get_text_config().hidden_size)
    if case.publish:
        case.publish(folder)
    return folder


def write_implied_model(case, folder, with_tower=False):
    """The case's config, with random tensors of the shapes that qtool takes it to imply."""
    variants = ARCHITECTURES[case.architecture].variants
    variant = next(variant for variant in variants if case.model_class in variant.classes)
    tokenizer = save_tokenizer(folder, case.tokenizer, special=case.special_tokens)
    config = {"model_type": variant.model_type, "architectures": [case.model_class]}
    config |= with_vocabulary(case.config, tokenizer)
    edit_json(folder / "config.json", **config)
    model, random = model_of_folder(config, stored=()), np.random.default_rng(0)
    tensors = {
        model.saved_name(name): (
            random.integers(0, 2, shape)
            if rule.holds_indices
            else random.standard_normal(shape, np.float32)
        )
        for rule in model.rules
        for name, shape in rule.sources.items()
    }
    if with_tower:
        tower = tower_of_folder(config, model)
        shapes = {name: shape for rule in tower.rules for name, shape in rule.sources.items()}
        tensors |= {n: random.standard_normal(shape, np.float32) for n, shape in shapes.items()}
        tensors = {tower.saved_name(name): values for name, values in tensors.items()}
    fillers = {model.saved_name(n): np.zeros(s, np.float32) for n, s in model.fillers().items()}
    fillers |= {model.saved_name(n): values for n, values in model.constant_tensors().items()}
    write_safetensors(folder / "model.safetensors", tensors | fillers)
    if case.embedder:
        save_modules(case.embedder, folder, model.config.width)
    return tensors


def with_vocabulary(config, tokenizer):
    """As in most releases, the embedding has some rows to spare."""
    filled = tokenizer.config | {"vocab_size": tokenizer.size + 32}
    config = changed(config, filled | dict(config.get("text_config", config)))

    def numbered(value):
        if isinstance(value, dict):
            return {key: numbered(item) for key, item in value.items()}
        if isinstance(value, list):
            return [numbered(item) for item in value]
        return tokenizer.numbers[value] if isinstance(value, Token) else value

    return numbered(config)


def _randomise(model):
    """Make every weight count, and attention sharp enough that a wrong rope or window shows.

    The embedding and the head are smaller, so that no prediction is near certainty, where the
    KL would hide an error.
    """
    import torch

    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    smaller = {module.weight.data_ptr() for module in ends if module is not None}
    for tensor in model.state_dict().values():
        if not tensor.is_floating_point():
            continue
        if sum(size > 1 for size in tensor.shape) <= 1:
            # Norms, biases, sinks, gates and scalars stay around their usual values.
            tensor += 0.25 * torch.randn_like(tensor)
        else:
            inputs = prod(tensor.shape[1:]) if tensor.ndim > 3 else tensor.shape[-1]
            tensor.normal_(std=(1.0 if tensor.data_ptr() in smaller else 1.4) / inputs**0.5)


def save_modules(embedder, folder, width):
    """The files of sentence-transformers, as published embedders have them."""
    modes = ("cls_token", "mean_tokens", "max_tokens", "mean_sqrt_len_tokens", "lasttoken")
    pooling = {f"pooling_mode_{mode}": mode == embedder.pooling for mode in modes}
    edit_json(folder / "1_Pooling" / "config.json", word_embedding_dimension=width, **pooling)
    random = np.random.default_rng(0)
    for number, outputs in enumerate(embedder.dense, start=2):
        dense = folder / f"{number}_Dense"
        weight = random.standard_normal((outputs, width), np.float32) / width**0.5
        write_safetensors(dense / "model.safetensors", {"linear.weight": weight})
        plain = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
        edit_json(dense / "config.json", in_features=width, out_features=outputs, **plain)
        width = outputs
    kinds = ["Transformer", "Pooling", *["Dense"] * len(embedder.dense), "Normalize"]
    modules = [
        {
            "idx": number,
            "name": str(number),
            "path": f"{number}_{kind}" if number else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for number, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    edit_json(folder / "sentence_bert_config.json", max_seq_length=256, do_lower_case=False)
