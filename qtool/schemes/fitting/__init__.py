"""Choosing parameters for real values, and encoding with them."""
