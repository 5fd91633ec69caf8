"""Each operation in plain MLX: the specification, and what a GPU runs."""
