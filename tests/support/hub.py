"""Public models from the Hugging Face hub, through its cache."""

from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import pytest

WANTED = ("*.json", "*.txt", "README.md", "model.safetensors")


@cache
def download(repository):
    """The folder with a model's weights, config and tokenizer."""
    hub = pytest.importorskip("huggingface_hub")
    for name in hub.list_repo_files(repository):
        if "/" not in name and any(fnmatchcase(name, glob) for glob in WANTED):
            hub.hf_hub_download(repository, name)
    return Path(hub.hf_hub_download(repository, "config.json")).parent


def download_files(repository, *files):
    """The paths of some files of a repository."""
    hub = pytest.importorskip("huggingface_hub")
    return [Path(hub.hf_hub_download(repository, file)) for file in files]
