"""A model as mlx-lm 0.32 loads it, and back. `families.py` has what differs between its models."""
