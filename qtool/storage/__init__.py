"""Bytes by range from a source, and files and folders that appear whole or not at all."""
