"""From a source's name to its logical tensors."""
