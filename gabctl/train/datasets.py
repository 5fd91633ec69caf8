"""Opening a run's shard folders, and checking that they suit the command, the model and each other."""

import logging
import shlex
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from gabctl.data import Shards, open_shards
from gabctl.data.batches.feed import Dataset, Feed, TextBlocks
from gabctl.data.batches.packing import ChatBlocks
from gabctl.errors import InputError
from gabctl.files import check_link
from gabctl.formats import StoredModel
from gabctl.runs.folder import Kind
from gabctl.tokenizer import Vocabulary
from gabctl.train.recipe.schema import DataSettings, Notes, Recipe, TrainSettings
from gabctl.train.schedule import total_tokens

DEFAULT_FOLDERS = {"pretrain": "data/pretrain", "finetune": "data/chat"}


@dataclass(frozen=True)
class TrainingData:
    settings: DataSettings  # with absolute paths
    shards: dict[str, Shards]  # by the name that the user gave

    @property
    def vocabulary(self) -> Vocabulary:
        return next(iter(self.shards.values())).vocabulary

    @property
    def fingerprints(self) -> tuple[str, ...]:
        return tuple(shards.fingerprint for shards in self.shards.values())

    def feed(self, settings: TrainSettings, notes: Notes) -> Feed:
        """The data in rows of the longest context."""
        length, datasets = settings.longest_context, []
        shares = [Fraction(str(share)) for share in self.settings.mix.values()] or [Fraction(1)]
        for (name, shards), share in zip(self.shards.items(), shares, strict=True):
            if shards.chat:
                datasets.append(_chat_dataset(name, share / sum(shares), shards, length, settings.seed, notes))
            else:
                datasets.append(_text_dataset(name, share / sum(shares), shards, length))
            if not datasets[-1].val.count:
                notes.append((logging.WARNING, f"{name} has nothing held out that fits, so it gets no held-out loss."))
        return Feed(datasets, length, settings.seed)


def repeats(feed: Feed, settings: TrainSettings, *, intended: bool) -> Notes:
    """A note for each folder that the run passes over more than once."""
    level, risk = (logging.INFO, "") if intended else (logging.WARNING, " A model can memorise what it sees often.")
    tokens = total_tokens(settings, settings.steps)
    return [
        (level, f"This run passes over {dataset.name} {float(tokens * dataset.share / own):,.2f} times.{risk}")
        for dataset in feed.datasets
        # The last step of a whole pass is filled up from the next one.
        if (tokens - intended * settings.tokens_per_step) * dataset.share > (own := dataset.train.tokens)
    ]


def _how_to_make(kind: Kind, recipe: Recipe, folder: str) -> str:
    folder = shlex.quote(folder)
    if recipe.train.start:
        source = "CHATS.jsonl --chat" if kind == "finetune" else "TEXT..."
        return f"  gabctl shard {source} -v {shlex.quote(recipe.train.start)} -o {folder}"
    size = "--chars" if recipe.model.family == "wikigpt" else f"--vocab-size {recipe.model.vocab or 4096}"
    return f"  gabctl train-bpe TEXT... -o vocab.json {size}\n  gabctl shard TEXT... -v vocab.json -o {folder}"


def _open(kind: Kind, recipe: Recipe, folder: str) -> Shards:
    check_link(Path(folder))
    if not Path(folder).is_dir():
        cause = "is a file, not a shard folder" if Path(folder).exists() else "does not exist"
        raise InputError(
            f"{folder} {cause}. Name shards with --data, or make them:\n"
            + _how_to_make(kind, recipe, DEFAULT_FOLDERS[kind] if Path(folder).exists() else folder)
        )
    shards = open_shards(folder)
    if shards.chat and kind == "pretrain":
        raise InputError(f"{folder} holds conversations. Train on them with `gabctl finetune finetune --from MODEL`.")
    if not shards.chat and kind == "finetune":
        raise InputError(
            f"{folder} holds plain text. Shard conversations with --chat, or use `gabctl pretrain --from`."
        )
    return shards


def _text_dataset(name: str, share: Fraction, shards: Shards, length: int) -> Dataset:
    dataset = Dataset(name, share, TextBlocks(shards.train, length), TextBlocks(shards.val, length))
    if not dataset.train.count:
        raise InputError(f"{name} has no training text. Shard more text, or hold less out with --val-fraction.")
    return dataset


def _chat_dataset(name: str, share: Fraction, shards: Shards, length: int, seed: int, notes: Notes) -> Dataset:
    train, val = ChatBlocks(shards.train, length, seed), ChatBlocks(shards.val, length, 0)
    if not train.count:
        raise InputError(
            f"{name} has no training conversation whose first reply ends within the context of {length:,} tokens."
            " Use shorter conversations, or lengthen the context with --set model.context=N."
        )
    if train.cut or train.skipped:
        notes.append((
            logging.WARNING,
            f"{train.cut + train.skipped:,} of the {len(shards.train):,} conversations in {name} are longer than the"
            f" context of {length:,} tokens: {train.cut:,} cut at a turn, {train.skipped:,} skipped.",
        ))  # fmt: skip
    return Dataset(name, share, train, val)


def open_data(
    kind: Kind, recipe: Recipe, base: StoredModel | None, notes: Notes, *, optional: bool
) -> TrainingData | None:
    """`optional` data gives None where it does not exist."""
    shares = recipe.data.mix or {recipe.data.path or DEFAULT_FOLDERS[kind]: 1.0}
    if optional and not all(Path(folder).exists() for folder in shares):
        return None
    opened = {folder: _open(kind, recipe, folder) for folder in shares}
    first = next(iter(opened.values()))
    if base and base.weights and base.vocabulary is None:
        notes.append(
            (logging.WARNING, f"{recipe.train.start} has no vocabulary, so the data's is taken to be its own.")
        )
    absolute = {str(Path(folder).resolve()): share for folder, share in shares.items()}
    if len(absolute) < len(shares):
        raise InputError("data.mix names one folder twice. Give it a single share.")
    for shards in opened.values():
        if base and base.vocabulary:
            shards.require_vocabulary(base.vocabulary, recipe.train.start)
        shards.require_vocabulary(first.vocabulary, first.path)
    settings = DataSettings(mix=absolute) if recipe.data.mix else DataSettings(path=next(iter(absolute)))
    return TrainingData(settings, opened)
