"""From a command line to a job: a recipe with every value worked out, its data and its starting model."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import to_builtins
from msgspec.structs import replace as changed

from gabctl import ops
from gabctl.data.batches.feed import Feed
from gabctl.errors import InputError
from gabctl.formats import StoredModel, find_model, read_model, write_safetensors
from gabctl.model import GAB_1B, WIKIGPT_25M, ModelConfig, family_of, initial_weights, preset, tensors
from gabctl.tokenizer import Vocabulary
from gabctl.train import lora, start
from gabctl.train.inputs import Inputs, Notes, open_inputs
from gabctl.train.optimizers import Shapes, zeros
from gabctl.train.recipe import Tables, built_in, find_recipe, overlay, parse_changes, read_tables, to_recipe
from gabctl.train.run import Identity, Kind
from gabctl.train.schedule import Stage, stages, steps_for
from gabctl.train.settings import ModelSettings, Recipe, TrainSettings
from gabctl.train.step import Assemble

log = logging.getLogger(__name__)

_MICRO_TOKENS = {"cpu": 2048, "gpu": 8192}
ASSUMED_VOCAB = {"gab": 4096, "wikigpt": WIKIGPT_25M.vocab}
_ASSUMED_TOKENS = 1_000_000


class Request(NamedTuple):
    kind: Kind
    recipe: str  # a file or a built-in name
    changes: Sequence[str] = ()  # as `--set` takes them


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    config: ModelConfig
    stages: list[Stage]
    base: StoredModel | None
    identity: Identity
    notes: Notes
    inputs: Inputs | None  # only a dry run goes without

    @property
    def feed(self) -> Feed:
        assert self.inputs
        return self.inputs.feed

    @property
    def vocabulary(self) -> Vocabulary:
        assert self.inputs
        return self.inputs.vocabulary

    @property
    def trained_shapes(self) -> Shapes:
        if self.recipe.lora.rank:
            return lora.adapter_shapes(self.config, self.recipe.lora)
        return {name: tensor.shape for name, tensor in tensors(self.config).items()}

    @property
    def trained_parameters(self) -> int:
        return sum(map(math.prod, self.trained_shapes.values()))

    def stage_at(self, step: int) -> Stage:
        return next(stage for stage in self.stages if step in stage.steps)

    def tokens_until(self, step: int) -> int:
        return sum(
            stage._replace(steps=stage.steps[: max(0, step + 1 - stage.steps[0])]).tokens for stage in self.stages
        )

    def tell_notes(self) -> None:
        for level, text in self.notes:
            log.log(level, text)

    def weights(self, *, blank: bool = False) -> ops.Tree:
        """The trained weights before the first step, or `blank` ones for a checkpoint to fill."""
        if blank:
            return zeros(self.trained_shapes)
        if self.base and self.recipe.lora.rank:
            return lora.initial_adapters(self.base, self.trained_shapes, self.recipe.train.seed)
        if self.base:
            return {name: start.trainable(weight) for name, weight in self.base.weights.items()}
        return initial_weights(self.config, self.recipe.train.seed, self.recipe.train.init)

    def assemble(self) -> Assemble:
        return lora.adapting(self.base, self.recipe.train.precision) if self.base and self.recipe.lora.rank else dict

    def write_model(self, path: Path, trained: Mapping[str, np.ndarray]) -> None:
        """Write the ordinary model that the trained weights amount to."""
        if self.base and self.recipe.lora.rank:
            lora.write_merged(path, StoredModel(self.config, self.base.weights, self.vocabulary), trained)
        else:
            write_safetensors(path, StoredModel(self.config, dict(trained), self.vocabulary))


def _new_config(settings: ModelSettings, vocab: int) -> ModelConfig:
    hidden = 8 * settings.dim // 3 if settings.family == "wikigpt" else (2 if settings.experts else 4) * settings.dim
    return preset(**to_builtins(changed(settings, vocab=settings.vocab or vocab, hidden=settings.hidden or hidden)))


def _inherited_config(base: ModelConfig, tables: Tables, changes: Tables, notes: Notes) -> ModelConfig:
    """The starting model's shape. `--set`, or a recipe that names the model, may change what no weight depends on."""
    asked = (overlay(tables, changes) if "from" in tables.get("train", {}) else changes).get("model", {})
    shape = asdict(base) | {"family": family_of(base)}
    for key, value in asked.items():
        if key not in ("context", "dropout") and value != shape[key]:
            raise InputError(f"model.{key} cannot be {value}: the starting model's weights fix it at {shape[key]}.")
    if any(key not in asked and value != shape[key] for key, value in tables.get("model", {}).items()):
        notes.append((logging.INFO, "The shape is the starting model's, so the recipe's [model] table is not used."))
    return replace(base, **{key: value for key, value in asked.items() if key != "family"})


def _contexts(kind: Kind, settings: TrainSettings, context: int) -> tuple[tuple[float, int], ...]:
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
    return tuple((share, min(length, context)) for share, length in schedule)


def _sized(kind: Kind, settings: TrainSettings, data_tokens: int, notes: Notes) -> TrainSettings:
    """The size of a step and the number of steps."""
    longest = max(length for _, length in settings.context_schedule)
    # At least 128 steps a pass where the data allows it, and never more than the published step.
    suited = min(max(1 << (data_tokens // 256).bit_length(), 512), 32_768)
    per_step = max(1, (settings.tokens_per_step or suited) // longest) * longest
    if settings.tokens_per_step not in (0, per_step):
        notes.append((logging.INFO, f"A step holds whole rows of {longest:,} tokens, so it has {per_step:,} tokens."))
    settings = changed(settings, tokens_per_step=per_step)
    epochs = settings.epochs or (1 if kind == "pretrain" or data_tokens > 1e8 else 2 if data_tokens > 1e7 else 3)
    steps = settings.steps or steps_for(settings, settings.tokens or math.ceil(epochs * data_tokens))
    return changed(settings, steps=steps, tokens=0, epochs=0.0)


def _default_rate(kind: Kind, recipe: Recipe, dim: int) -> float:
    """Narrow models bear larger rates, and so do adapters."""
    if kind == "pretrain" and not recipe.lora.rank:
        return 3e-4
    full = min(6e-5 * (768 / dim) ** 2, 1e-3)
    return float(f"{6 * full if recipe.lora.rank else full:.2g}")


def prepare(request: Request, earlier: Recipe | None, workers: int, *, dry: bool = False) -> Job:
    """Work out all that the recipe leaves open. What depends on the machine or the length stays as it was `earlier`.

    A `dry` job assumes whatever data or starting model is missing, and says so in its notes.
    """
    kind, file, notes = request.kind, find_recipe(request.recipe), Notes()
    tables, changes = read_tables(file), parse_changes(request.changes)
    recipe = to_recipe(overlay(tables, changes))
    settings, base, config = recipe.train, None, None
    if settings.start:
        path = find_model(settings.start)
        base, settings = read_model(path), changed(settings, start=str(path.parent.resolve() / path.name))
        config = _inherited_config(base.config, tables, changes, notes)
    elif kind == "finetune" or recipe.lora.rank or (file in built_in().values() and "model" not in tables):
        if not dry:
            raise InputError("fine-tuning needs a model to start from. Pass one with --from, as in --from runs/mini.")
        notes.append((logging.INFO, "Without --from, these figures are for Gab 1B."))
        config = _inherited_config(GAB_1B, tables, changes, notes)
    shape = config or _new_config(recipe.model, ASSUMED_VOCAB[recipe.model.family])
    settings = changed(settings, context_schedule=_contexts(kind, settings, shape.context))

    inputs = open_inputs(kind, changed(recipe, train=settings), base, notes, optional=dry)
    if config is None:
        config = _new_config(recipe.model, inputs.vocabulary.size) if inputs else shape
        if not inputs and not recipe.model.vocab:
            notes.append((logging.INFO, f"Without the data, these figures assume {config.vocab:,} ids."))
    if inputs and inputs.vocabulary.size > config.vocab:
        way_out = "Shard with the model's own vocabulary" if base else "Raise model.vocab, or leave it out"
        raise InputError(f"the data has {inputs.vocabulary.size:,} ids and the model only {config.vocab:,}. {way_out}.")
    if not inputs and not (settings.tokens_per_step and (settings.steps or settings.tokens)):
        notes.append((logging.INFO, f"Without the data, these figures assume {_ASSUMED_TOKENS:,} tokens of it."))

    by_passes = not (settings.steps or settings.tokens)
    settings = _sized(kind, settings, inputs.feed.tokens if inputs else _ASSUMED_TOKENS, notes)
    device = ops.current_device()
    micro_tokens = min(_MICRO_TOKENS[device], -(-settings.tokens_per_step // (workers if device == "gpu" else 1)))
    settings = changed(
        settings,
        micro_tokens=settings.micro_tokens or (earlier.train.micro_tokens if earlier else micro_tokens),
        eval_every=settings.eval_every
        or (earlier.train.eval_every if earlier else min(-(-settings.steps // 10), 2000)),
    )
    shaped = ModelSettings(family_of(config), *(getattr(config, name) for name in ModelSettings.__struct_fields__[1:]))  # type: ignore[arg-type]
    optimizer = changed(recipe.optimizer, lr=recipe.optimizer.lr or _default_rate(kind, recipe, config.dim))
    recipe = changed(
        recipe, model=shaped, data=inputs.settings if inputs else recipe.data, train=settings, optimizer=optimizer
    )

    planned = stages(settings, settings.steps)
    if inputs:
        notes += inputs.repeats(sum(stage.tokens for stage in planned), settings.tokens_per_step, intended=by_passes)
    identity = Identity(
        kind, inputs.fingerprints if inputs else (), start.fingerprint(base) if base and not dry else ""
    )
    return Job(recipe, config, planned, base, identity, notes, inputs)
