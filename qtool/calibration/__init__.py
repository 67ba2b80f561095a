"""Files that say what errors in weights cost: qtool's statistics, and llama.cpp's imatrices."""
