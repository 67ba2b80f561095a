"""The configs of published models, which differ from the classes' defaults and from tiny cases."""

from math import prod

import pytest

from qtool.conversion.mlx.families import FAMILIES
from qtool.conversion.mlx.settings import setting_findings
from qtool.models.identify import model_of_folder
from tests.architectures.families import RELEASES


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_release_is_accepted_at_its_size(release):
    model = model_of_folder({"model_type": release.model_type, **release.config}, stored=())
    assert model.name == release.architecture
    findings = model.findings + model.header().findings
    assert [finding.message for finding in findings if finding.severity != "note"] == []
    shapes = {name: shape for rule in model.rules for name, shape in rule.sources.items()}
    assert sum(map(prod, shapes.values())) == release.values


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_release_that_mlx_lm_knows_is_not_refused(release):
    model = model_of_folder({"model_type": release.model_type, **release.config}, stored=())
    if family := FAMILIES.get(model.config.get("model_type")):
        findings = setting_findings(model, family)
        assert [finding.message for finding in findings if finding.severity == "error"] == []
