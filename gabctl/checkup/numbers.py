"""Running a small mixture on the current device, against the MLX definitions in float32 on the CPU.

The sizes reach what real runs use on a GPU: fused attention, and experts through sorted gathers.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import numpy as np

from gabctl import ops
from gabctl.errors import GabError
from gabctl.model import Batch, ModelConfig, Transformer, tensors

log = logging.getLogger(__name__)

_CONFIG = ModelConfig(vocab=200, dim=128, layers=1, heads=2, hidden=192, experts=4, context=128)
_ROWS = 2
_PACKED = 50  # tokens in each conversation of a packed row
_DECODED = 3
_KNOWN_LOSS = 5.764082  # of the PyTorch model on the same weights and text
_FLOAT32_TOLERANCE = {"cpu": 1e-4, "gpu": 5e-3}  # NVIDIA's float32 products round their inputs to 11 bits
_BF16_TOLERANCE = 0.04


@dataclass(frozen=True)
class Check:
    name: str
    error: float  # the largest relative difference from the reference
    tolerance: float
    worst: str  # the result that differs most

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def sample() -> tuple[ModelConfig, dict[str, np.ndarray], np.ndarray]:
    """The model that is checked, and rows of ids for it."""
    random = np.random.RandomState(0)  # unlike the newer generators, its stream never changes
    weights = {}
    for name, tensor in tensors(_CONFIG).items():
        spread = 0.1 if tensor.role in ("gain", "bias") else tensor.shape[-1] ** -0.5
        weights[name] = random.normal(tensor.role == "gain", spread, tensor.shape).astype(np.float32)

    # Rounding must not change a token's experts, so the router reads channels that rank them by wide margins.
    experts, block = _CONFIG.experts, "model.layers.0"
    preferences = random.rand(_CONFIG.vocab, experts) + np.eye(experts)[0] / 2  # the first overflows its capacity
    weights["model.embed_tokens.weight"][:, :experts] = preferences.argsort().argsort() / 10
    weights[f"{block}.self_attn.o_proj.weight"][:experts] = 0
    weights[f"{block}.post_attention_layernorm.weight"][:experts] = 1
    weights[f"{block}.mlp.router.weight"] = np.eye(experts, _CONFIG.dim, dtype=np.float32)
    return _CONFIG, weights, random.randint(0, _CONFIG.vocab, (_ROWS, _CONFIG.context + 1)).astype(np.int32)


@contextmanager
def _reference() -> Iterator[None]:
    with mx.stream(mx.cpu), ops.use_definitions():
        yield


def _compare(
    name: str, precision: str, found: Mapping[str, mx.array], expected: Mapping[str, np.ndarray | float]
) -> Check:
    errors = {
        key: float(np.linalg.norm(ops.view(found[key]) - values) / np.linalg.norm(values))
        for key, values in expected.items()
    }
    worst = max(errors, key=lambda key: np.nan_to_num(errors[key], nan=np.inf))
    tolerance = _FLOAT32_TOLERANCE[ops.current_device()] if precision == "f32" else _BF16_TOLERANCE
    return Check(name, errors[worst], tolerance, worst)


def training_loss(
    config: ModelConfig, precision: ops.Precision, weights: ops.Tree, ids: mx.array, targets: mx.array
) -> tuple[mx.array, ops.Tree]:
    model = Transformer(config, weights, precision)
    losses = model.training_losses(Batch(ids, targets), mx.array(1 / ids.size), 1.25, mx.array(0, mx.uint32))
    assert losses.routing is not None
    loss = losses.cross_entropy + 0.01 * losses.routing.balance + 0.001 * losses.routing.z
    return loss, {"the loss": loss}


def _both_ways(
    precision: ops.Precision, weights: ops.Tree, ids: mx.array, targets: mx.array
) -> tuple[mx.array, ops.Tree]:
    """Pre-training's loss, plus fine-tuning's, whose packed rows and undropped assignments take other kernels."""
    loss, report = training_loss(_CONFIG, precision, weights, ids, targets)
    starts = mx.array(np.tile(np.arange(_CONFIG.context, dtype=np.int32) // _PACKED * _PACKED, (_ROWS, 1)))
    return loss + Transformer(_CONFIG, weights, precision).token_losses(Batch(ids, targets, starts)).mean(), report


def check_training(precision: ops.Precision) -> Check:
    """The loss and every gradient of one training step."""
    _, stored, ids = sample()
    weights = {name: mx.array(values) for name, values in stored.items()}
    batch = [mx.array(np.ascontiguousarray(part)) for part in (ids[:, :-1], ids[:, 1:])]
    with _reference():
        _, gradients = mx.value_and_grad(partial(_both_ways, "f32"))(weights, *batch)
        expected = {name: np.array(gradient) for name, gradient in gradients.items()}
    totals = {name: mx.array(np.zeros_like(values)) for name, values in stored.items()}
    report, totals = ops.accumulator(partial(_both_ways, precision))(weights, totals, *batch)
    return _compare(f"training in {precision}", precision, report | totals, expected | {"the loss": _KNOWN_LOSS})


def check_decoding(dtype: ops.Dtype) -> Check:
    """The logits after a prompt, and after a few more tokens through the cache."""
    config, weights, rows = sample()
    table, ids = tensors(config), rows[0, :-1]
    stored = {name: ops.cast(values, dtype) if table[name].is_matrix else values for name, values in weights.items()}
    with _reference():
        rounded = {name: mx.array(ops.to_float32(weight)) for name, weight in stored.items()}
        expected = np.array(Transformer(config, rounded).logits(ids.tolist()))[-_DECODED - 1 :]
    model = Transformer.from_stored(config, stored)
    cache = model.new_cache()
    pieces = np.split(ids, range(len(ids) - _DECODED, len(ids)))
    # Copied, because a decoding step may reuse its buffer.
    found = mx.concatenate(
        [mx.array(np.array(model.extend([cache], mx.array(piece), [len(piece)]))) for piece in pieces]
    )
    return _compare(f"decoding in {dtype}", model.precision, {"the logits": found}, {"the logits": expected})


def all_checks() -> Iterator[Check]:
    yield check_training("f32")
    yield check_training("bf16")
    yield check_decoding("f32")
    yield check_decoding("q8")
    yield check_decoding("q4")


def require_right_numbers(precision: ops.Precision) -> None:
    """Stop before a run on a GPU that would train wrongly. It does nothing on a CPU."""
    if ops.current_device() != "gpu":
        return
    log.info("Checking the GPU's numbers. On an NVIDIA card the first run compiles kernels for a few minutes.")
    if not (check := check_training(precision)).passed:
        raise GabError(
            f"this GPU computes wrong numbers: {check.worst} differs from the CPU's by {check.error:.1%} in a test of "
            f"{check.name}. Update MLX and the system, then run `gabctl doctor`; or pass --device cpu."
        )
