"""A GGUF model as the config, tensors and tokenizer of a folder that transformers loads."""

import re
from collections.abc import Mapping

from qtool.conversion.converted import Restored
from qtool.conversion.tokenizers import tokenizer_files
from qtool.errors import Finding, listing
from qtool.formats.gguf.values import Keys
from qtool.models.architectures import ARCHITECTURES
from qtool.models.audit import audit_gguf
from qtool.models.identify import ARCHITECTURE_KEY, model_of_gguf
from qtool.models.rules.architecture import Architecture
from qtool.models.rules.header import HeaderReader
from qtool.models.rules.tensors import zeros
from qtool.schemes.tensor import Tensor

#: Keys outside an architecture's own that are known not to change what its layers compute.
_NOT_COMPUTATION = re.compile(r"(general|tokenizer|quantize|split|training|imatrix|mradermacher)\.")


def to_folder(keys: Keys, tensors: Mapping[str, Tensor]) -> Restored:
    """For an architecture that qtool does not know, the tensors keep their names, with an error."""
    if (reading := model_of_gguf(keys, tensors)) is None:
        name = keys[ARCHITECTURE_KEY].plain if ARCHITECTURE_KEY in keys else ""
        message = (
            f"qtool does not know the architecture {name!r:.60}, so the folder would have GGUF's "
            f"names and no config, which transformers cannot load; it knows "
            f"{', '.join(ARCHITECTURES)}; a single file as DST keeps GGUF's names"
        )
        return Restored({}, dict(tensors), {}, {}, [Finding("gguf_names", "error", message)])
    model, config, header = reading
    restored = restore_tensors(model, tensors)
    restored.findings += header.findings + audit_gguf(model, tensors, header.known).findings()
    if unknown := unknown_keys(header):
        message = f"the key {listing(unknown)} is not known, and may change what the model computes"
        restored.findings.append(Finding("settings", "error", message))
    restored.files, token_numbers, findings = tokenizer_files(keys)
    restored.config = config | token_numbers
    restored.findings += findings
    return restored


def unknown_keys(header: HeaderReader) -> list[str]:
    """The keys that no rule has read, and that are not known to be about something else."""
    return [k for k in header.keys if k not in header.known and not _NOT_COMPUTATION.match(k)]


def restore_tensors(model: Architecture, tensors: Mapping[str, Tensor]) -> Restored:
    """All the checkpoint's tensors whose GGUF tensors are there in the right shape."""
    restored = Restored(config={}, tensors={}, source_names={}, files={})
    for rule in model.rules:
        targets = [tensors[name] for name in rule.targets if name in tensors]
        if problem := next((tensor.problem for tensor in targets if tensor.problem), None):
            raise problem
        if rule.optional and not targets:
            made = {name: zeros(name, shape) for name, shape in rule.sources.items()}
        elif [tensor.shape for tensor in targets] == list(rule.target_shapes.values()):
            made = rule.backward(targets)
        else:
            continue
        for name, tensor in made.items():
            tensor.name = model.saved_name(name)
            restored.tensors.setdefault(tensor.name, tensor)
            restored.source_names.setdefault(tensor.name, rule.targets)
    return restored
