"""A tensor has the same role under a checkpoint's name and under GGUF's."""

import pytest

from qtool.models.roles import Role, may_be_tied, role_of, without_expert

NAMES = {
    Role.TOKEN_EMBEDDING: "model.embed_tokens.weight transformer.wte.weight token_embd.weight "
    "gpt_neox.embed_in.weight bert.embeddings.word_embeddings.weight backbone.embeddings.weight",
    Role.EMBEDDING: "transformer.wpe.weight position_embd.weight per_layer_token_embd.weight "
    "model.embed_tokens_per_layer.weight",
    Role.HEAD: "lm_head.weight embed_out.weight output.weight classifier.dense.weight",
    Role.ROUTER: "model.layers.0.mlp.gate.weight blk.0.ffn_gate_inp.weight h.0.mlp.router.bias",
    Role.EXPERT: "model.layers.0.mlp.experts.12.gate_proj.weight experts.0.w1.weight",
    Role.STACKED_EXPERTS: "blk.0.ffn_up_exps.weight model.layers.0.mlp.experts.gate_up_proj",
    Role.OTHER: "model.layers.0.mlp.gate_proj.weight blk.0.attn_output.weight output_norm.weight "
    "model.layers.0.mlp.shared_experts.up_proj.weight encoder.layer.0.output.weight",
}


@pytest.mark.parametrize("role", Role)
def test_roles(role):
    names = NAMES[role].split()
    assert {name: role_of(name) for name in names} == dict.fromkeys(names, role)


def test_only_an_experts_number_is_taken_out():
    assert without_expert("layers.3.experts.17.w2.weight") == "layers.3.experts.{}.w2.weight"
    assert without_expert("layers.3.shared_experts.0.weight") == "layers.3.shared_experts.0.weight"


def test_only_tables_and_heads_outside_the_layers_may_be_tied():
    assert all(map(may_be_tied, ("shared.weight", "cls.predictions.decoder.weight")))
    assert not any(map(may_be_tied, ("lm_head.bias", "h.0.embed.weight", "model.norm.weight")))
