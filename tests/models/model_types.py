"""Derive the lists of `qtool.models.model_types` from the installed transformers.

    python -m tests.models.model_types [MODEL_TYPE...]

Each model type's usual class is built from its default config on the meta device. The names that
it would save are compared with its modules, and it is set up with its linear layers packed.
It prints what differs from the module, and then the lists as the module should have them.
The status is 1 if anything differs. All the types take about three minutes.
"""

import sys
import textwrap
import warnings
from collections import Counter

import numpy as np
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto import modeling_auto
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION as PATCHED

from qtool.arrays import InMemory, broadcast
from qtool.models import model_types
from qtool.models.linear_layers import Layers
from qtool.models.roles import is_expert, module_of
from qtool.schemes.tensor import Tensor

#: Each list, with its members that one class with a default config does not show. They stay,
#: since a needless refusal costs less than a wrong model.
LISTS = {
    "_REARRANGED": "cohere_asr ergo inkling2 inkling2_loop inkling2_loop_text inkling2_text "
    "ovis2_5 step3p7",
    "_RENAMED": "",
    "_TOUCH_WEIGHTS": "seamless_m4t seamless_m4t_v2",
}
#: Where a type's usual class is looked for, in order.
TASKS = (
    *("FOR_IMAGE_TEXT_TO_TEXT_", "FOR_MULTIMODAL_LM_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_"),
    *("FOR_SPEECH_SEQ_2_SEQ_", "FOR_MASKED_LM_", "FOR_CAUSAL_LM_", ""),
)


def build(model_type):
    tables = (getattr(modeling_auto, f"MODEL_{task}MAPPING_NAMES") for task in TASKS)
    name = next(table[model_type] for table in tables if model_type in table)
    config = transformers.AutoConfig.for_model(model_type)
    with torch.device("meta"):
        return getattr(transformers, name if isinstance(name, str) else name[0])(config)


def quantized_layers(saved, config):
    """The saved weights that qtool would take for those of linear layers, experts apart."""
    zero = InMemory(np.zeros((), np.float32))
    tensors = {n: Tensor.plain(n, broadcast(zero, tuple(t.shape))) for n, t in saved.items()}
    layers = Layers(tensors, config.to_dict())
    return [n for n, t in tensors.items() if not layers.why_float(t) and not is_expert(n)]


def faults(model):
    """For each list that the model belongs in, the layer that shows it."""
    state = model.state_dict(keep_vars=True)
    uses = Counter(map(id, state.values()))
    state = {n: tensor for n, tensor in state.items() if n not in model.all_tied_weights_keys}
    saved = revert_weight_conversion(model, state)
    loaded_as = {id(tensor): name for name, tensor in state.items()}
    modules = dict(model.named_modules(remove_duplicate=False))
    found, linear = {}, {}
    for name in quantized_layers(saved, model.config):
        own = loaded_as.get(id(saved[name]))
        module = modules[module_of(own)] if own else None
        if isinstance(module, torch.nn.Linear) and uses[id(saved[name])] == 1:
            linear[module_of(name)] = module_of(own)
        else:
            found.setdefault("_REARRANGED", f"{name} ({type(module).__name__})")
    for name, module in modules.items():
        patch = PATCHED.get(type(module).__name__, {})
        if "compressed-tensors" in patch.get("quantization_methods", ()):
            found.setdefault("_REARRANGED", name)
    for name, own in linear.items():
        if within_stack(name) != within_stack(own):
            found.setdefault("_RENAMED", f"{name} -> {own}")
    if asked := asks_for_weight(model, [modules[own] for own in linear.values()]):
        found["_TOUCH_WEIGHTS"] = asked
    if "_REARRANGED" in found:
        return {"_REARRANGED": found["_REARRANGED"]}  # it is refused, whatever else is so
    return found


def within_stack(layer):
    """The name from its first number on. Qtool's patterns allow for any change of prefix."""
    parts = layer.split(".")
    return parts[next((n for n, part in enumerate(parts) if part.isdigit()), -1) :]


def asks_for_weight(model, layers):
    for layer in layers:
        del layer.weight
    for module in model.modules():
        module._is_hf_initialized = False
    try:
        with torch.device("meta"):
            model.initialize_weights()
    except AttributeError as error:
        return str(error)
    return None


def main(names):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    derived, unbuilt = {key: {} for key in LISTS}, []
    names = names or sorted(transformers.CONFIG_MAPPING.keys())
    for name in names:
        try:
            found = faults(build(name))
        except Exception:  # no class, no usable default config, or a package that is missing
            unbuilt.append(name)
            continue
        for key, evidence in found.items():
            derived[key][name] = evidence
    print(f"transformers {transformers.__version__}: built {len(names) - len(unbuilt)} types")
    print(textwrap.fill(f"not built: {' '.join(unbuilt)}", 100))
    differs = False
    for key, found in derived.items():
        listed, wanted = set(getattr(model_types, key).split()), {*found, *LISTS[key].split()}
        print(f"\n{key}: {len(listed & found.keys())} confirmed")
        for name in sorted((listed ^ wanted) & set(names)):
            print(f"  add {name}: {found.get(name)}" if name in wanted else f"  remove {name}")
            differs = True
        kept = listed - set(names)
        line = f'{key} = """{" ".join(sorted(wanted | kept))}"""'
        print(textwrap.fill(line, 100, break_on_hyphens=False))
    return differs


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
