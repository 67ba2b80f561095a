"""The terms in which an architecture is written down: rules for its tensors and for its keys."""
