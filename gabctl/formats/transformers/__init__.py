"""The export to Transformers. `configuration_gab` and `modeling_gab` are copied into it; gabctl never imports them."""
