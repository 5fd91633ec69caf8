"""The export to Transformers. The `*_gab` modules are copied into it; gabctl never imports them."""
