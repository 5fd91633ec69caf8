"""The built-in corpus and recipes that `gabctl demo` learns from."""

from gabctl.demo.corpus import examples
from gabctl.demo.folder import write_inputs
