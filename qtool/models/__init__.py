"""What a model is, whatever its storage: its config, and the role of each tensor."""
