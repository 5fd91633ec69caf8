"""The export to GGUF, for llama.cpp and the programs built on it."""
