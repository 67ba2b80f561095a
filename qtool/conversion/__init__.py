"""A model under the names, tensors and keys of GGUF, and back again."""
