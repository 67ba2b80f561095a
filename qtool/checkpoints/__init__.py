"""Whole checkpoints, in one file or a folder: opening them and writing them."""
