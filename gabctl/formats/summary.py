"""What `inspect` says of a model, from its header alone."""

from typing import Any

from gabctl.formats.model_file import ModelFile
from gabctl.formats.provenance import provenance_of
from gabctl.formats.safetensors.model import layouts
from gabctl.model import ModelConfig, count_parameters, family_of, tensors


def weight_bytes(config: ModelConfig, dtype: str) -> int:
    return sum(
        layout.nbytes
        for name, tensor in tensors(config).items()
        for layout in layouts(name, tensor.shape, dtype if tensor.is_matrix else "f32").values()
    )


def cache_bytes(config: ModelConfig, dtype: str) -> int:
    """The keys and values of one full context. They are 16-bit unless the weights are float32."""
    return 2 * config.layers * config.context * config.heads * config.head_dim * (4 if dtype == "f32" else 2)


def describe_model(file: ModelFile) -> dict[str, Any]:
    config, vocabulary, scores = file.config, file.vocabulary, provenance_of(file).scores
    return {
        "kind": "model",
        "path": str(file.files[0]),
        "format": file.format,
        "router": file.router,
        "family": family_of(config),
        "layers": config.layers,
        "dim": config.dim,
        "heads": config.heads,
        "head_dim": config.head_dim,
        "hidden": config.hidden,
        "experts": config.experts,
        "experts_per_token": config.experts_per_token if config.experts else None,
        "context": config.context,
        "vocab": config.vocab,
        "vocabulary_size": vocabulary and vocabulary.size,
        "vocabulary_fingerprint": vocabulary and vocabulary.fingerprint,
        "dtype": file.dtype,
        "parameters": count_parameters(config),
        "active_parameters": count_parameters(config, active=True),
        "weight_bytes": weight_bytes(config, file.dtype),
        "cache_bytes": cache_bytes(config, file.dtype),
        "memory_bytes": weight_bytes(config, file.dtype) + cache_bytes(config, file.dtype),
        "memory_bytes_by_dtype": {
            dtype: weight_bytes(config, dtype) + cache_bytes(config, dtype) for dtype in ("f32", "bf16", "q8", "q4")
        },
        **{name: scores.get(name) for name in ("step", "tokens", "val_loss")},
    }
