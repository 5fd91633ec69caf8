"""Causal attention with RoPE, its KV cache, and the recorded decode step."""

from gabctl.ops.cpu.attention.kv_cache import copy_cache
from gabctl.ops.cpu.attention.layer import attention
from gabctl.ops.cpu.attention.recording import decoder
