"""A recipe's tables. One declaration gives a key its type, range, default and line of help.

A default outside its own range, such as 0 steps, means that the value is worked out when a run starts.
"""

from collections.abc import Iterator
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from msgspec import Meta, defstruct, structs

from gabctl.model.config import ModelConfig, Positive, Size
from gabctl.model.families import FAMILIES, SHAPE
from gabctl.train.recipe.declaring import Count, Decay, NotNegative, Share, Table, about
from gabctl.train.recipe.grpo_table import GrpoSettings

VERSION = 1
LENGTH_KEYS = "steps", "tokens", "epochs"
READING_KEYS = "field", "prompt_fields", "reply_field", "roles", "include", "exclude", "skip_bad"
METHOD_TABLES = {"dpo", "grpo"}  # each is for the command of its name alone

type Notes = list[tuple[int, str]]  # what to tell the user about a recipe once it is sure to run, by log level

type KeepBest = bool | Literal["significant"] | None


_MODEL_DEFAULTS = {
    "dim": 256,
    "layers": 4,
    "heads": 4,
    "experts": 0,
    "experts_per_token": 2,
    "context": 256,
    "dropout": 0.0,
}
_WORKED_OUT = {
    "vocab": "default: the data's, which it may exceed",
    "hidden": "default: 2 × dim, 4 × dim if dense, about 8/3 × dim if dense with SwiGLU",
}
MAIN_SHAPE = *_MODEL_DEFAULTS, *_WORKED_OUT  # a run's recipe always states these


def _model_keys() -> Iterator[tuple[str, Any, Any]]:
    """The family, and each field of the config that some family leaves open, with the config's own range and help."""
    yield "family", Annotated[Literal[*FAMILIES], about(", ".join(FAMILIES))], "gab"
    options = [option for family in FAMILIES.values() for option in family.options]
    for key in fields(ModelConfig):
        if key.name in (*SHAPE, *options):
            declared: Any = key.type
            if default := _WORKED_OUT.get(key.name):
                declared = Annotated[declared, about(f"{declared.__metadata__[-1].description}; {default}")]
            yield key.name, declared, _MODEL_DEFAULTS.get(key.name)


if TYPE_CHECKING:
    ModelSettings = Any
else:
    ModelSettings = defstruct("ModelSettings", _model_keys(), bases=(Table,), frozen=True)


class DataSettings(Table, frozen=True):
    path: Annotated[str, about("a shard folder; default: data/pretrain, or data/chat for fine-tuning")] = ""
    mix: Annotated[dict[str, Positive], about("in place of path: shard folders and their shares of the tokens")] = (
        msgspec.field(default_factory=dict)
    )
    files: Annotated[tuple[str, ...], about("in place of path: files, folders or globs for the run to shard")] = ()
    val_fraction: Annotated[
        Decay | Literal["auto"] | None,
        about('share of the files to hold out; default: "auto", as `shard` does, with keep_best, else 0.01'),
    ] = None
    field: Annotated[str, about("for files: as --field")] = ""
    prompt_fields: Annotated[tuple[str, ...], about("for files: as --prompt-field")] = ()
    reply_field: Annotated[str, about("for files: as --reply-field")] = ""
    roles: Annotated[dict[str, str], about('for files: as --role, written { theirs = "ours" }')] = msgspec.field(
        default_factory=dict
    )
    include: Annotated[tuple[str, ...], about("for files: as --include")] = ()
    exclude: Annotated[tuple[str, ...], about("for files: as --exclude")] = ()
    skip_bad: Annotated[bool | None, about("for files: as --skip-bad")] = None


class TrainSettings(Table, frozen=True):
    start: Annotated[str, about("the model to start from, as with --from")] = msgspec.field(default="", name="from")
    teacher: Annotated[str, about("a model whose predictions are matched too, as with --teacher")] = ""
    teacher_share: Annotated[
        float, Meta(gt=0, le=1), about("the teacher's share of the loss; default: 0.9, or 0.5 for fine-tuning")
    ] = 0.0
    steps: Annotated[Count, about("the run's length; or give tokens or epochs")] = 0
    tokens: Annotated[Count, about("the run's length in tokens")] = 0
    epochs: Annotated[Positive, about("the run's length in passes; default: 1, or 1 to 6 for fine-tuning")] = 0.0
    tokens_per_step: Annotated[Size, about("tokens in one update; default: by the amount of data, up to 32,768")] = 0
    micro_tokens: Annotated[Size, about("tokens in a forward pass; default: 2,048 (GPU 8,192), halved to fit")] = 0
    context_schedule: Annotated[
        tuple[tuple[Share, Size], ...], about("[share of the steps done, context] pairs; default: by model and data")
    ] = ()
    longest_row: Annotated[
        Size,
        about("limit on a long conversation's own row; default: as needed, or context_schedule's if given"),
    ] = 0
    share_prefixes: Annotated[bool, about("compute a row's common opening, such as a system message, once")] = True
    precision: Annotated[Literal["bf16", "f32"], about('"bf16" or "f32" products; weights stay float32')] = "bf16"
    init: Annotated[Literal["published", "identity"], about('"published", or "identity": blocks add 0')] = "published"
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1), about("for initial weights, the data's order and dropout")] = 0
    eval_every: Annotated[Count, about("steps between held-out losses; default: about a tenth of the run")] = 0
    eval_tokens: Annotated[Count, about("the most held-out tokens to read from each shard folder")] = 262_144
    keep_best: Annotated[
        KeepBest,
        about(
            'end with the model of the lowest held-out loss: true, false, or "significant" if it beats the last one by'
            ' over two standard errors; default: "significant" for a fine-tune that is given no length, else false'
        ),
    ] = None
    checkpoint_minutes: Annotated[NotNegative, about("minutes between checkpoints; fractions allowed")] = 10.0
    keep_checkpoints: Annotated[Size, about("how many of the newest checkpoints stay")] = 2
    stall_seconds: Annotated[Positive, about("the least time to wait for a silent worker")] = 50.0
    tensorboard: Annotated[bool, about("also log to the run's tensorboard folder; needs the tensorboard extra")] = False

    @property
    def longest_context(self) -> int:
        return max(context for _, context in self.context_schedule)


class OptimizerSettings(Table, frozen=True):
    name: Annotated[Literal["adamw", "muon"], about('"adamw", or "muon" for the blocks\' matrices')] = "adamw"
    lr: Annotated[Positive, about("peak learning rate; default: 3e-4, or by the hidden size for fine-tuning")] = 0.0
    schedule: Annotated[Literal["cosine", "linear"], about('how the learning rate falls: "cosine" or "linear"')] = (
        "cosine"
    )
    warmup: Annotated[Share, about("share of the steps over which the learning rate rises")] = 0.01
    hold_until: Annotated[Decay, about("share of the steps done when the learning rate starts to fall")] = 0.0
    final_lr_fraction: Annotated[Share, about("the last learning rate as a share of the peak")] = 0.1
    betas: Annotated[tuple[Decay, Decay], about("decay of AdamW's two moments")] = (0.9, 0.999)
    epsilon: Annotated[Positive, about("added to the root of the second moment")] = 1e-8
    momentum: Annotated[Decay, about("decay of Muon's momentum")] = 0.9
    experts_every: Annotated[Size, about("Muon moves an expert once in this many steps, that many times as far")] = 4
    weight_decay: Annotated[NotNegative, about("decoupled, on every parameter")] = 0.01
    clip: Annotated[NotNegative, about("largest global gradient norm; 0 does not clip")] = 1.0


class RoutingSettings(Table, frozen=True):
    capacity_factor: Annotated[NotNegative, about("an expert's limit over its even share; 0 drops nothing")] = 1.25
    balance_loss: Annotated[NotNegative, about("weight of the loss that evens out the experts' load")] = 0.01
    z_loss: Annotated[NotNegative, about("weight of the loss that keeps router logits small")] = 0.001


class LoraSettings(Table, frozen=True):
    rank: Annotated[
        Annotated[int, Meta(ge=0, le=4096)] | Literal["auto"],
        about('rank of the adapters; 0 trains every weight instead, and "auto" chooses between 0 and 16'),
    ] = 0
    expert_rank: Annotated[
        int, Meta(ge=1, le=4096), about("rank for each expert; default: rank, or less for an open model's many experts")
    ] = 0
    init_scale: Annotated[
        Positive,
        about("how large the random factor starts, over PEFT's; default: 2 to fine-tune an open model, else 1"),
    ] = 0.0
    embedding: Annotated[bool | None, about("train the whole embedding too; default: for Gab and WikiGPT")] = None
    markers: Annotated[bool | None, about("train the chat markers' rows of it; default: for the open families")] = None


class DpoSettings(Table, frozen=True):
    beta: Annotated[Positive, about("a margin is this times a log-probability ratio; lower strays further")] = 0.1
    sft_weight: Annotated[
        NotNegative, about("weight of the chosen replies' cross-entropy, which keeps them likely")
    ] = 1.0


class Recipe(Table, frozen=True):
    model: ModelSettings = ModelSettings()
    data: DataSettings = msgspec.field(default_factory=DataSettings)
    train: TrainSettings = TrainSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    routing: RoutingSettings = RoutingSettings()
    lora: LoraSettings = LoraSettings()
    dpo: DpoSettings = DpoSettings()
    grpo: GrpoSettings = GrpoSettings()


# Each key's declaration, by its name as `--set` takes it.
KEYS: dict[str, Any] = {
    f"{table.name}.{key.encode_name}": key.type
    for table in structs.fields(Recipe)
    for key in structs.fields(table.type)
}


def help_of(key: str) -> str:
    return KEYS[key].__metadata__[-1].description
