"""Calibrated `q4`: quantising that looks at the model at work."""

from gabctl.quantize.calibrator import Calibrator
from gabctl.quantize.text import read_text
