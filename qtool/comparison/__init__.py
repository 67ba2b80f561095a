"""How far one checkpoint is from another, and why."""
