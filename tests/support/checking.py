"""Running `check`, and reading its findings."""

from tests.support.helpers import run


def checked(path, *options):
    outcome = run("check", path, "--json", *options, status=None)
    assert outcome.status == (0 if outcome.json["ok"] else 1), outcome.err
    return outcome.json


def found(result):
    """Severity and code of each finding, by tensor; those of whole files are under None."""
    return {
        entry.get("name"): [f"{f['severity']} {f['code']}" for f in entry["findings"]]
        for entry in (result, *result["tensors"])
        if entry["findings"]
    }
