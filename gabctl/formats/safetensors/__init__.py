"""The safetensors container, and the models that are kept in it."""
