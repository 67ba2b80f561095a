"""The only code that knows torch, transformers, onnxruntime, LiteRT or llama.cpp's programs.

For `evaluate` and `calibrate`, `streaming` runs any network a layer at a time, and `tasks` says
what a kind of model takes, what its loss is and how it is scored. `measuring` gathers statistics,
and `llama_cpp` runs GGUF files. For `trace`, `graphs` runs ONNX and TFLite models.
"""
