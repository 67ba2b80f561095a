"""The key rule for the dense layers after an embedder's pooling, which `modules.json` lists."""

from collections.abc import Iterator

from qtool.jsontext import Json
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import KeyRule, Setting
from qtool.models.sentence_transformers import DenseLayer

#: The positions in `modules.json` of the two dense layers for which llama.cpp has a place.
_PLACES = (2, 3)


class DenseLayers(KeyRule):
    """llama.cpp multiplies by up to two matrices, and must end at the model's width."""

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        layers: list[DenseLayer] = config.items("dense_layers")
        if not layers:
            return
        is_plain = all(each.activation == "Identity" for each in layers)
        is_placed = tuple(each.position for each in layers) == _PLACES[: len(layers)]
        if not (is_plain and is_placed and layers[-1].outputs == config.width):
            header.refuse(
                "llama.cpp runs at most two dense layers right after the pooling, with no "
                f"activation, and the last must have {config.width} outputs"
            )
        for layer in layers:
            header.put(f"{layer.module}_feat_in", layer.inputs)
            header.put(f"{layer.module}_feat_out", layer.outputs)

    def read(self, header: HeaderReader, config: Json) -> None:
        layers = []
        for position in _PLACES:
            module = f"dense_{position}"
            header.ignore(f"{module}_feat_in", f"{module}_feat_out")
            if (weight := header.tensors.get(f"{module}.weight")) and len(weight.shape) == 2:
                outputs, inputs = weight.shape
                layers.append(
                    DenseLayer(
                        position=position,
                        folder=f"{position}_Dense",
                        activation="Identity",
                        inputs=inputs,
                        outputs=outputs,
                    )
                )
        config["dense_layers"] = layers or None

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        layers = config.items("dense_layers")
        yield Setting("dense layers", [f"{each.outputs} ({each.activation})" for each in layers])
