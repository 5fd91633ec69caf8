"""Opening a run's shard folders, and checking that they suit the command, the model and each other."""

import logging
import shlex
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TypeAlias

from gabctl.data import Shards, open_shards
from gabctl.data.batches.feed import Feed, Part, TextBlocks
from gabctl.data.batches.packing import ChatBlocks
from gabctl.errors import InputError
from gabctl.formats import StoredModel
from gabctl.tokenizer import Vocabulary
from gabctl.train.run import Kind
from gabctl.train.settings import DataSettings, Recipe

Notes: TypeAlias = list[tuple[int, str]]  # what to tell the user once the run is sure to start, with its log level

DEFAULT_FOLDERS = {"pretrain": "data/pretrain", "finetune": "data/chat"}


@dataclass(frozen=True)
class Inputs:
    settings: DataSettings  # with absolute paths
    feed: Feed
    vocabulary: Vocabulary
    fingerprints: tuple[str, ...]

    def repeats(self, tokens: int, step_tokens: int, *, intended: bool) -> Notes:
        """A note for each folder that a run of so many tokens passes over more than once."""
        level, risk = (logging.INFO, "") if intended else (logging.WARNING, " A model can memorise what it sees often.")
        return [
            (level, f"This run passes over {part.name} {float(tokens * part.share / own):,.2f} times.{risk}")
            for part in self.feed.parts
            # The last step of a whole pass is filled up from the next one.
            if (tokens - intended * step_tokens) * part.share > (own := part.train.tokens)
        ]


def _how_to_make(kind: Kind, recipe: Recipe, folder: str) -> str:
    folder = shlex.quote(folder)
    if recipe.train.start:
        source = "CHATS.jsonl --chat" if kind == "finetune" else "TEXT..."
        return f"  gabctl shard {source} -v {shlex.quote(recipe.train.start)} -o {folder}"
    size = "--chars" if recipe.model.family == "wikigpt" else f"--vocab-size {recipe.model.vocab or 4096}"
    return f"  gabctl train-bpe TEXT... -o vocab.json {size}\n  gabctl shard TEXT... -v vocab.json -o {folder}"


def _open(kind: Kind, recipe: Recipe, folder: str) -> Shards:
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


def _text_part(name: str, share: Fraction, shards: Shards, length: int) -> Part:
    part = Part(name, share, TextBlocks(shards.train, length), TextBlocks(shards.val, length))
    if not part.train.count:
        raise InputError(f"{name} has no training text. Shard more text, or hold less out with --val-fraction.")
    return part


def _chat_part(name: str, share: Fraction, shards: Shards, length: int, seed: int, notes: Notes) -> Part:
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
    return Part(name, share, train, val)


def open_inputs(kind: Kind, recipe: Recipe, base: StoredModel | None, notes: Notes, *, optional: bool) -> Inputs | None:
    """The recipe's data, in blocks of its longest context. `optional` data gives None where it does not exist."""
    shares = recipe.data.mix or {recipe.data.path or DEFAULT_FOLDERS[kind]: 1.0}
    if optional and not all(Path(folder).exists() for folder in shares):
        return None
    opened = {folder: _open(kind, recipe, folder) for folder in shares}
    first = next(iter(opened.values()))
    if base and base.vocabulary is None:
        notes.append(
            (logging.WARNING, f"{recipe.train.start} has no vocabulary, so the data's is taken to be its own.")
        )
    absolute = {str(Path(folder).resolve()): share for folder, share in shares.items()}
    if len(absolute) < len(shares):
        raise InputError("data.mix names one folder twice. Give it a single share.")

    length = max(context for _, context in recipe.train.context_schedule)
    total, parts = sum(Fraction(str(share)) for share in shares.values()), []
    for folder, shards in opened.items():
        if base and base.vocabulary:
            shards.require_vocabulary(base.vocabulary, recipe.train.start)
        shards.require_vocabulary(first.vocabulary, first.path)
        share = Fraction(str(shares[folder])) / total
        if shards.chat:
            parts.append(_chat_part(folder, share, shards, length, recipe.train.seed, notes))
        else:
            parts.append(_text_part(folder, share, shards, length))
        if not parts[-1].val.count:
            notes.append((logging.WARNING, f"{folder} has nothing held out that fits, so it gets no held-out loss."))
    settings = DataSettings(mix=absolute) if recipe.data.mix else DataSettings(path=next(iter(absolute)))
    fingerprints = tuple(shards.fingerprint for shards in opened.values())
    return Inputs(settings, Feed(parts, length, recipe.train.seed), first.vocabulary, fingerprints)
