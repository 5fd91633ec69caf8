"""A stored model as the start of training. Each mapped part is let go once it is read, so no second copy builds up."""

import zlib

import mlx.core as mx

from gabctl import ops
from gabctl.formats import StoredModel
from gabctl.formats.memory_maps import release, row_major
from gabctl.formats.model_file import parts


def trainable(weight: ops.Stored) -> mx.array:
    """A float32 copy that training may change."""
    copy = ops.own(ops.to_float32(weight))
    for part in weight if isinstance(weight, tuple) else (weight,):
        release(part)
    return copy


def fingerprint(model: StoredModel) -> str:
    """Equal for the same values, in any file format."""
    checksum = 0
    for _, part, _ in parts(model, None):
        checksum = zlib.crc32(row_major(ops.to_float32(part)).data, checksum)
        release(part)
    return f"{checksum:08x}"
