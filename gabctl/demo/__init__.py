"""The built-in corpus and recipes that `gabctl demo` learns from."""

from gabctl.demo.folder import examples, write_inputs
