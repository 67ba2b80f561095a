"""What a tensor is for, as far as its name tells, in a checkpoint or in a GGUF file."""

import re
from enum import Enum, auto
from functools import lru_cache

from qtool.models.kinds import layer_of


class Role(Enum):
    #: The table with a row for each token, which the output head may share.
    TOKEN_EMBEDDING = auto()
    #: Any other table that is looked up and not multiplied, such as that of positions.
    EMBEDDING = auto()
    #: The last layer, which gives logits or the scores of classes.
    HEAD = auto()
    #: What chooses among the experts of a mixture.
    ROUTER = auto()
    #: A part of one routed expert.
    EXPERT = auto()
    #: One matrix of all a layer's routed experts, stacked along the first axis.
    STACKED_EXPERTS = auto()
    OTHER = auto()


EMBEDDINGS = (Role.TOKEN_EMBEDDING, Role.EMBEDDING)

#: Output heads that may share the embedding's weight, and then have no tensor to show their name.
TIED_HEADS = (
    *("lm_head", "lm_head.decoder", "lm_head.out_proj", "generator_lm_head", "lm_loss", "decoder"),
    *("predictions.decoder", "entity_predictions.decoder", "pred_layer.proj", "embed_out"),
    *("proj_out", "output_projection", "unembedding_projection", "vocab_projector"),
)

#: A module has the first role whose pattern matches all of its name.
_MODULES = {
    Role.HEAD: re.compile(
        r"(.*\.)?(\w*lm_head|embed_out|unembed|classifier|score|qa_outputs|final_layer)(\..*)?"
        r"|(\D*\.)?(head|output|output_layer|proj_out)"
    ),
    Role.TOKEN_EMBEDDING: re.compile(
        r"(.*\.)?(wte|shared|embed_(tokens|in)|(word|tok)_embeddings|token_embd)"
        r"|(model|backbone)\.(embed|embeddings?)"
    ),
    Role.EMBEDDING: re.compile(
        r"(.*\.)?(\w*emb\w*|wpe|codebook\w*|\w*_(bias|token|ape)|bias_values|pe_k"
        r"|mask_tokens|query_feat|queries_features|reference_points)(\.\d+)*",
        re.I,
    ),
    Role.ROUTER: re.compile(
        r"(.*\.)?(gate|\w*router\w*|shared_expert_gate|ffn_gate_inp\w*)(\.(layer|wg|proj))?"
    ),
    Role.STACKED_EXPERTS: re.compile(r"(.*\.)?(\w+_exps|experts(\.\w+_proj)?)"),
}
_EXPERT_NUMBER = re.compile(r"(?:^|(?<=\.))experts\.(\d{1,9})\.")


@lru_cache(1024)
def role_of(name: str) -> Role:
    """The role of a tensor, given its whole name such as `lm_head.weight`."""
    if is_expert(name):
        return Role.EXPERT
    module = module_of(name)
    return next((role for role, names in _MODULES.items() if names.fullmatch(module)), Role.OTHER)


def module_of(name: str) -> str:
    """The module that holds a tensor."""
    return name.rpartition(".")[0]


def is_expert(name: str) -> bool:
    """Whether a tensor or a module belongs to one routed expert of a mixture."""
    return bool(_EXPERT_NUMBER.search(name))


def without_expert(name: str, placeholder: str = "{}.") -> str:
    """The name with a placeholder for the number of its expert, so the same for all of them."""
    return _EXPERT_NUMBER.sub(f"experts.{placeholder}", name)


def may_be_tied(name: str) -> bool:
    """Whether a model may share this weight with another, and so store only one of the two."""
    if not name.endswith(".weight") or layer_of(name.lstrip("0123456789")) is not None:
        return False
    is_head = f".{module_of(name)}".endswith(("head", *(f".{head}" for head in TIED_HEADS)))
    return is_head or role_of(name) in (*EMBEDDINGS, Role.HEAD)
