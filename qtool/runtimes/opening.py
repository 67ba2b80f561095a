"""From a checkpoint to a model that is ready to run. torch is first imported here."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.extras import optional_package
from qtool.models.sentence_transformers import SentencePipeline, sentence_pipeline
from qtool.runtimes.dense_layers import dense_weights

if TYPE_CHECKING:
    from qtool.runtimes.tasks.base import TaskModel


def pipeline_of(source: Checkpoint) -> SentencePipeline | None:
    """The steps after the network, if the model is an embedder."""
    return sentence_pipeline(source.side_files) if source.side_files else None


@contextmanager
def opened_model(source: Checkpoint, device: str, threads: int) -> Iterator["TaskModel"]:
    """An embedder if the folder has the files of sentence-transformers, else a language model."""
    for package in ("torch", "transformers"):
        optional_package(package, "models", "running a model")
    from qtool.runtimes.streaming.loading import load_config, load_tokenizer
    from qtool.runtimes.streaming.session import torch_session
    from qtool.runtimes.tasks.base import ModelSetup
    from qtool.runtimes.tasks.embedding import Embedder
    from qtool.runtimes.tasks.language import LanguageModel, language_model_class

    with torch_session(device, threads) as session:
        config, pipeline = load_config(source), pipeline_of(source)
        if not pipeline:
            language_model_class(config, source.label)  # says more than a tokenizer's failure
        tokenizer, files = load_tokenizer(source, config), source.side_files
        setup = ModelSetup(
            session, config, tokenizer, files.text("tokenizer.json") if files else None
        )
        if pipeline:
            dense = dense_weights(source, pipeline)
            yield Embedder(setup, pipeline, dense, source.tensors, source.label)
        else:
            yield LanguageModel(setup, source.tensors, source.label)
