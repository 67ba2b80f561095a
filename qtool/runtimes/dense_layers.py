"""Finding the weights of the dense layers that follow an embedder's pooling."""

from typing import NamedTuple

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.dense_layers import with_dense_layers
from qtool.errors import QtoolError
from qtool.models.sentence_transformers import SentencePipeline
from qtool.schemes.tensor import Tensor


class DenseWeights(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def dense_weights(
    model: Checkpoint, pipeline: SentencePipeline, inherited: list[DenseWeights] | None = None
) -> list[DenseWeights]:
    """The weights of each layer. A lone file of the network's tensors has the `inherited` ones."""
    if inherited is not None and not model.is_folder and model.container != "gguf":
        return inherited
    tensors, found = with_dense_layers(model), []
    for layer in pipeline.dense_layers:
        if layer.weight not in tensors:
            message = f"it lacks the weights of the dense layer '{layer.folder}'"
            raise QtoolError("unpaired", message, model.label)
        found.append(DenseWeights(tensors[layer.weight], tensors.get(f"{layer.module}.bias")))
    return found
