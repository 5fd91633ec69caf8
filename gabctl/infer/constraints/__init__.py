"""Constrained decoding: holding an answer to a JSON schema, a few choices or a tool call, through llguidance."""

from gabctl.infer.constraints.constraint import LEAD, Constraint
from gabctl.infer.constraints.schemas import json_rule
