"""Running GGUF files in llama.cpp's own programs."""
