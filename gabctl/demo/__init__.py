"""The built-in corpus that `gabctl demo` learns from."""
