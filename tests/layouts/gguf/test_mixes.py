"""Each mix gives each tensor the type that llama-quantize does, in models deep enough to tell."""

import struct
from dataclasses import dataclass, field

import numpy as np
import pytest

from qtool.layouts.producers.gguf.mixes import MIXES
from tests.support import llama_cpp
from tests.support.container_files import write_gguf
from tests.support.model_folders import planned_types

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

SEPARATE = ("attn_q", "attn_k", "attn_v")
#: Matrices for which some architecture has a rule of its own.
SINGLED_OUT = (
    *("attn_gate", "attn_ve_gate", "mudd_up", "ffn_latent_up", "ffn_router_a", "cca_conv_grp"),
    *("attn_q_a", "attn_q_b", "attn_kv_a_mqa", "nextn.eh_proj", "hc_attn_fn", "ssm_beta"),
    *("ssm_f_a", "ssm_g_b", "indexer.attn_q_b", "indexer.attn_k", "indexer.proj"),
    *("indexer_compressor_ape", "attn_conv", "attn_clip", "attn_res_query", "attn_rel_bias"),
    *("loop_in", "stream_embd", "attn_pass_lora", "ffn_exp_embd", "ssm_conv1d", "laurel_l"),
)


@dataclass
class Skeleton:
    """Enough of a model for llama-quantize to plan for."""

    architecture: str
    layers: int
    heads: int = 8
    key_heads: int | list[int] = 8
    experts: int = 0
    width: int = 256
    tied: bool = False
    matrices: tuple[str, ...] = SEPARATE
    #: Matrices with one part for each head, as in latent attention.
    by_head: tuple[str, ...] = ()
    keys: dict = field(default_factory=dict)

    def shapes(self):
        layer = dict.fromkeys((*self.matrices, "attn_output"), (2, self.width))
        layer |= dict.fromkeys(self.by_head, (2, 2, 256)) | {"attn_norm": (self.width,)}
        for part in ("gate", "up", "down"):
            if self.experts:
                layer[f"ffn_{part}_exps"] = (self.experts, 2, 256)
            layer[f"ffn_{part}_shexp" if self.experts else f"ffn_{part}"] = (2, 256)
        if self.experts:
            layer["ffn_gate_inp"] = (self.experts, self.width)
        shapes = {f"blk.{n}.{name}": s for n in range(self.layers) for name, s in layer.items()}
        ends = ["token_embd"] if self.tied else ["token_embd", "output"]
        return shapes | dict.fromkeys(ends, (2, self.width))

    def write(self, path):
        keys = {
            "block_count": self.layers,
            "context_length": 64,
            "embedding_length": self.width,
            "feed_forward_length": 256,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.key_heads,
            "attention.layer_norm_epsilon": 1e-5,
            "attention.layer_norm_rms_epsilon": 1e-5,
        }
        if self.experts:
            keys |= {"expert_count": self.experts, "expert_used_count": 2}
            keys |= {"expert_feed_forward_length": 256}

        def add_keys(writer):
            adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
            for key, value in (keys | self.keys).items():
                adders.get(type(value), writer.add_bool)(f"{self.architecture}.{key}", value)

        tensors = {f"{name}.weight": np.ones(s, np.float16) for name, s in self.shapes().items()}
        return write_gguf(path, tensors, add_keys, self.architecture)[0]


def write_imatrix(path, skeleton):
    """One entry is enough to plan with."""
    name = f"blk.0.ffn_down{'_shexp' if skeleton.experts else ''}.weight".encode()
    entry = struct.pack("<ii", 1, len(name)) + name + struct.pack("<ii256f", 1, 256, *[1] * 256)
    path.write_bytes(entry)
    return path


LATENT = {"attention.q_lora_rank": 256, "attention.kv_lora_rank": 256, "expert_shared_count": 1}
SKELETONS = {
    "dense": Skeleton("llama", 17),
    "grouped": Skeleton("qwen3", 9, key_heads=2, tied=True),
    "narrow": Skeleton("llama", 9, heads=9, key_heads=3, width=576, tied=True),
    "70b": Skeleton("llama", 80, key_heads=1),
    "eight experts": Skeleton("llama", 16, key_heads=2, experts=8),
    "many experts": Skeleton("qwen3moe", 9, key_heads=1, experts=16),
    "fused": Skeleton("phi3", 9, matrices=("attn_qkv",)),
    "fused with a gate": Skeleton("qwen3", 9, matrices=("attn_qkv_gate",)),
    "falcon": Skeleton("falcon", 17, key_heads=1, matrices=("attn_qkv",)),
    "no attention first": Skeleton("qwen3", 9, key_heads=[0, 1, 1] * 3),
    "latent attention, with a draft layer": Skeleton(
        "deepseek2",
        9,
        key_heads=1,
        experts=16,
        matrices=("attn_q_a", "attn_q_b", "attn_kv_a_mqa"),
        by_head=("attn_k_b", "attn_v_b"),
        keys=LATENT | {"nextn_predict_layers": 1},
    ),
    "no rules of its own": Skeleton("qwen3", 2, matrices=SEPARATE + SINGLED_OUT),
}
#: Keys without which llama.cpp does not load the architectures below. Their values matter little.
NEEDED = LATENT | {
    "activation.situ_beta": 1.0,
    "activation.situ_linear_beta": 1.0,
    "attention.indexer.head_count": 2,
    "attention.indexer.key_length": 32,
    "attention.indexer.kpool": 2,
    "attention.indexer.top_k": 8,
    "attention.key_length_mla": 32,
    "attention.value_length_mla": 32,
    "attention.sliding_window": 16,
    "attention.sliding_window_pattern": [True, False],
    "attn_res.block_size": 2,
    "expert_gating_func": 2,
    "expert_weights_norm": True,
    "expert_weights_scale": 1.0,
    "final_logit_softcapping": 30.0,
    "hyper_connection.count": 4,
    "hyper_connection.epsilon": 1e-6,
    "hyper_connection.sinkhorn_iterations": 2,
    "kda.head_dim": 32,
    "logit_scale": 1.0,
    "moe_latent_size": 32,
    "post_norm_epsilon": 1e-6,
    "rope.freq_base_swa": 1e4,
    "router_hidden_size": 32,
    "ssm.conv_kernel": 2,
}


@pytest.mark.parametrize("name", ["glm5-next", "kimi-k31", "muse-spark", "xing4_0", "zaya1"])
def test_an_architectures_own_rules(name, tmp_path):
    keys = NEEDED | ({"expert_used_count": 1} if name == "zaya1" else {})
    matrices = {"matrices": SEPARATE + SINGLED_OUT, "by_head": ("attn_k_b", "attn_v_b")}
    skeleton = Skeleton(name, 2, key_heads=2, experts=4, keys=keys, **matrices)
    source = skeleton.write(tmp_path / "float.gguf")
    for mix in ("Q3_K_M", "MXFP4_MOE", "BF16"):
        assert planned_types(source, mix) == llama_cpp.planned_types(source, mix), mix


@pytest.mark.parametrize("model", SKELETONS)
def test_every_mix_gives_llama_quantizes_types(model, tmp_path):
    source = SKELETONS[model].write(tmp_path / "float.gguf")
    imatrix = write_imatrix(tmp_path / "imatrix.dat", SKELETONS[model])
    for mix in sorted({mix.name for mix in MIXES.values()} - {"MXFP4"}):
        if mix.startswith(("IQ1", "IQ2", "IQ3")):
            theirs = llama_cpp.planned_types(source, mix, "--imatrix", imatrix)
            assert planned_types(source, mix, calibration=imatrix) == theirs, mix
        else:
            assert planned_types(source, mix) == llama_cpp.planned_types(source, mix), mix


def test_a_pure_mix_has_one_type(tmp_path):
    source = SKELETONS["eight experts"].write(tmp_path / "float.gguf")
    theirs = llama_cpp.planned_types(source, "Q4_K_M", "--pure")
    assert planned_types(source, "Q4_K_M", pure=True) == theirs


def test_calibration_counts_as_an_imatrix(tmp_path):
    source = SKELETONS["dense"].write(tmp_path / "float.gguf")
    imatrix = write_imatrix(tmp_path / "imatrix.dat", SKELETONS["dense"])
    for mix in ("Q4_0", "Q5_0", "IQ4_XS"):
        theirs = llama_cpp.planned_types(source, mix, "--imatrix", imatrix)
        assert planned_types(source, mix, calibration=imatrix) == theirs
        assert planned_types(source, mix) != theirs
