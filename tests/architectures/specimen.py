"""A case's model and the files made from it, each made when a test first asks for it."""

import re
import shutil
from functools import cached_property

import numpy as np
import pytest

from qtool import files
from tests.architectures.building import build
from tests.support import judging, llama_cpp
from tests.support.judging import MAX_DISTANCE, SENTENCES, findings_in, sentence_embeddings

_GGUF_TYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}


def only(condition):
    """Run the decorated test just for the cases that meet a condition."""

    def decorate(test):
        test.applies_to = condition
        return test

    return decorate


def projector_of(path):
    return path.with_name(f"mmproj-{path.name}")


class Specimen:
    def __init__(self, case, root):
        self.case, self.root = case, root

    def path(self, name):
        """A place for a file, in a folder of its own so that only its projector lies beside it."""
        (folder := self.root / name).mkdir(parents=True, exist_ok=True)
        return folder / "model.gguf"

    @cached_property
    def folder(self):
        return build(self.case, self.root / self.case.name)

    @cached_property
    def reference(self):
        return judging.Reference(self.folder, self.case.model_class)

    @cached_property
    def embeddings(self):
        return sentence_embeddings(self.folder)

    @cached_property
    def converted(self):
        """The file from `qtool convert`."""
        files.convert(self.folder, path := self.path("converted"))
        return path

    @cached_property
    def exact(self):
        """qtool's file in float32, in which llama.cpp rounds no activations."""
        files.quantize(self.folder, path := self.path("exact"), type="F32")
        return path

    @cached_property
    def theirs(self):
        """The file from llama.cpp's converter, in the folder's type."""
        converter, folder = self.case.converter, self.folder
        if converter.fails:
            pytest.skip(f"the converter fails: {converter.fails}")
        if converter.prepare:
            copy = self.root / "prepared" / folder.name
            converter.prepare(folder := shutil.copytree(folder, copy, dirs_exist_ok=True))
        options = list(converter.options)
        if self.case.embedder and self.case.embedder.dense:
            options.append("--sentence-transformers-dense-modules")
        pre = files.inspect(self.converted).metadata.get("tokenizer.ggml.pre", "default")
        path, type = self.path("theirs"), _GGUF_TYPES[self.case.dtype]
        if self.case.vision:
            llama_cpp.convert(folder, projector_of(path), type, "--mmproj")
        return llama_cpp.convert(folder, path, type, *options, pre_tokenizer=pre)

    @cached_property
    def text(self):
        (path := self.root / "text.txt").write_text(
            "\n\n".join(judging.PROSE[start : start + 300] for start in range(0, 12000, 300)),
            encoding="utf-8",
        )
        return path

    @cached_property
    def image(self):
        pixels = np.random.default_rng(0).integers(0, 256, (*self.case.vision.image, 3), np.uint8)
        return pytest.importorskip("PIL.Image").fromarray(pixels)

    def image_embeddings(self, reference):
        """What transformers makes of the image, with the reference's own image processor."""
        import torch
        from transformers.image_processing_base import ImageProcessingMixin
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        if self.case.vision.needs_torchvision:
            settings, _ = ImageProcessingMixin.get_image_processor_dict(reference.folder)
            scaled = (np.array(self.image) / 255 - settings["image_mean"]) / settings["image_std"]
            inputs = torch.tensor(scaled, dtype=torch.float32)
        else:
            processor = AutoImageProcessor.from_pretrained(reference.folder)
            inputs = processor(images=self.image, do_resize=False, return_tensors="pt")
        with torch.no_grad():
            embeddings = self.case.vision.embed(reference.model, inputs)
        return embeddings.reshape(-1, embeddings.shape[-1]).numpy()

    @cached_property
    def statistics(self):
        path = self.root / "statistics.safetensors"
        self.assert_quiet(files.calibrate(self.folder, path, text=self.text, tokens=512))
        return path

    def assert_quiet(self, result):
        """A command succeeded, with no warning but those that the case expects."""
        expected = (*self.case.warnings, "llama.cpp skips the normalizer NFC")
        alarms = [
            finding
            for finding in findings_in(result)
            if finding["severity"] != "note"
            and not any(re.search(pattern, finding["message"]) for pattern in expected)
        ]
        assert not alarms, "\n".join(f"{alarm['code']}: {alarm['message']}" for alarm in alarms)
        assert result.ok

    def assert_computes_alike(self, path, build):
        """llama.cpp gets from the file what transformers gets from the folder."""
        if not self.case.embedder:
            judging.assert_predicts_alike(self.reference, path, build)
            return
        for sentence, expected in zip(SENTENCES, self.embeddings, strict=True):
            actual = llama_cpp.embedding(path, sentence, build)
            assert np.linalg.norm(actual - expected) < MAX_DISTANCE
