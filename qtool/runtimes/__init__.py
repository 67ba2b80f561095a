"""The only code that knows torch, transformers, onnxruntime or LiteRT."""
