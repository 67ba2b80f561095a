"""The names of GGUF's keys for a tokenizer."""

MODEL = "tokenizer.ggml.model"
PRE = "tokenizer.ggml.pre"
TOKENS = "tokenizer.ggml.tokens"
TYPES = "tokenizer.ggml.token_type"
SCORES = "tokenizer.ggml.scores"
MERGES = "tokenizer.ggml.merges"
TOKEN_TYPE_COUNT = "tokenizer.ggml.token_type_count"

#: By transformers' word for each role. llama.cpp does spell "seperator" so.
ROLE_KEYS = {
    "bos": "tokenizer.ggml.bos_token_id",
    "eos": "tokenizer.ggml.eos_token_id",
    "unk": "tokenizer.ggml.unknown_token_id",
    "sep": "tokenizer.ggml.seperator_token_id",
    "pad": "tokenizer.ggml.padding_token_id",
    "mask": "tokenizer.ggml.mask_token_id",
}
STOP_KEYS = (ROLE_KEYS["eos"], "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")
ADD_BOS = "tokenizer.ggml.add_bos_token"
ADD_EOS = "tokenizer.ggml.add_eos_token"
ADD_SEP = "tokenizer.ggml.add_sep_token"

SPACE_PREFIX = "tokenizer.ggml.add_space_prefix"
COLLAPSE_SPACES = "tokenizer.ggml.remove_extra_whitespaces"
CHARSMAP = "tokenizer.ggml.precompiled_charsmap"
#: b9222 disregards these five.
CLEAN_SPACES = "tokenizer.ggml.clean_spaces"
PREPEND_SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"
NFC_KEY = "tokenizer.ggml.normalizer.nfc"
LOWERCASE_KEY = "tokenizer.ggml.normalizer.lowercase"
STRIP_ACCENTS_KEY = "tokenizer.ggml.normalizer.strip_accents"
#: qtool's own, for the way back to a folder: the tokens that swallow the white space beside them.
LSTRIP = "tokenizer.ggml.lstrip_token_ids"
RSTRIP = "tokenizer.ggml.rstrip_token_ids"

TEMPLATE = "tokenizer.chat_template"
TEMPLATE_NAMES = "tokenizer.chat_templates"
