"""The export to Ollama."""
