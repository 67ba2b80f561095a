"""Finding the weights of the dense layers that follow an embedder's pooling."""

from contextlib import closing
from typing import NamedTuple

from qtool import formats
from qtool.arrays import InMemory, whole
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.errors import QtoolError, blame
from qtool.models.sentence_transformers import DenseLayer, SentencePipeline
from qtool.schemes.tensor import Tensor
from qtool.storage.opening import open_data_file

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class DenseWeights(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def dense_weights(
    model: Checkpoint, pipeline: SentencePipeline, inherited: list[DenseWeights] | None = None
) -> list[DenseWeights]:
    """The weights of each layer. A lone file of the network's tensors has the `inherited` ones."""
    if inherited is not None and not model.is_folder and model.container != "gguf":
        return inherited
    found = []
    for layer in pipeline.dense_layers:
        if not (weights := _among_tensors(model, layer) or _in_subfolder(model, layer)):
            message = f"it lacks the weights of the dense layer '{layer.folder}'"
            raise QtoolError("unpaired", message, model.label)
        found.append(weights)
    return found


def _among_tensors(model: Checkpoint, layer: DenseLayer) -> DenseWeights | None:
    stem = f"dense_{layer.position}"
    weight = model.tensors.get(f"{stem}.weight")
    return weight and DenseWeights(weight, model.tensors.get(f"{stem}.bias"))


def _in_subfolder(model: Checkpoint, layer: DenseLayer) -> DenseWeights | None:
    if not model.folder or model.container == "gguf":
        return None
    paths = (model.folder / layer.folder / name for name in _WEIGHT_FILES)
    if not (path := next((path for path in paths if path.is_file()), None)):
        return None
    with closing(open_data_file(path)) as file, blame(file.label):
        tensors = {
            name: Tensor.plain(name, InMemory(array.values(whole(array.shape))))
            for name, array in formats.read_file(file).arrays.items()
        }
    weight = tensors.get("linear.weight")
    return weight and DenseWeights(weight, tensors.get("linear.bias"))
