"""The memory and disk that a run needs, and the refusal of one that does not fit."""

import shutil
from math import prod
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import psutil

from gabctl import ops
from gabctl.errors import InputError
from gabctl.formats import StoredModel
from gabctl.model import ModelConfig, count_parameters
from gabctl.train.optimizers import make_optimizer
from gabctl.train.parameters import Parameters, Shapes
from gabctl.train.recipe.schema import TrainSettings

_PROGRAM_BYTES = 600e6  # Python, the compiler and the kernels' scratch space
_METRICS_LINE_BYTES = 300
_LOGIT_ROWS = 768  # the kernels hold 512 tokens' logits at a time, and their gradient in bf16
_SCORE_COPIES = 4  # of one block's attention scores, where a GPU has no fused kernel
_CGROUP_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Budget(NamedTuple):
    """Bytes. Memory is one worker's."""

    state: int  # weights, gradients and the optimizer's state
    activations: int
    disk: int

    @property
    def memory(self) -> int:
        return self.state + self.activations + int(_PROGRAM_BYTES)


def _float32_bytes(shapes: Shapes) -> int:
    return 4 * sum(map(prod, shapes.values()))


def _longest_row(settings: TrainSettings) -> int:
    return max(settings.longest_context, settings.longest_row)


def _fuses_attention(model: StoredModel, settings: TrainSettings) -> bool:
    config, packed = model.config, bool(model.provenance.tuned_to_chat)
    rows = _longest_row(settings), *(row for _, row in settings.context_schedule)
    fused = all(ops.fuses_attention(config.head_dim, row, settings.precision, masked=packed) for row in rows)
    return fused and not config.dropout


def token_bytes(config: ModelConfig) -> int:
    """What the blocks keep of one token for the backward pass."""
    hidden = (3 if config.activation == "swiglu" else 2) * config.hidden
    return 4 * config.layers * (10 * config.dim + hidden * (config.experts_per_token if config.experts else 1))


def activation_bytes(config: ModelConfig, tokens: int, row: int, *, fused: bool = False) -> int:
    """What the forward pass of one micro-batch keeps for the backward pass."""
    if ops.current_device() == "gpu":  # the definitions keep copies of all the logits
        scores = 0 if fused else _SCORE_COPIES * config.heads * row
        return tokens * (token_bytes(config) + 4 * (scores + 3 * config.vocab))
    return tokens * token_bytes(config) + 4 * min(tokens, _LOGIT_ROWS) * config.vocab


def estimate(parameters: Parameters) -> Budget:
    settings, shapes = parameters.recipe.train, parameters.shapes
    model, trained = 4 * count_parameters(parameters.model.config), _float32_bytes(shapes)
    optimizer = sum(map(_float32_bytes, make_optimizer(parameters.recipe).state_shapes(shapes).values()))
    # An old checkpoint goes only after the next is whole, and the final model takes the room of that extra one.
    checkpoint = trained + optimizer
    disk = settings.keep_checkpoints * checkpoint + max(checkpoint, model) + bool(settings.keep_best) * trained
    disk += settings.steps * (_METRICS_LINE_BYTES + 8 * parameters.model.config.experts)
    # Weights and gradients. A GPU also holds a micro-batch's own gradients, or in bf16 those and the rounded weights.
    copies = 3 if ops.current_device() == "gpu" else 2
    state = parameters.frozen_bytes + parameters.held_bytes + copies * trained + optimizer
    row, fused = _longest_row(settings), _fuses_attention(parameters.model, settings)
    activations = activation_bytes(parameters.model.config, max(settings.micro_tokens, row), row, fused=fused)
    return Budget(state, activations, disk)


def memory_in_use() -> int:
    return mx.get_active_memory() if ops.current_device() == "gpu" else psutil.Process().memory_info().rss


def memory_available() -> int:
    """What this process holds and what it can still take, on the device where it runs."""
    if ops.current_device() == "gpu":
        info = mx.device_info()
        if "free_memory" in info:  # CUDA, where other programs may hold much of the card
            return int(info["free_memory"]) + mx.get_active_memory() + mx.get_cache_memory()
        return int(info["max_recommended_working_set_size"])
    limits = [path.read_text().strip() for path in _CGROUP_LIMITS if path.exists()]
    return min([psutil.virtual_memory().available + memory_in_use(), *map(int, filter(str.isdigit, limits))])


def _gigabytes(amount: float) -> str:
    return f"{amount / 1e9:,.1f} GB" if amount >= 1e9 else f"{amount / 1e6:,.1f} MB"


def memory_shortfall(parameters: Parameters, local_workers: int) -> str | None:
    budget, available = estimate(parameters), memory_available()
    if budget.memory * local_workers <= available:
        return None
    settings, ways = parameters.recipe.train, []
    if budget.memory <= available:
        ways.append("Each worker holds its own copy, so lower --workers.")
    elif budget.memory - budget.activations < available:
        rows = "longest_row" if settings.longest_row > settings.longest_context else "context_schedule"
        ways.append(f"Lower train.{'micro_tokens' if settings.micro_tokens > _longest_row(settings) else rows}.")
    elif not settings.start:
        ways.append("Lower model.experts, model.layers or model.dim.")
    if settings.start:
        ways.append(parameters.advice)
    needed = _gigabytes(budget.memory * local_workers)
    return f"this run needs about {needed} of memory, and {_gigabytes(available)} is available. {' '.join(ways)}"


def disk_shortfall(parameters: Parameters, folder: Path, held: int) -> str | None:
    """`held` is what the run's own checkpoints take already."""
    needed = estimate(parameters).disk - held
    free = shutil.disk_usage(
        next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    ).free
    if needed <= free:
        return None
    fewer = ", lower train.keep_checkpoints" if parameters.recipe.train.keep_checkpoints > 1 else ""
    return (
        f"{folder} needs about {_gigabytes(needed)} more of its disk, which has {_gigabytes(free)} free."
        f" Make room{fewer}, or put the run on another disk with -o."
    )


def require(*shortfalls: str | None) -> None:
    if any(shortfalls):
        raise InputError("\n".join(filter(None, shortfalls)))
