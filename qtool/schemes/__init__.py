"""Encodings: what codes mean, and how parameters are chosen for them."""
