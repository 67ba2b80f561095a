"""`--max-size`, `--max-bits` and `--max-kl`: each tensor's type, by its size and predicted KL."""
