"""Opening a run's data, as shard folders or files, and checking that it suits the command and the model."""

import atexit
import glob
import logging
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gabctl.data import Reading, Shards, inputs_key, is_shard_folder, open_shards, parse_roles, prepare_shards
from gabctl.data.batches.feed import Blocks, Dataset, Feed, TextBlocks
from gabctl.data.batches.packing import ChatBlocks, Profile
from gabctl.errors import InputError
from gabctl.files import check_link
from gabctl.formats import StoredModel
from gabctl.progress import ShowProgress
from gabctl.runs.folder import Kind, Run
from gabctl.tokenizer import Vocabulary
from gabctl.train.recipe.schema import READING_KEYS, DataSettings, Notes, Recipe, TrainSettings
from gabctl.train.schedule import total_tokens

DEFAULT_FOLDERS = {"pretrain": "data/pretrain", "finetune": "data/chat"}


@dataclass(frozen=True)
class TrainingData:
    settings: DataSettings  # with absolute paths
    shards: dict[str, Shards]  # by the name that the user gave
    share_prefixes: bool
    key: str = ""  # of the shards that were made from files

    @property
    def vocabulary(self) -> Vocabulary:
        return next(iter(self.shards.values())).vocabulary

    @property
    def fingerprints(self) -> tuple[str, ...]:
        return tuple(shards.fingerprint for shards in self.shards.values())

    @property
    def tokens(self) -> int:
        return sum(shards.train.tokens for shards in self.shards.values())

    @cached_property
    def profiles(self) -> list[Profile]:
        """Of each folder's conversations."""
        return [Profile.of(shards.train, share_prefixes=self.share_prefixes) for shards in self.shards.values()]

    def feed(self, settings: TrainSettings, context: int, notes: Notes) -> tuple[Feed, TrainSettings]:
        """The data in rows of the longest context, and the settings with the longest row that it turned out to need."""
        length, datasets, longest = settings.longest_context, [], 0
        limit = max(min(settings.longest_row, context), length)
        shares = [Fraction(str(share)) for share in self.settings.mix.values()] or [Fraction(1)]
        for number, (name, shards) in enumerate(self.shards.items()):
            train: Blocks
            val: Blocks
            if shards.chat:
                prefixes = self.profiles[number].prefixes
                train = ChatBlocks(shards.train, length, settings.seed, limit, prefixes)
                val = ChatBlocks(shards.val, length, 0, limit, prefixes)
                notes += _too_long(name, train, limit)
                longest = max(longest, train.longest, val.longest)
            else:
                train, val = TextBlocks(shards.train, length), TextBlocks(shards.val, length)
            if not train.count:
                raise InputError(f"{name} has no training text. Shard more text, or hold less out with --val-fraction.")
            if not val.count:
                level = logging.INFO if shards.manifest.val_fraction == 0 else logging.WARNING
                notes.append((level, f"{name} has nothing held out that fits, so it gets no held-out loss."))
            datasets.append(Dataset(name, shares[number] / sum(shares), train, val))
        return Feed(datasets, length, settings.seed), replace(settings, longest_row=settings.longest_row and longest)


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
        raise InputError(f"{folder} holds conversations. Train on them with `gabctl finetune --from MODEL`.")
    if not shards.chat and kind == "finetune":
        raise InputError(
            f"{folder} holds plain text. Shard conversations with --chat, or use `gabctl pretrain --from`."
        )
    return shards


def _too_long(name: str, train: ChatBlocks, limit: int) -> Notes:
    if not train.count:
        raise InputError(
            f"{name} has no training conversation whose first reply ends within the context of {limit:,} tokens."
            " Use shorter conversations, or lengthen the context with --set model.context=N."
        )
    warning = (
        f"{train.cut + train.skipped:,} of the {train.examples + train.skipped:,} conversations in {name} are longer"
        f" than the context of {limit:,} tokens: {train.cut:,} cut at a turn, {train.skipped:,} skipped."
    )
    return [(logging.WARNING, warning)] if train.cut or train.skipped else []


def named_files(settings: DataSettings) -> tuple[str, ...]:
    """What is named as data and is no shard folder, not even a damaged one."""
    path = Path(settings.path)
    if not settings.path or is_shard_folder(path) or (path / "train-00000.arrow").exists():
        return settings.files
    return (settings.path,) if path.exists() or path.suffix or glob.has_magic(settings.path) else ()


def reading_of(settings: DataSettings, *, chat: bool) -> Reading:
    flags: dict[str, Any] = {key: value for key in READING_KEYS if (value := getattr(settings, key))}
    flags["roles"] = parse_roles(f"{theirs}={ours}" for theirs, ours in settings.roles.items())
    return Reading(chat=chat, **flags)


def with_absolute_files(settings: DataSettings, files: Sequence[str]) -> DataSettings:
    absolute = (
        Path(name).absolute() if Path(name).exists() else Path(glob.escape(str(Path.cwd())), name) for name in files
    )
    return replace(settings, path="", files=tuple(map(str, absolute)))


def _shard(
    kind: Kind, recipe: Recipe, vocabulary: Vocabulary, notes: Notes, run: Run | None, progress: ShowProgress
) -> TrainingData:
    """The shards' folder is named by their content, so changed files never replace the shards of a run."""
    settings = recipe.data
    files, reading = named_files(settings), reading_of(settings, chat=kind == "finetune")
    fraction = None if settings.val_fraction == "auto" else settings.val_fraction
    key = inputs_key(files, vocabulary, reading, fraction)
    if run is None:  # the shards then last as long as the process
        run = Run(Path(tempfile.mkdtemp(prefix="gabctl-")))
        atexit.register(shutil.rmtree, run.folder, ignore_errors=True)
    shards = prepare_shards(files, vocabulary, run.shards(key), reading, fraction, progress)
    if shards.chat:
        notes.append(
            (logging.INFO, f"{len(shards.train):,} conversations are trained on, and {len(shards.val):,} held out.")
        )
    return TrainingData(
        with_absolute_files(settings, files), {", ".join(files): shards}, recipe.train.share_prefixes, key
    )


def open_data(
    kind: Kind,
    recipe: Recipe,
    base: StoredModel | None,
    notes: Notes,
    run: Run | None,
    progress: ShowProgress,
    *,
    optional: bool,
) -> TrainingData | None:
    """Files are sharded into the `run`. `optional` data gives None where it does not exist."""
    if base and base.vocabulary and named_files(recipe.data):
        return _shard(kind, recipe, base.vocabulary, notes, run, progress)
    if recipe.data.files:
        raise InputError(
            "files can be trained on only with a starting model's vocabulary. Make shards, and name them with --data:\n"
            + _how_to_make(kind, recipe, DEFAULT_FOLDERS[kind])
        )
    if flag := next((key for key in READING_KEYS if getattr(recipe.data, key)), None):
        raise InputError(f"data.{flag} and its flag say how to read files, not shards. Pass that to `gabctl shard`.")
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
    return TrainingData(settings, opened, recipe.train.share_prefixes)
