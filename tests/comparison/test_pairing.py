import shlex

import numpy as np
import pytest

from qtool.commands.compare import compare
from qtool.errors import QtoolError
from qtool.models.kinds import kind_of, layer_of
from tests.support.plain_quantization import checkpoint, codes, quantized, weights

W = weights((4, 8))


def paired(a, b, **options):
    return compare(*(checkpoint(dict.fromkeys(names, W)) for names in (a, b)), **options)


def test_a_tensor_on_one_side_fails_unless_allowed():
    result = paired("cab", "bdc")
    assert not result.ok
    found = [(t.name, codes(t)) for t in result.tensors]
    assert found == [("c", []), ("a", ["missing"]), ("b", []), ("d", ["extra"])]
    assert result.tensors[1].sqnr_db is None
    assert paired("cab", "bdc", allow_missing=True).ok


def test_comparing_nothing_is_a_failure():
    for result in (
        paired("ab", "cd", allow_missing=True),
        paired("", ""),
        paired("ab", "ab", exclude="*"),
    ):
        assert (result.ok, result.findings[0].code) == (False, "no_pairs")


def test_quantized_tensors_may_not_all_be_missed():
    b = checkpoint({"norm": W, "w.q": quantized(W, 8, (1, 0)).tensor})
    result = compare(checkpoint({"norm": W, "w": W}), b, allow_missing=True)
    assert (result.ok, codes(result)) == (False, ["no_pairs", "rename"])


def test_two_lone_tensors_pair():
    assert [(t.name, t.ok) for t in paired("a", "b").tensors] == [("a", True)]


def test_shapes_must_agree_whatever_the_gates():
    result = compare(checkpoint({"w": W}), checkpoint({"w": W[:2]}), atol=9, allow_missing=True)
    assert (result.ok, codes(result.tensors[0])) == (False, ["shape"])


@pytest.mark.parametrize(
    "rename", [[r"^m\.=", r"x(?=\d)(\d)=y\1"], {r"^m\.": "", "x": "y"}, r"^(m\.x|y)=z"]
)
def test_renames_apply_to_both_sides(rename):
    assert paired(["m.x1", "m.x2"], ["y2", "y1"], rename=rename).ok


@pytest.mark.parametrize(
    ("rename", "words"),
    [("ab", "REGEX=TEXT"), ("(=x", "not valid"), (r"a=\2", "not valid"), ("a=b", "'a' and 'b'")],
)
def test_bad_renames_are_refused(rename, words):
    with pytest.raises(QtoolError, match=words):
        paired("ab", "ab", rename=rename)


def test_a_rename_that_does_nothing_gets_a_warning():
    assert [note.code for note in paired("ab", "ab", rename="z=y").notes] == ["unused_rename"]


def test_globs_narrow_both_sides_and_need_match_only_one():
    assert paired("ab", "abc", exclude="c").ok
    assert [t.name for t in paired("abc", "abd", include=["a", "d"]).tensors] == ["a", "d"]
    renamed = paired(["m.a", "m.b"], "ab", rename=r"m\.=", include="m.a")
    assert [(t.name, t.ok) for t in renamed.tensors] == [("a", True)]
    with pytest.raises(QtoolError, match="matches no tensor"):
        paired("ab", "ab", include="z")


LAYERS = [
    f"model.layers.{i}.{part}.weight"
    for i in range(12)
    for part in ("self_attn.q_proj", "self_attn.k_proj", "mlp.up_proj", "ln_1")
]


@pytest.mark.parametrize(
    "change",
    [
        lambda name: name.removeprefix("model."),
        lambda name: "base_model." + name,
        lambda name: name + ":0",
        lambda name: name.replace(".weight", ".kernel"),
        lambda name: name.replace("self_attn", "attention"),
        lambda name: name.replace("_proj.", "_proj.base_layer."),
        lambda name: name.replace("model.layers", "transformer.h").replace("mlp", "ffn"),
        lambda name: "0.auto_model." + name,
    ],
)
def test_the_suggested_renames_pair_everything(change):
    other = [change(name) for name in LAYERS]
    for a, b in ((LAYERS, other), (other, LAYERS)):
        (finding,) = (f for f in paired(a, b).findings if f.code == "rename")
        options = shlex.split(finding.message.partition(", add ")[2])
        assert set(options[::2]) == {"--rename"}
        assert len(options) <= 8
        sides = (
            checkpoint({name: W * np.float32(n + 1) for n, name in enumerate(names)})
            for names in (a, b)
        )
        assert compare(*sides, rename=options[1::2], exact=True).ok


def test_a_rename_is_suggested_only_if_the_values_bear_it_out():
    def side(*parts):
        names = [f"layers.{n}.{part}.weight" for n in range(4) for part in parts]
        return {name: weights((16, 32), seed) for seed, name in enumerate(names)}

    a = side("self_attn.k_proj", "self_attn.v_proj")
    for b in (side("attn_k", "attn_v"), side("attn_v", "attn_k")):
        [finding] = [f for f in compare(*map(checkpoint, (a, b))).findings if f.code == "rename"]
        rules = shlex.split(finding.message.partition(", add ")[2])[1::2]
        assert compare(checkpoint(a), checkpoint(b), rename=rules, exact=True).ok
    others = {name: values[::-1] for name, values in side("attn_k", "attn_v").items()}
    assert codes(compare(checkpoint(a), checkpoint(others))) == ["no_pairs"]


def test_unrelated_names_get_no_suggestion():
    assert paired(["a", "position_ids"], ["a", "lm_head"]).findings == []


@pytest.mark.parametrize(
    ("name", "kind", "layer"),
    [
        ("model.layers.3.mlp.down_proj.weight", "mlp.down_proj.weight", 3),
        ("model.layers.12.mlp.experts.7.w1.weight", "mlp.experts.*.w1.weight", 12),
        ("h.0.ln_1.bias", "ln_1.bias", 0),
        ("features.10.weight", "features.*.weight", 10),
        ("lm_head.weight", "lm_head.weight", None),
    ],
)
def test_kinds(name, kind, layer):
    assert (kind_of(name), layer_of(name)) == (kind, layer)


def tied(head, config=None):
    table = weights((40, 16))
    whole = {"model.embed_tokens.weight": table, "norm": W, "lm_head.weight": head(table)}
    lacking = checkpoint({name: whole[name] for name in list(whole)[:2]})
    lacking.config = config or {}
    return checkpoint(whole), lacking


def test_a_tied_head_on_one_side_is_compared_with_the_embedding():
    sides = tied(lambda table: quantized(table, 4, (1, 0)).tensor)
    for result in (compare(*sides), compare(*sides[::-1])):
        assert (result.ok, result.summary.compared) == (True, 3)
        assert [note.code for note in result.notes] == ["tied"]


def test_a_head_that_is_not_tied_is_missing():
    for sides in (tied(lambda t: t[::-1]), tied(lambda t: t, {"tie_word_embeddings": False})):
        assert codes(compare(*sides).tensors[-1]) == ["missing"]
