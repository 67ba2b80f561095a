"""A model as mlx-lm 0.32 loads it, and back. `families` has what differs between its models."""
