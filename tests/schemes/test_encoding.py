"""Codes that are made on demand can be read in any order, and any number of times."""

import numpy as np
import pytest

import qtool
from qtool.arrays import InMemory, whole
from qtool.schemes.fitting.encoding import encode
from qtool.schemes.recipe import recipe_for
from qtool.schemes.settings import Settings
from tests.support.helpers import assert_same

WEIGHT = np.random.default_rng(0).normal(size=(12, 96)).astype(np.float32)
BOXES = [np.s_[3:5, 7:50], np.s_[0:12, 32:64], np.s_[4:8, 0:96], whole(WEIGHT.shape)]


@pytest.mark.parametrize("type", ["int8", "uint4", "qasymm8", "nvfp4"])
@pytest.mark.parametrize("first", BOXES)
@pytest.mark.parametrize("prepared", [False, True])
def test_any_box_at_any_time(type, first, prepared, small_pieces):
    expected = qtool.quantize(WEIGHT, type)
    scaled = encode(InMemory(WEIGHT), recipe_for(WEIGHT.shape, Settings(type=type)), None)
    if prepared:  # and the work that it asks for is never done
        list(scaled.codes.prepare())
    for box in (first, *BOXES):
        assert_same(scaled.values(box), qtool.dequantize(expected, dtype="float32")[box])


def test_scales_can_be_read_before_any_code():
    scaled = encode(InMemory(WEIGHT), recipe_for(WEIGHT.shape, Settings(type="int8")), None)
    assert_same(scaled.scale.load(), np.abs(WEIGHT).max(1, keepdims=True) / np.float32(127))
