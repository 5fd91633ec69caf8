"""The export to mlx-lm. `modeling_gab.py` is copied into it; gabctl never imports that."""
