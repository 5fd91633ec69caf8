"""What this machine is, and whether it computes the right numbers."""

from gabctl.checkup.machine import describe_machine, gpu_advice
from gabctl.checkup.numbers import Check, all_checks, check_training, require_right_numbers
