"""A diffusers pipeline: a folder of models, listed by its `model_index.json`."""

import re
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.source import Reading, only, open_weights
from qtool.errors import QtoolError, blame
from qtool.jsontext import read_object
from qtool.schemes.settings import Rules
from qtool.schemes.tensor import Tensor
from qtool.storage.location import Location

INDEX = "model_index.json"
#: The classes of components that have no weights.
_WEIGHTLESS = "Tokenizer|Processor|Scheduler|Extractor|Guidance|Guider"


@dataclass
class Pipeline(Checkpoint):
    """Its tensors are those of all its models, as `COMPONENT/NAME`."""

    models: dict[str, Checkpoint] = field(default_factory=dict)  # by that prefix

    def add(self, prefix: str, model: Checkpoint) -> None:
        def prefixed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            dtype = model.float_dtype()
            return {
                prefix + name: replace(
                    t, name=prefix + name, dtype=t.dtype or (dtype if t.quantized else None)
                )
                for name, t in tensors.items()
            }

        self.models[prefix] = model
        self.tensors |= prefixed(model.tensors)
        self.dropped |= prefixed(model.dropped)
        self.files += model.files
        self.damage += model.damage
        self.problems += model.problems
        self.findings += [f._replace(message=f"{prefix}: {f.message}") for f in model.findings]
        self.opened += model.opened


def models_of(checkpoint: Checkpoint) -> dict[str, Checkpoint]:
    """The models in a source, by what goes before the names of their tensors and files."""
    return checkpoint.models if isinstance(checkpoint, Pipeline) else {"": checkpoint}


def pipeline_folder(path: Location) -> Location | None:
    """The pipeline that a path names, as its folder or its index; None for anything else."""
    folder = path.parent if path.name == INDEX else path
    return folder if folder.is_dir() and (folder / INDEX).is_file() else None


def open_pipeline(folder: Location, label: str, name: str | None, reading: Reading) -> Checkpoint:
    """`name` selects one tensor, as `COMPONENT/NAME`."""
    pipeline = Pipeline(label, {}, is_folder=True, folder=folder)
    try:
        with blame(label):
            _open_components(pipeline, folder, reading.params, reading.tolerant)
        if name is None:
            return pipeline
        only(pipeline, name)  # for its error
        component, _, name = name.partition("/")
        return replace(only(pipeline.models[f"{component}/"], name), opened=pipeline.opened)
    except BaseException:
        pipeline.close()
        raise


def _open_components(pipeline: Pipeline, folder: Location, params: Rules, tolerant: bool) -> None:
    for component, kind in read_object(folder / INDEX).items():
        if component.startswith("_") or not isinstance(kind, list) or len(kind) < 2:
            continue
        if not component.isidentifier():
            message = f"it names '{component}', which is no folder within the pipeline"
            raise QtoolError("outside_folder", message, str(folder / INDEX))
        if not isinstance(kind[1], str) or re.search(_WEIGHTLESS, kind[1]):
            continue
        try:
            model = _open_component(folder / component, params, tolerant)
            pipeline.add(f"{component}/", model)
        except QtoolError as error:
            if error.code == "not_found":
                message = f"the {kind[1]:.60} that {INDEX} lists has no weights here; download them"
                error = QtoolError("missing_shard", message, str(folder / component))
            if not tolerant:
                raise error from None
            pipeline.damage.append(error)
    if not pipeline.damage:
        if not pipeline.models:
            raise QtoolError("not_found", f"{INDEX} lists no component that has weights")
        models = pipeline.models.values()
        params.require_matches([*pipeline.tensors, *(n for model in models for n in model.tensors)])


def _open_component(folder: Location, params: Rules, tolerant: bool) -> Checkpoint:
    """With those of the parameters that concern it, which only its tensors' names can tell."""
    model = open_weights(folder, str(folder), Reading(tolerant=tolerant))
    globs = {glob.removeprefix(f"{folder.name}/"): facts for glob, facts in params.entries.items()}
    own = {g: facts for g, facts in globs.items() if any(fnmatchcase(n, g) for n in model.tensors)}
    if not own:
        return model
    model.close()
    return open_weights(folder, str(folder), Reading(Rules(own, params.option), tolerant))
