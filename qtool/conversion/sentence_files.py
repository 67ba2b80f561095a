"""The files with which sentence-transformers loads an embedder that has come back from GGUF."""

import json

import numpy as np
import safetensors.numpy

from qtool.arrays import whole
from qtool.conversion.converted import Restored
from qtool.models.rules.architecture import Architecture
from qtool.models.sentence_transformers import POOLING_FLAGS, DenseLayer


def add_sentence_files(restored: Restored, model: Architecture) -> None:
    """Move the pooling and the dense layers out of the config and the tensors, into their files."""
    pooling = restored.config.pop("pooling", None)
    layers: list[DenseLayer] = restored.config.pop("dense_layers", None) or []
    if not pooling and not layers:
        return
    flags = {flag: mode == (pooling or "mean") for flag, mode in POOLING_FLAGS.items()}
    documents: dict[str, object] = {
        "1_Pooling/config.json": {"word_embedding_dimension": model.config.width} | flags,
        "sentence_bert_config.json": {"max_seq_length": model.config.context},
    }
    for layer in layers:
        tensor = restored.tensors.pop(model.saved_name(model.standard_name(layer.weight)))
        weight = np.ascontiguousarray(tensor.data.values(whole(tensor.shape)), np.float32)
        weights = safetensors.numpy.save({"linear.weight": weight}, {"format": "pt"})
        restored.files[f"{layer.folder}/model.safetensors"] = weights
        documents[f"{layer.folder}/config.json"] = {
            "in_features": layer.inputs,
            "out_features": layer.outputs,
            "bias": False,
            "activation_function": "torch.nn.modules.linear.Identity",
        }
    # llama.cpp's programs normalize every embedding unless they are told not to.
    modules = [("Transformer", ""), ("Pooling", "1_Pooling")]
    modules += [("Dense", layer.folder) for layer in layers]
    modules += [("Normalize", f"{len(modules)}_Normalize")]
    documents["modules.json"] = [
        {"idx": n, "name": str(n), "path": folder, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, folder) in enumerate(modules)
    ]
    for name, document in documents.items():
        restored.files[name] = json.dumps(document, indent=2).encode() + b"\n"
