"""Working out the keys that a recipe leaves to defaults."""

import logging
import math
from collections.abc import Collection, Sequence
from itertools import pairwise

from msgspec.structs import replace

from gabctl import ops
from gabctl.data.batches.packing import Profile
from gabctl.errors import InputError
from gabctl.formats.families import OPEN_FAMILIES
from gabctl.train.recipe.schema import KEYS, LENGTH_KEYS, Notes, Recipe, TrainSettings
from gabctl.train.recipe.tables import Tables
from gabctl.train.schedule import steps_for

# A run keeps what these became, so neither another machine nor a later release's defaults can stop it resuming.
_LASTING_KEYS = (
    *("train.steps", "train.tokens_per_step", "train.micro_tokens", "train.context_schedule", "train.longest_row"),
    *("train.share_prefixes", "train.eval_every", "train.keep_best", "data.val_fraction", "optimizer.lr"),
    *("routing.capacity_factor", "routing.balance_loss", "routing.z_loss"),
    *("lora.expert_rank", "lora.init_scale", "lora.embedding", "lora.markers", "train.teacher_share"),
)
_MICRO_TOKENS = {"cpu": 2048, "gpu": 8192}
_LONGEST_TEXT_ROW = 2048
_FEWEST_CONVERSATIONS = 8  # in a step
_ENOUGH_STEPS = 180


def defaulted_keys(given: Tables, method_table: str) -> tuple[str, ...]:
    """The keys that will be worked out."""
    named = {f"{table}.{key}" for table in given for key in given[table]}
    if given.get("train", {}).keys() & LENGTH_KEYS:
        named.add("train.steps")
    automatic = ("lora.rank",) if given.get("lora", {}).get("rank") == "auto" else ()
    lasting = *_LASTING_KEYS, *(key for key in KEYS if key.startswith(f"{method_table}."))
    return *(key for key in lasting if key not in named), *automatic


def is_open_model(recipe: Recipe) -> bool:
    """Whether the start is of a family that others train, on trillions of tokens and to long contexts."""
    return bool(recipe.train.start) and recipe.model.family in OPEN_FAMILIES


def with_keep_best(recipe: Recipe, *, suited: bool) -> Recipe:
    """It is `suited` to tuning that is given no length.

    Who asks for 40 passes wants 40, perhaps to have the data learnt by heart, which no held-out loss rewards.
    Then little is held out, too, since what is held out is never learnt.
    """
    keep_best, val_fraction = recipe.train.keep_best, recipe.data.val_fraction
    if keep_best is None:
        keep_best = "significant" if suited else False
    if val_fraction is None:
        val_fraction = "auto" if keep_best else 0.01
    return replace(
        recipe, train=replace(recipe.train, keep_best=keep_best), data=replace(recipe.data, val_fraction=val_fraction)
    )


def _suited_step(data_tokens: int, least: int = 512) -> int:
    """At least 128 steps a pass where the data allows it, and never more than Gab 1B's step."""
    return min(max(1 << (data_tokens // 256).bit_length(), least), 32_768)


def with_conversation_rows(
    settings: TrainSettings, profiles: Sequence[Profile], context: int, light_row: int
) -> TrainSettings:
    """A step that holds a few conversations at least, in rows that they fill well. Longer ones get longer rows."""
    least = max(profile.tokens_for(_FEWEST_CONVERSATIONS) for profile in profiles)
    step = settings.tokens_per_step or _suited_step(sum(profile.tokens for profile in profiles), least)
    if not settings.context_schedule:
        row = max(profile.row_length(context, min(step, light_row), settings.tokens_per_step) for profile in profiles)
        settings = replace(settings, context_schedule=((0.0, row),), longest_row=settings.longest_row or context)
    row = min(settings.longest_context, context)
    return replace(settings, tokens_per_step=settings.tokens_per_step or max(round(step / row), 1) * row)


def text_row(recipe: Recipe, data_tokens: int) -> int:
    context = recipe.model.context
    return min(context, _LONGEST_TEXT_ROW, _suited_step(data_tokens)) if is_open_model(recipe) else context


def with_contexts(settings: TrainSettings, context: int, suited_row: int, *, packed: bool) -> TrainSettings:
    schedule = settings.context_schedule or ((0.0, suited_row),)
    if schedule[0][0] != 0 or any(early >= late for (early, _), (late, _) in pairwise(schedule)):
        raise InputError("the shares in train.context_schedule must rise from 0, as in [[0.0, 512], [0.6, 1024]].")
    if packed and len(schedule) > 1:
        raise InputError("conversations are packed into rows of one length. Give train.context_schedule one entry.")
    if (longest := max(length for _, length in schedule)) > context and not settings.start:
        raise InputError(
            f"train.context_schedule reaches {longest:,}, past model.context ({context:,}). Change one of them;"
            " --set 'train.context_schedule=[]' trains at the model's context throughout."
        )
    return replace(settings, context_schedule=tuple((share, min(length, context)) for share, length in schedule))


def _suited_passes(data_tokens: int, tokens_per_step: int) -> int:
    """Few conversations are passed over more often, since the weights move only so far in a step."""
    if data_tokens > 1e7:
        return 1 if data_tokens > 1e8 else 2
    return min(max(round(_ENOUGH_STEPS * tokens_per_step / data_tokens), 3), 6)


def with_steps(settings: TrainSettings, data_tokens: int, notes: Notes, *, tunes: bool) -> TrainSettings:
    """The size of a step and the number of steps."""
    row = settings.longest_context
    per_step = max(1, (settings.tokens_per_step or _suited_step(data_tokens)) // row) * row
    if settings.tokens_per_step not in (0, per_step):
        notes.append((logging.INFO, f"A step holds whole rows of {row:,} tokens, so it has {per_step:,} tokens."))
    settings = replace(settings, tokens_per_step=per_step)
    epochs = settings.epochs or (_suited_passes(data_tokens, per_step) if tunes else 1)
    steps = settings.steps or steps_for(settings, settings.tokens or math.ceil(epochs * data_tokens))
    return replace(settings, steps=steps, tokens=0, epochs=0.0)


def with_eval_every(settings: TrainSettings, held_out_tokens: int) -> TrainSettings:
    """Ten times in a run. A short one from a trained model measures less, or that would be much of its time."""
    affordable = settings.steps * settings.tokens_per_step // (10 * held_out_tokens + 1) if settings.start else 10
    every = min(-(-settings.steps // min(max(affordable, 3), 10)), 2000)
    return replace(settings, eval_every=settings.eval_every or every)


def largest_micro_batch(settings: TrainSettings, workers: int) -> int:
    device = ops.current_device()
    return min(_MICRO_TOKENS[device], -(-settings.tokens_per_step // (workers if device == "gpu" else 1)))


def with_adapters(recipe: Recipe, rank: int, *, tunes: bool) -> Recipe:
    """Pre-training never teaches the chat markers, and no adapter reaches their rows of the embedding.

    A token passes through the adapters of all its experts, so many experts share the rank among them.
    """
    lora, is_open, choices = replace(recipe.lora, rank=rank), is_open_model(recipe), recipe.model.experts_per_token
    if rank and not lora.init_scale:
        lora = replace(lora, init_scale=2.0 if is_open and tunes else 1.0)
    if rank and lora.embedding is None:
        lora = replace(lora, embedding=not is_open)
    if rank and is_open and lora.markers is None:
        lora = replace(lora, markers=tunes and not lora.embedding)
    if rank and is_open and recipe.model.experts and not lora.expert_rank:
        lora = replace(lora, expert_rank=min(-(-2 * rank // choices), rank))
    return replace(recipe, lora=lora)


def with_routing(recipe: Recipe, named: Collection[str]) -> Recipe:
    """An open mixture was trained without dropping, and its routers are where they should be.

    Evening out the load on a narrow task would undo what its experts have specialised in. So the balance loss is as
    faint as in these families' own configs, and absent if the routers are frozen.
    """
    gentle = {"capacity_factor": 0.0, "balance_loss": 0.0 if recipe.lora.rank else 0.001, "z_loss": 0.0}
    changes = {key: value for key, value in gentle.items() if key not in named and is_open_model(recipe)}
    return replace(recipe, routing=replace(recipe.routing, **changes))


def learning_rate(recipe: Recipe, *, tunes: bool) -> float:
    """Narrow models bear larger learning rates, and adapters ten to fifteen times that of all weights."""
    narrowness = 768 / recipe.model.dim
    lr = min(6e-5 * narrowness ** (2 if narrowness > 1 else 0.75), 1e-3)
    if recipe.lora.rank:
        return min((15 if is_open_model(recipe) and tunes else 10) * lr, 3.2e-3)
    return lr if tunes or is_open_model(recipe) else 3e-4
