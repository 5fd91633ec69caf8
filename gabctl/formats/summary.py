"""What `inspect` says of a model, from its header alone."""

from typing import Any, get_args

from gabctl import ops
from gabctl.formats.model_file import ModelFile
from gabctl.formats.provenance import named_family, provenance_of
from gabctl.formats.safetensors.model import layouts
from gabctl.model import ModelConfig, count_parameters, tensors

_SIZES = "layers", "dim", "heads", "kv_heads", "head_dim", "hidden", "context", "vocab", "experts"


def weight_bytes(config: ModelConfig, dtype: str) -> int:
    return sum(
        layout.nbytes
        for name, tensor in tensors(config).items()
        for layout in layouts(name, tensor.shape, dtype if tensor.is_matrix else "f32").values()
    )


def cache_bytes(config: ModelConfig, dtype: str) -> int:
    """The keys and values of one full context. They are 16-bit unless the weights are float32."""
    return 2 * config.layers * config.context * config.kv_heads * config.head_dim * (4 if dtype == "f32" else 2)


def describe_model(file: ModelFile) -> dict[str, Any]:
    config, vocabulary, provenance = file.config, file.vocabulary, provenance_of(file)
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
        "parameters": count_parameters(config),
        "active_parameters": count_parameters(config, active=True),
        "weight_bytes": weight_bytes(config, file.dtype),
        "cache_bytes": cache_bytes(config, file.dtype),
        "memory_bytes": weight_bytes(config, file.dtype) + cache_bytes(config, file.dtype),
        "memory_bytes_by_dtype": {
            dtype: weight_bytes(config, dtype) + cache_bytes(config, dtype) for dtype in get_args(ops.Dtype.__value__)
        },
        **{name: provenance.scores.get(name) for name in ("step", "tokens", "val_loss")},
    }
