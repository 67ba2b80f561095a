"""The names that tensors have in the GGUF file of every language model."""

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
