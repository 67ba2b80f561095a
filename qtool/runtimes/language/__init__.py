"""Running a causal language model in transformers, on weights that qtool reads."""
