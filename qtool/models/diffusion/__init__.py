"""Diffusion models: `families` is the table of them, and `recognising` finds one by its names."""
