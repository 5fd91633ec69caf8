"""Working out the keys that a recipe leaves open."""

import logging
import math
from itertools import pairwise

from msgspec.structs import replace

from gabctl import ops
from gabctl.errors import InputError
from gabctl.runs.folder import Kind
from gabctl.train.recipe.schema import LENGTH_KEYS, Notes, Recipe, TrainSettings
from gabctl.train.recipe.tables import Tables
from gabctl.train.schedule import steps_for

# A run keeps what these became, so neither another machine nor a later release's defaults can stop it resuming.
_LASTING_KEYS = (
    *("train.steps", "train.tokens_per_step", "train.micro_tokens", "train.context_schedule", "train.eval_every"),
    *("train.keep_best", "optimizer.lr"),
)
_MICRO_TOKENS = {"cpu": 2048, "gpu": 8192}


def open_keys(given: Tables) -> tuple[str, ...]:
    """The keys that will be worked out."""
    named = {f"{table}.{key}" for table in given for key in given[table]}
    if given.get("train", {}).keys() & LENGTH_KEYS:
        named.add("train.steps")
    return tuple(key for key in _LASTING_KEYS if key not in named)


def with_contexts(settings: TrainSettings, kind: Kind, context: int) -> TrainSettings:
    schedule = settings.context_schedule or ((0.0, context),)
    if schedule[0][0] != 0 or any(early >= late for (early, _), (late, _) in pairwise(schedule)):
        raise InputError("the shares in train.context_schedule must rise from 0, as in [[0.0, 512], [0.6, 1024]].")
    if kind == "finetune" and len(schedule) > 1:
        raise InputError("conversations are packed into rows of one length. Give train.context_schedule one entry.")
    if (longest := max(length for _, length in schedule)) > context and not settings.start:
        raise InputError(
            f"train.context_schedule reaches {longest:,}, past model.context ({context:,}). Change one of them;"
            " --set 'train.context_schedule=[]' trains at the model's context throughout."
        )
    return replace(settings, context_schedule=tuple((share, min(length, context)) for share, length in schedule))


def with_steps(settings: TrainSettings, kind: Kind, data_tokens: int, workers: int, notes: Notes) -> TrainSettings:
    """The size of a step and of its micro-batches, the number of steps, and how often to measure."""
    row, device = settings.longest_context, ops.current_device()
    # At least 128 steps a pass where the data allows it, and never more than the published step.
    suited = min(max(1 << (data_tokens // 256).bit_length(), 512), 32_768)
    per_step = max(1, (settings.tokens_per_step or suited) // row) * row
    if settings.tokens_per_step not in (0, per_step):
        notes.append((logging.INFO, f"A step holds whole rows of {row:,} tokens, so it has {per_step:,} tokens."))
    micro_tokens = min(_MICRO_TOKENS[device], -(-per_step // (workers if device == "gpu" else 1)))
    settings = replace(settings, tokens_per_step=per_step, micro_tokens=settings.micro_tokens or micro_tokens)
    epochs = settings.epochs or (1 if kind == "pretrain" or data_tokens > 1e8 else 2 if data_tokens > 1e7 else 3)
    steps = settings.steps or steps_for(settings, settings.tokens or math.ceil(epochs * data_tokens))
    eval_every = settings.eval_every or min(-(-steps // 10), 2000)
    return replace(settings, steps=steps, tokens=0, epochs=0.0, eval_every=eval_every)


def with_keep_best(settings: TrainSettings, kind: Kind, *, length_given: bool) -> TrainSettings:
    """Who asks for 40 passes wants 40, perhaps to have the data learnt by heart, which no held-out loss rewards."""
    judged = kind == "finetune" and not length_given
    return replace(settings, keep_best=judged and "significant") if settings.keep_best is None else settings


def with_learning_rate(recipe: Recipe, kind: Kind) -> Recipe:
    """Narrow models bear larger learning rates, and so do adapters."""
    full = min(6e-5 * (768 / recipe.model.dim) ** 2, 1e-3)
    lr = 6 * full if recipe.lora.rank else 3e-4 if kind == "pretrain" else full
    return replace(recipe, optimizer=replace(recipe.optimizer, lr=recipe.optimizer.lr or float(f"{lr:.2g}")))
