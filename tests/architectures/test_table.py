"""The table of architectures and the cases that test it."""

from qtool.models.architectures import ARCHITECTURES
from tests.architectures.families import CASES


def test_every_architecture_has_a_case():
    assert {case.architecture for case in CASES} == set(ARCHITECTURES)


def test_every_architecture_has_settings_to_draw():
    assert {case.architecture for case in CASES if case.draws} == set(ARCHITECTURES)


def test_cases_have_names_of_their_own():
    assert len({case.name for case in CASES}) == len(CASES)
