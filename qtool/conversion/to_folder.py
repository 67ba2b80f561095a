"""A GGUF model as the config, tensors and tokenizer of a folder that transformers loads."""

from collections.abc import Mapping

from qtool.arrays import InMemory
from qtool.conversion.converted import GgufFile, Restored
from qtool.conversion.projectors import add_tower
from qtool.conversion.sentence_files import add_sentence_files
from qtool.conversion.tensors import restore_rules
from qtool.conversion.tokenizers import tokenizer_files
from qtool.errors import Finding, listing
from qtool.formats.gguf.values import Keys
from qtool.models.architectures import ARCHITECTURES
from qtool.models.audit import audit_gguf
from qtool.models.diffusion.recognising import is_diffusion_model
from qtool.models.identify import ARCHITECTURE_KEY, model_of_gguf
from qtool.models.rules.architecture import Architecture
from qtool.models.rules.tensors import zeros
from qtool.models.rules.tower import TEXT
from qtool.schemes.tensor import Tensor


def to_folder(
    keys: Keys, tensors: Mapping[str, Tensor], projector: GgufFile | None = None
) -> Restored:
    """For an architecture that qtool does not know, the tensors keep their names, with an error.

    A `projector` must fit the model.
    """
    name = keys[ARCHITECTURE_KEY].plain if ARCHITECTURE_KEY in keys else ""
    if is_diffusion_model(name, tensors):
        message = (
            "this is a diffusion model, and no program would load the folder; name a .safetensors "
            "file as DST, which ComfyUI and diffusers' from_single_file load"
        )
        return Restored({}, dict(tensors), {}, {}, [Finding("gguf_names", "error", message)])
    if (reading := model_of_gguf(keys, tensors)) is None:
        which = "this kind of model in the" if str(name) in ARCHITECTURES else "the"
        message = (
            f"qtool does not know {which} architecture {name!r:.60}, so the folder would have "
            f"GGUF's names and no config, which transformers cannot load; it knows "
            f"{', '.join(ARCHITECTURES)}; a single file as DST keeps GGUF's names"
        )
        return Restored({}, dict(tensors), {}, {}, [Finding("gguf_names", "error", message)])
    model, config, header = reading
    restored = restore_tensors(model, tensors)
    restored.findings += header.findings + audit_gguf(model, tensors, header.known).findings()
    restored.findings += header.unknown_key_faults()
    restored.files, token_numbers, findings = tokenizer_files(keys)
    restored.config = token_numbers | config
    restored.findings += findings
    add_sentence_files(restored, model)
    if projector:
        add_tower(restored, keys, projector)
    elif TEXT in config and not model.fillers():
        message = (
            "transformers has this model only with a vision tower, and no mmproj file for it is "
            "read; the folder runs on text, and loads with random weights in the tower"
        )
        restored.findings.append(Finding("vision", "warning", message))
    return restored


def restore_tensors(model: Architecture, tensors: Mapping[str, Tensor]) -> Restored:
    """All the checkpoint's tensors whose GGUF tensors are there in the right shape."""
    restored = Restored(config={}, tensors={}, source_names={}, files={})
    made, source_names = restore_rules(model.rules, tensors)
    for name, values in model.constant_tensors().items():
        made[name], source_names[name] = Tensor.plain(name, InMemory(values)), ()
    for name, tensor in made.items():
        tensor.name = model.saved_name(name)
        restored.tensors.setdefault(tensor.name, tensor)
        restored.source_names.setdefault(tensor.name, source_names[name])
    if fillers := {model.saved_name(name): shape for name, shape in model.fillers().items()}:
        restored.tensors |= {name: zeros(name, shape) for name, shape in fillers.items()}
        message = f"{listing(fillers)} is not in a GGUF file, and is written as zeros"
        restored.findings.append(Finding("filled", "note", message))
    return restored
