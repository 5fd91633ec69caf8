"""A dense model as a mixture that computes the same.

Each feed-forward layer is split into two halves, and every pair of experts is a copy of both. A pair shares one row of
the router, so a token takes both halves at a share of one half each, which the doubled down matrices make up for.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import mlx.core as mx
import numpy as np
from threadpoolctl import threadpool_limits

from gabctl import ops
from gabctl.data import Document
from gabctl.errors import InputError
from gabctl.experts.clustering import even_router
from gabctl.formats import StoredModel, release, runnable
from gabctl.model import FAMILIES, ModelConfig, family_of, tensors
from gabctl.model.transformer import Pass
from gabctl.progress import ShowProgress, no_progress
from gabctl.quantize.moments import NOT_FINITE
from gabctl.quantize.text import sample_text

FITTING_TOKENS = 4096  # that the routers are fitted to
_SAMPLE_LENGTH = 128


def grown_config(config: ModelConfig, experts: int) -> ModelConfig:
    if config.experts:
        raise InputError(f"the model is a mixture of {config.experts} experts already. Name a dense one.")
    if experts % 2:
        raise InputError(f"experts are grown in pairs, so their number must be even. Try --experts {experts + 1}.")
    grown = replace(config, experts=experts, experts_per_token=2, hidden=-(-config.hidden // 2), dropout=0.0)
    if all(family.objection(grown) for family in FAMILIES.values()):
        title = FAMILIES[family_of(config)].title
        raise InputError(f"no mixture that gabctl runs has {title}'s layers. Grow a Gab, Llama, Qwen3 or Granite.")
    return grown


def own_samples(stored: StoredModel, progress: ShowProgress = no_progress) -> list[Document]:
    """Text that the model writes itself, for when the user gives none."""
    length = min(_SAMPLE_LENGTH, stored.config.context)
    shape = FITTING_TOKENS // length, length
    with progress("Sampling text to fit the routers to", shape[0] * length, "tokens") as advance:
        return [Document(ids, None) for ids in sample_text(stored, shape, advance)]


def _routers(stored: StoredModel, passages: Sequence[Document], pairs: int, progress: ShowProgress) -> list[np.ndarray]:
    """Each block's, fitted to what its feed-forward layer reads. All passages go through a block at once."""
    model, routers = runnable(stored), []
    lengths = [len(ids) for ids, _ in passages]
    starts = np.repeat(np.cumsum([0, *lengths[:-1]], dtype=np.int32), lengths)

    def fitting(layer: Callable[..., mx.array]) -> Callable[..., mx.array]:
        def run_layer(x: mx.array, run: Pass, residual: mx.array) -> mx.array:
            if not np.isfinite(states := ops.view(x)).all():
                raise InputError(NOT_FINITE)
            routers.append(even_router(states, pairs))
            advance(1)
            return layer(x, run, residual=residual)

        return run_layer

    for block in model.blocks:
        block.feed_forward = fitting(block.feed_forward)  # type: ignore[assignment]
    with threadpool_limits(1), progress("Fitting the routers", len(model.blocks), "blocks") as advance:
        ids = mx.array(np.concatenate([ids for ids, _ in passages]))
        model(ids, Pass(ops.Rows(1, mx.array(starts[None])), model.precision))
    return routers


def _halves(weight: ops.Part, size: int, *, is_down: bool) -> tuple[ops.Part, ops.Part]:
    """Of an odd number of neurons, the middle one is in both halves, and so is not doubled."""
    if not is_down:
        return weight[:size], weight[-size:]
    doubled = ops.to_float32(weight) * np.float32(2)
    doubled[:, -size:size] /= 2
    dtype = "bf16" if ops.dtype_of(weight) == "bf16" else "f32"
    release(weight)
    return ops.cast_part(doubled[:, :size], dtype), ops.cast_part(doubled[:, -size:], dtype)


def grow(
    stored: StoredModel, experts: int, passages: Sequence[Document], progress: ShowProgress = no_progress
) -> StoredModel:
    """The routers share the passages' tokens evenly among the pairs, and send tokens that are alike to the same one."""
    config = grown_config(stored.config, experts)
    routers, weights = iter(_routers(stored, passages, experts // 2, progress)), dict[str, ops.Stored]()
    for name, tensor in tensors(config).items():
        if tensor.role == "router":
            weights[name] = np.repeat(next(routers), 2, axis=0)
        elif tensor.stacked:
            dense = stored.weights[name.replace(".experts.", ".")]
            assert not isinstance(dense, tuple)
            weights[name] = _halves(dense, config.hidden, is_down=".down_proj." in name) * (experts // 2)
        else:
            weights[name] = stored.weights[name]
    stored.check()
    return replace(stored, config=config, weights=weights)
