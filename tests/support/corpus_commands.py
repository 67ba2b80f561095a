"""Running a corpus case that is a command line with its right outcome."""

import contextlib
from pathlib import Path

import numpy as np

from tests.support.helpers import read_safetensors, run


def assert_outcome(case, folder):
    """Run the case's `args` in the empty `folder`, and hold the outcome to each of its fields."""
    home = case["root"].resolve() / case["name"]
    arguments = [argument.replace("{case}", str(home)) for argument in case["args"]]
    with contextlib.chdir(folder):
        outcome = run(*arguments, status=None)
    said = outcome.out + outcome.err
    assert outcome.status in case["status"], said
    assert not [word for word in case.get("mentions", ()) if word not in said], said
    if outcome.status == 2:
        assert not list(Path(folder).iterdir()), "a refusal left something behind"
    if outcome.status == 0 and case.get("output"):
        actual = read_safetensors(Path(folder, case["output"]))
        assert not actual.keys() & set(case.get("absent", ()))
        expected = read_safetensors(home / case["expected"].replace("{case}", str(home)))
        assert expected and expected.keys() <= actual.keys()
        for name, values in expected.items():
            assert actual[name].shape == values.shape, name
            ours, theirs = actual[name].astype(np.float64), values.astype(np.float64)
            np.testing.assert_allclose(ours, theirs, 0, case.get("max_abs", 0), err_msg=name)
    return outcome
