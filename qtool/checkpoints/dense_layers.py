"""The dense layers that follow an embedder's pooling, which its folder keeps in subfolders."""

from collections.abc import Iterator
from contextlib import closing

from qtool import formats
from qtool.arrays import InMemory, whole
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.errors import QtoolError, blame
from qtool.models.sentence_transformers import DenseLayer, sentence_pipeline
from qtool.schemes.tensor import Tensor
from qtool.storage.location import Location
from qtool.storage.opening import open_data_file

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def with_dense_layers(model: Checkpoint) -> dict[str, Tensor]:
    """The model's tensors, and those of its dense layers under GGUF's names for them."""
    dense = {
        tensor.name: tensor
        for layer, path in dense_files(model)
        for tensor in _read_layer(layer, path)
    }
    return model.tensors | dense if dense else model.tensors


def dense_files(model: Checkpoint) -> Iterator[tuple[DenseLayer, Location]]:
    """The file of weights of each dense layer that has one."""
    if not (model.is_folder and model.folder and model.side_files) or model.container == "gguf":
        return
    try:
        pipeline = sentence_pipeline(model.side_files)
    except QtoolError:
        return  # Whatever runs or converts the embedder reads the steps too, and says why not.
    for layer in pipeline.dense_layers if pipeline else ():
        paths = (model.folder / layer.folder / name for name in _WEIGHT_FILES)
        if path := next((path for path in paths if path.is_file()), None):
            yield layer, path


def _read_layer(layer: DenseLayer, path: Location) -> list[Tensor]:
    """The layers are small, so they are read at once."""
    with closing(open_data_file(path)) as file, blame(file.label):
        return [
            Tensor.plain(
                name.replace("linear", layer.module, 1),
                InMemory(array.values(whole(array.shape))),
                file.label,
            )
            for name, array in formats.read_file(file).arrays.items()
        ]
