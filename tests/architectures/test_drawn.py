"""Whatever a config's settings, qtool writes a right file or refuses.

Every change in a case's `draws` is tried, in a seeded combination with changes of other topics.
A refusal says nothing about the other changes of its combination, so those are tried one by one.
"""

import os
import random
from dataclasses import replace

import pytest

from qtool import QtoolError, files
from tests.architectures.case import changed
from tests.architectures.families import CASES
from tests.architectures.specimen import Specimen
from tests.support import judging

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


def combinations(case):
    """Each has at most one change of each topic, and a build of llama.cpp to judge it."""
    draw = random.Random(f"{case.name} {os.environ.get('QTOOL_SEED', 0)}")
    count = max(map(len, case.draws.values()), default=0)
    topics = [
        draw.sample([*changes, *[None] * (count - len(changes))], count)
        for changes in case.draws.values()
    ]
    for number, row in enumerate(zip(*topics, strict=True)):
        changes = [change for change in row if change]
        yield pytest.param(case, changes, draw.choice(case.builds), id=f"{case.name}-{number}")


@pytest.mark.parametrize(
    ("case", "changes", "build"), [drawn for case in CASES for drawn in combinations(case)]
)
def test_a_right_file_or_a_refusal(case, changes, build, tmp_path):
    pytest.importorskip("transformers")
    merged = {key: value for change in changes for key, value in change.items()}
    if not is_judged(case, merged, build, tmp_path / "all") and len(changes) > 1:
        for number, change in enumerate(changes):
            is_judged(case, change, build, tmp_path / str(number))


def is_judged(case, change, build, root):
    """Whether a file was made and found right. A wrong one fails the test."""
    print(f"In {root.name}/, with {change}:")
    # Written verbatim, the config keeps its old spellings and lacks its absent keys.
    specimen = Specimen(replace(case, config=changed(case.config, change), verbatim=True), root)
    try:
        folder = specimen.folder
    except Exception as error:
        print(f"  transformers cannot make this model: {error!r:.200}")
        return False
    try:
        files.quantize(folder, path := specimen.path("exact"), type="F32")
    except QtoolError as error:
        print(f"  refused: {error}")
        assert not any(path.parent.iterdir())
        return False
    try:
        _ = specimen.embeddings if case.embedder else specimen.reference.logits([1, 2, 3])
    except Exception as error:
        print(f"  transformers cannot run this model: {error!r:.200}")
        return False
    config = specimen.reference.model.config.get_text_config()
    limits = config.max_position_embeddings, getattr(config, "sliding_window", None), case.context
    assert judging.context_length(path) >= min(filter(None, limits))
    specimen.assert_computes_alike(path, build)
    return True
