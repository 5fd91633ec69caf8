"""What this machine is, whether it computes the right numbers, and how fast."""

from gabctl.checkup.machine import describe_machine, gpu_advice
from gabctl.checkup.numbers import Check, all_checks, check_training, require_right_numbers
from gabctl.checkup.speed import speeds, timed_model
