"""Whatever a config's settings and the tokenizer, qtool writes a right file or refuses.

Every change in a case's `draws` is tried, in a seeded combination with changes of other topics,
and now and then with another family's tokenizer. Run with `-rP` to see what was refused.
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
from tests.support.tokenizers import KINDS

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

CHAT_TOKENIZERS = [name for name, kind in KINDS.items() if kind.turn]


def combinations(case):
    """Each has at most one change of each topic, and a build of llama.cpp to judge it."""
    draw = random.Random(f"{case.name} {os.environ.get('QTOOL_SEED', 0)}")
    count = max(map(len, case.draws.values()))
    tokenizers = [] if case.embedder else draw.sample(CHAT_TOKENIZERS, min(count, 3))
    topics = [*case.draws.values(), [{"tokenizer": kind} for kind in tokenizers]]
    shuffled = [draw.sample([*topic, *[None] * (count - len(topic))], count) for topic in topics]
    for number, row in enumerate(zip(*shuffled, strict=True)):
        changes = [change for change in row if change]
        yield pytest.param(case, changes, draw.choice(case.builds), id=f"{case.name}-{number}")


@pytest.mark.parametrize("case", [case for case in CASES if case.draws], ids=lambda case: case.name)
def test_with_no_change_the_file_is_right(case, tmp_path):
    """Or every combination might be refused or passed over, and prove nothing."""
    pytest.importorskip("transformers")
    assert verdict(case, [], case.builds[0], tmp_path) == "right"


@pytest.mark.parametrize(
    ("case", "changes", "build"),
    [drawn for case in CASES if case.draws for drawn in combinations(case)],
)
def test_a_right_file_or_a_refusal(case, changes, build, tmp_path):
    pytest.importorskip("transformers")
    faults = faults_among(case, changes, build, tmp_path)
    assert not faults, "\n".join(faults)


def faults_among(case, changes, build, root):
    """Unless the file is right, each half of the changes is tried on its own.

    So a change that is refused hides no other, and a fault is pinned on as few as can be.
    """
    fault = None
    try:
        found = verdict(case, changes, build, root)
    except AssertionError as error:
        found = fault = f"wrong in {build}, in {root}, with {changes}: {error}"
    print(f"{changes}: {found}")
    if found == "right" or len(changes) == 1:
        return [fault] if fault else []
    middle = len(changes) // 2
    faults = faults_among(case, changes[:middle], build, root / "a")
    faults += faults_among(case, changes[middle:], build, root / "b")
    return faults or ([fault] if fault else [])


def verdict(case, changes, build, root):
    """What became of a model with these changes, in words. A wrong file fails an assertion."""
    merged = {key: value for change in changes for key, value in change.items()}
    tokenizer = merged.pop("tokenizer", case.tokenizer)
    # Written verbatim, the config keeps its old spellings and lacks its absent keys.
    drawn = replace(case, config=changed(case.config, merged), tokenizer=tokenizer, verbatim=True)
    specimen = Specimen(drawn, root)
    try:
        folder = specimen.folder
    except Exception as error:
        return f"transformers cannot make it: {error!r:.200}"
    try:
        files.quantize(folder, path := specimen.path("exact"), type="F32")
    except QtoolError as error:
        assert not any(path.parent.iterdir())
        return f"refused: {error}"
    try:
        _ = specimen.embeddings if case.embedder else specimen.reference.logits([1, 2, 3])
    except Exception as error:
        return f"transformers cannot run it: {error!r:.200}"

    config = specimen.reference.model.config.get_text_config()
    limits = config.max_position_embeddings, getattr(config, "sliding_window", None), case.context
    assert judging.context_length(path) >= min(filter(None, limits))
    if tokenizer != case.tokenizer:
        loaded = specimen.reference.tokenizer
        if " the end" not in loaded.decode(loaded.encode("in the end")):
            return "transformers forces a class of another kind on the tokenizer, and garbles text"
        judging.assert_tokenizes_alike(specimen.reference, path, build)
        judging.assert_prints_alike(specimen.reference, path, build)
        judging.assert_stops_alike(specimen.reference, path, build)
    specimen.assert_computes_alike(path, build)
    return "right"
