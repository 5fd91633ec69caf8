"""What `inspect` says of a model, from its header alone."""

from typing import Any, get_args

from gabctl import ops
from gabctl.formats.memory_maps import arrays_of
from gabctl.formats.model_file import ModelFile
from gabctl.formats.provenance import named_family, provenance_of
from gabctl.formats.safetensors.model import layouts
from gabctl.model import ModelConfig, count_parameters, tensors

_SIZES = "layers", "dim", "heads", "kv_heads", "head_dim", "hidden", "context", "vocab", "experts"
_CACHE_TOKENS = 4096  # a long conversation. A cache grows with its tokens, and few fill a context of 131,072


def weight_bytes(config: ModelConfig, dtype: str) -> int:
    return sum(
        layout.nbytes
        for name, tensor in tensors(config).items()
        for layout in layouts(name, tensor.shape, dtype if tensor.is_matrix else "f32").values()
    )


def _cache_bytes(config: ModelConfig, dtype: str, tokens: int) -> int:
    """Keys and values are 16-bit unless the weights are float32."""
    return 2 * config.layers * tokens * config.kv_heads * config.head_dim * (4 if dtype == "f32" else 2)


def describe_model(file: ModelFile) -> dict[str, Any]:
    config, vocabulary, provenance = file.config, file.vocabulary, provenance_of(file)
    tokens = min(config.context, _CACHE_TOKENS)
    dtypes = get_args(ops.Dtype.__value__)
    weights = {dtype: weight_bytes(config, dtype) for dtype in (*dtypes, file.dtype)}
    if file.dtype == "q4":  # each tensor may have bits of its own
        weights["q4"] = sum(array.nbytes for weight in file.stored().weights.values() for array in arrays_of(weight))
    memory = {dtype: size + _cache_bytes(config, dtype, tokens) for dtype, size in weights.items()}
    return {
        "kind": "model",
        "path": str(file.files[0]),
        "format": file.format,
        "router": file.router,
        "family": named_family(config, provenance),
        "base_model": file.origin and file.origin.name,
        "license": file.origin and (file.origin.license_name or file.origin.license),
        "sampling": dict(file.sampling),
        **{name: getattr(config, name) for name in _SIZES},
        "experts_per_token": config.experts_per_token if config.experts else None,
        "vocabulary_size": vocabulary and vocabulary.size,
        "vocabulary_fingerprint": vocabulary and vocabulary.fingerprint,
        "dtype": file.dtype,
        "calibrated": bool(file.calibration),
        "parameters": count_parameters(config),
        "active_parameters": count_parameters(config, active=True),
        "weight_bytes": weights[file.dtype],
        "cache_tokens": tokens,
        "cache_bytes": _cache_bytes(config, file.dtype, tokens),
        "memory_bytes": memory[file.dtype],
        "memory_bytes_by_dtype": {dtype: memory[dtype] for dtype in dtypes},
        **{name: provenance.scores.get(name) for name in ("step", "tokens", "val_loss")},
    }
