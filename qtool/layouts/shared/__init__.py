"""Pieces that several producers use."""
