"""`--max-size` and `--max-bits`: each tensor's type, for the least predicted KL that fits."""
