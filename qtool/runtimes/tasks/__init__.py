"""What each kind of model is run for: its inputs, its loss and its score."""
