"""From a model and options to a plan: which tensors change, to which types, in which size."""
